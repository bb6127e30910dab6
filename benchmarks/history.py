"""Benchmark of the Redis memory that a shard's full history takes without output."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing

from benchmarks.common import Measurement, create_workspace
from jobwatch_exporter.demo.servers import start_redis
from jobwatch_exporter.storage import keys
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.reports import Report, send_reports

RUN_COUNT = 500
TARGET_BYTES = 8192
# Each function returns the report of a run, given its report as a success on one host.
REPORT_BUILDERS: dict[str, Callable[[Report], Report]] = {
    "successes on one host": lambda run: run,
    "a new host for each run": lambda run: run._replace(host=f"backup-{run.run_id}.production"),
    "failures with the longest names and details": lambda run: run._replace(
        name="j" * 200, shard="s" * 200, event="failure", host=run.run_id * 4, signal="x" * 64, error="x" * 64
    ),
}


def run_benchmark() -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        url = f"redis://{stack.enter_context(start_redis(directory)).address}"
        connection = stack.enter_context(closing(RedisConnection(parse_redis_url(url))))
        for description, build_report in REPORT_BUILDERS.items():
            connection.client.flushall()
            reports = [build_report(report) for report in _iter_hourly_successes()]
            send_reports(connection, reports)
            record_key = keys.get_report_keys(reports[0].name, reports[0].shard)[1]
            sizes = (connection.client.memory_usage(f"{record_key}:{suffix}") for suffix in ("history", "archive"))
            yield description, sum(sizes), "target", TARGET_BYTES, "bytes"


def _iter_hourly_successes() -> Iterator[Report]:
    for index in range(RUN_COUNT):
        end_time = time.monotonic() - 3600 * (RUN_COUNT - index)
        yield Report("backup", "", "success", f"{index:016x}", end_time, 1234.567, host="db1")
