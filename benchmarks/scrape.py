"""Benchmark of a gzip scrape, against a Pushgateway that serves the same series."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import (
    Measurement,
    create_workspace,
    measure_medians,
    measure_milliseconds,
    read_memory_megabytes,
    send_request,
    start_pushgateway,
)
from benchmarks.fleet import TEAM_COUNT, Fleet
from jobwatch_exporter.demo.server_process import Server
from jobwatch_exporter.demo.servers import start_exporter, start_redis
from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.storage.action_log import add_actions
from jobwatch_exporter.storage.run_history import read_history
from tests.support.topologies import start_cluster

ROUNDS_BY_SHARD_COUNT = {100: 101, 10_000: 21, 100_000: 7}


def run_benchmark() -> Iterator[Measurement]:
    for shard_count in ROUNDS_BY_SHARD_COUNT:
        for has_run_records in (False, True):
            yield from compare_with_pushgateway(shard_count, has_run_records=has_run_records)
    yield from compare_with_pushgateway(10_000, has_run_records=True, shards_per_job=1)
    yield from compare_with_pushgateway(10_000, has_run_records=True, is_cluster=True)


def compare_with_pushgateway(
    shard_count: int, *, has_run_records: bool, shards_per_job: int = 10, is_cluster: bool = False
) -> Iterator[Measurement]:
    """Measure scrapes of `shard_count` shards, of which a tenth change before each scrape."""
    with create_workspace() as (stack, directory):
        if is_cluster:
            url = start_cluster(stack, directory).url
        else:
            url = f"redis://{stack.enter_context(start_redis(directory)).address}"
        fleet = Fleet(url, shard_count, shards_per_job, has_run_records=has_run_records)
        exporter = stack.enter_context(start_exporter(fleet.write_config(directory)))
        gateway = stack.enter_context(start_pushgateway(directory))
        series_count = _copy_series(exporter, gateway)
        _wait_for_history(fleet)
        scrapes = [partial(send_request, server, "/metrics") for server in (exporter, gateway)]
        duration_ms, baseline_ms = measure_medians(
            ROUNDS_BY_SHARD_COUNT[shard_count], *scrapes, setup=fleet.update_tenth_of_shards
        )
        if b"\njobwatch_redis_up 1" not in send_request(exporter, "/metrics", accept_gzip=False):
            raise RuntimeError("the measurement is invalid: jobwatch_redis_up is not 1")

        description = f"{shard_count:,} {'shards' if shards_per_job > 1 else 'unsharded jobs'}"
        description += f", {'run records' if has_run_records else 'plain keys'}{', Cluster' if is_cluster else ''}"
        yield f"scrape, {description} ({series_count:,} series)", duration_ms, "Pushgateway", baseline_ms, "ms"
        if shard_count == 100_000:
            megabytes, baseline_megabytes = map(read_memory_megabytes, (exporter, gateway))
            yield f"peak memory, {description}", megabytes, "Pushgateway", baseline_megabytes, "MB"
        if shard_count == 10_000 and has_run_records and shards_per_job > 1 and not is_cluster:
            yield _compare_paused_fleet(fleet, stack, directory, exporter)
        if shard_count >= 10_000 and has_run_records and shards_per_job > 1 and not is_cluster:
            all_changed_ms, baseline_ms = measure_medians(3, *scrapes, setup=fleet.update_all_shards)
            yield f"scrape, {description}, all of them changed", all_changed_ms, "Pushgateway", baseline_ms, "ms"


def _wait_for_history(fleet: Fleet) -> None:
    """Wait until the new exporter has added a history entry for every shard that has only the plain keys."""
    while not read_history(fleet.connection, *fleet.shards[-1]):
        time.sleep(0.1)


def _compare_paused_fleet(fleet: Fleet, stack: ExitStack, directory: Path, exporter: Server) -> Measurement:
    """Compare scrapes of `fleet` with those of an identical fleet in which every shard is paused."""
    (paused_directory := directory / "paused").mkdir()
    url = f"redis://{stack.enter_context(start_redis(paused_directory)).address}"
    paused_fleet = Fleet(url, len(fleet.shards), fleet.shards_per_job, has_run_records=True)
    for _ in range(1 + ROUNDS_BY_SHARD_COUNT[len(fleet.shards)]):
        paused_fleet.update_tenth_of_shards()
    now = paused_fleet.connection.get_server_time()
    team_selectors = [(("team", f"t{index}"),) for index in range(TEAM_COUNT)]
    add_actions(
        paused_fleet.connection,
        [OperatorAction("pause", now, "ops", "", selector, until=now + 3600) for selector in team_selectors],
    )
    paused_exporter = stack.enter_context(start_exporter(paused_fleet.write_config(paused_directory)))
    scrapes = [partial(send_request, server, "/metrics") for server in (paused_exporter, exporter)]
    durations = []
    for _ in range(ROUNDS_BY_SHARD_COUNT[len(fleet.shards)]):
        paused_fleet.update_tenth_of_shards()
        paused_ms = measure_milliseconds(scrapes[0])
        fleet.update_tenth_of_shards()
        durations.append((paused_ms, measure_milliseconds(scrapes[1])))
    duration_ms, baseline_ms = map(median, zip(*durations, strict=True))
    return f"scrape, {len(fleet.shards):,} shards, all paused", duration_ms, "none paused", baseline_ms, "ms"


def _copy_series(exporter: Server, gateway: Server) -> int:
    """Push the exporter's job series to `gateway`, and return their number."""
    text = send_request(exporter, "/metrics", accept_gzip=False)
    families = [block for block in re.split(rb"(?m)^(?=# HELP)", text) if block.startswith(b"# HELP job_")]
    series_counts = [family.count(b"\n") - 2 for family in families]
    for family, series_count in zip(families, series_counts, strict=True):
        if series_count:
            send_request(gateway, "/metrics/job/j", request_body=family)
    # Reset Pushgateway's peak memory, so that it reflects the scrapes and not these large pushes.
    Path(f"/proc/{gateway.process.pid}/clear_refs").write_text("5")
    return sum(series_counts)
