"""Benchmark of the pages and the API at 100,000 shards, and of a scrape while they are under load."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.common import Measurement, create_workspace, measure_medians, measure_milliseconds, send_request
from benchmarks.fleet import Fleet
from jobwatch_exporter.demo.servers import start_exporter, start_redis
from jobwatch_exporter.storage.lua_scripts import MAX_HISTORY_RUNS
from jobwatch_exporter.storage.reports import Report, send_reports

ROUND_COUNT = 11
QUERY_COUNT = 200


def run_benchmark() -> Iterator[Measurement]:
    for shards_per_job in 10, 1, 100_000:
        yield from _measure_pages(100_000, shards_per_job)
    yield from _measure_scrape_under_load(10_000)


def _measure_pages(shard_count: int, shards_per_job: int) -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        url = f"redis://{stack.enter_context(start_redis(directory)).address}"
        fleet = Fleet(url, shard_count, shards_per_job, has_run_records=True)
        name, shard = fleet.shards[0]
        send_reports(fleet.connection, list(_build_full_history(name, shard)))
        exporter = stack.enter_context(start_exporter(fleet.write_config(directory)))
        send_request(exporter, "/metrics")
        paths = {
            "the list": ("/", 200),
            "a search": ("/?q=team%3Dt0+job", 200),
            "a shard's page": (f"/job?name={name}&shard={shard}", 50),
            "its runs from the API": (f"/api/v1/runs?job={name}&shard={shard}", 50),
        }
        if shards_per_job > 1:
            paths["a job's page"] = f"/job?name={name}", 50
        durations = measure_medians(ROUND_COUNT, *(partial(send_request, exporter, path) for path, _ in paths.values()))
        size_label = f"{shard_count:,} shards, {shards_per_job:,} to a job"
        for (description, (_, target_ms)), duration_ms in zip(paths.items(), durations, strict=True):
            yield f"{description}, {size_label}", duration_ms, "target", target_ms, "ms"


def _build_full_history(name: str, shard: str) -> Iterator[Report]:
    """Yield a full history of hourly runs. Every fifth run fails, with output of the maximum stored size."""
    for index in range(MAX_HISTORY_RUNS):
        end_time = time.monotonic() - 3600 * (MAX_HISTORY_RUNS - index)
        run = Report(name, shard, "success", f"{index:016x}", end_time, 5, host="db1")
        failure = run._replace(event="failure", exit_status=1, output="a line of output\n" * 500)
        yield run if index % 5 else failure


def _measure_scrape_under_load(shard_count: int) -> Iterator[Measurement]:
    with create_workspace() as (stack, directory), ThreadPoolExecutor(QUERY_COUNT) as executor:
        url = f"redis://{stack.enter_context(start_redis(directory)).address}"
        fleet = Fleet(url, shard_count, 10, has_run_records=True)
        exporter = stack.enter_context(start_exporter(fleet.write_config(directory)))
        scrape = partial(send_request, exporter, "/metrics")
        [baseline_ms] = measure_medians(5, scrape)
        responses = executor.map(partial(send_request, exporter), (f"/?q=job-{index}" for index in range(QUERY_COUNT)))
        next(responses)
        description = f"a scrape behind {QUERY_COUNT} distinct queries, {shard_count:,} shards"
        yield description, measure_milliseconds(scrape), "a scrape alone", baseline_ms, "ms"
        list(responses)
