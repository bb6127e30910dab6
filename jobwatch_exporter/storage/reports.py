"""Store start and finish reports. Reports from clients, pings and live sources all use this module."""

import hashlib
import json
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage import keys, lua_scripts
from jobwatch_exporter.storage.connection import CONNECTION_ERRORS, NewerFormatError, RedisConnection

__all__ = ["Report", "derive_run_id", "read_reporters", "remove_reporters", "send_reports"]

MAX_REPORTERS = 10_000
REPORTER_TTL = 25 * 3600  # seconds; over a day, so that a daily job's entry never expires

REPORT_SCRIPT = lua_scripts.load_script("history.lua", "outcomes.lua", "report.lua")
_REGISTER_REPORTERS_SCRIPT = f"""
local now = redis.call('TIME')[1]
for _, reporter in ipairs(ARGV) do redis.call('ZADD', KEYS[1], now, reporter) end
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now - {REPORTER_TTL})
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, -{MAX_REPORTERS + 1})
redis.call('EXPIRE', KEYS[1], {REPORTER_TTL})
"""


def derive_run_id(identity: bytes) -> str:
    """Hash an external run identifier, such as a UUID, into a run ID of 16 hexadecimal digits."""
    return hashlib.blake2b(identity, digest_size=8).hexdigest()


def send_reports(
    connection: RedisConnection, reports: Sequence[Report], reporters_to_register: Iterable[tuple[str, str]] = ()
) -> list[Exception | None]:
    """Store `reports` in order, and return for each one None if it was stored, or else the error.

    `reporters_to_register` holds (job name, shard) pairs to add to the reporter index, in which the exporter finds
    reporters that no job claims. An error in that step is ignored.
    """
    replies = lua_scripts.run_in_batches(connection, reports, partial(_send_batch, connection))
    if reporters := [f"{name}\n{shard}" for name, shard in reporters_to_register]:
        lua_scripts.run_script(connection, _REGISTER_REPORTERS_SCRIPT, [keys.REPORTERS], reporters)
    return extract_errors(replies)


def get_script_keys(reports: Sequence[Report]) -> list[str]:
    """Return the KEYS of REPORT_SCRIPT: three keys for each report."""
    return [key for report in reports for key in keys.get_report_keys(report.name, report.shard)]


def encode_reports(reports: Sequence[Report]) -> str:
    """Return `reports` as the JSON argument of REPORT_SCRIPT.

    Connect before calling this. It computes each report's age, so time spent connecting afterwards would make the
    stored timestamps late.
    """
    now = time.monotonic()
    return json.dumps([report.to_json(now) | {"via": report.via} for report in reports])


def extract_errors(replies: Sequence[Any]) -> list[Exception | None]:
    """Convert each reply of REPORT_SCRIPT to an error, or to None on success.

    A non-zero integer reply is the format version of a record that a newer release wrote.
    """
    return [NewerFormatError(reply) if reply and isinstance(reply, int) else reply or None for reply in replies]


def _send_batch(connection: RedisConnection, reports: Sequence[Report]) -> Any:
    key_names = get_script_keys(reports)
    if not connection.is_reachable:  # connect before encode_reports computes the reports' ages
        [reply] = connection.execute_commands([(key_names[0], ("TIME",))])
        if isinstance(reply, CONNECTION_ERRORS):
            return reply
    return lua_scripts.run_script(connection, REPORT_SCRIPT, key_names, [encode_reports(reports)])


def read_reporters(connection: RedisConnection, now: float) -> list[tuple[str, str]]:
    """Return each (job name, shard) that reported within REPORTER_TTL before `now`, most recent first."""
    members = connection.client.zrevrangebyscore(keys.REPORTERS, "+inf", now - REPORTER_TTL)
    split_members = (member.decode(errors="replace").partition("\n") for member in members)
    return [(name, shard) for name, _, shard in split_members]


def remove_reporters(connection: RedisConnection, reporters: Sequence[tuple[str, str]]) -> None:
    if reporters:
        connection.client.zrem(keys.REPORTERS, *(f"{name}\n{shard}" for name, shard in reporters))
