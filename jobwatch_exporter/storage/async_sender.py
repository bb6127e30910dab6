"""Send a batch of reports to Redis directly from the event loop.

Passing each batch to a thread costs about a fifth of the ping throughput. This module handles only the common case,
a single Redis that accepts the whole batch. Every other case falls back to `reports.send_reports`.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage import lua_scripts
from jobwatch_exporter.storage.connection import (
    CONNECTION_ERRORS,
    DEFAULT_TIMEOUT,
    REDIS_ERRORS,
    build_client_options,
    pack_commands,
)
from jobwatch_exporter.storage.redis_url import RedisEndpoint
from jobwatch_exporter.storage.reports import REPORT_SCRIPT, encode_reports, extract_errors, get_script_keys

_REREAD_TIMEOUT = 0.05


class AsyncBatchSender:
    """An asyncio client that connects when it sends its first batch."""

    def __init__(self, endpoint: RedisEndpoint) -> None:
        self._pool: Any = None
        # The function that names a connection blocks, so it cannot run on the loop.
        if endpoint.mode == "single" and "redis_connect_func" not in endpoint.options:
            options = build_client_options(endpoint, DEFAULT_TIMEOUT)
            options["retry"] = Retry(NoBackoff(), 0)
            self._pool = Redis(**options).connection_pool

    async def send(self, reports: Sequence[Report]) -> list[Exception | None] | None:
        """Store `reports`, and return the error for each. Return None if the caller must use `send_reports`."""
        if not self._pool or not 1 < len(reports) <= lua_scripts.MAX_BATCH_SIZE:
            return None
        # Let the previous batch's HTTP responses go out first, which raises the throughput by a sixth. Linux tends to
        # wake Redis on this core, where it would delay them.
        await asyncio.sleep(0)
        with suppress(*REDIS_ERRORS):  # no connection, or an error reply
            connection = await self._pool.get_connection()
            try:
                command = lua_scripts.build_evalsha_command(
                    REPORT_SCRIPT, get_script_keys(reports), [encode_reports(reports)]
                )
                await connection.send_packed_command(pack_commands([command]))
                return extract_errors(await _read_reply(connection))
            except CONNECTION_ERRORS as error:  # Redis may have run it, so it is not sent again
                return [error] * len(reports)
            except REDIS_ERRORS:
                # After a failover, the same host name may lead to the new primary.
                await connection.disconnect()
            finally:
                await self._pool.release(connection)
        return None

    async def close(self) -> None:
        if self._pool:
            with suppress(*REDIS_ERRORS):  # a hung Redis does not complete the TLS shutdown
                await self._pool.disconnect()


async def _read_reply(connection: Any) -> Any:
    """Read one reply, with a second short attempt after a timeout.

    If this process was suspended, the timeout fires although the reply has arrived. The client would then get a 503
    and repeat its start, which would open a second run.
    """
    for timeout in connection.socket_timeout, _REREAD_TIMEOUT:
        if (reply := await connection.read_response(timeout=timeout)) is not None:
            return reply
    await connection.disconnect(nowait=True)
    raise redis.TimeoutError("Timeout reading from socket")
