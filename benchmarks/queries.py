"""Benchmark of each dashboard query over three hours, with no job selected.

The real exporter serves 10,000 shards with full run records, and 20 jobs are down. Times are
Prometheus's own, without encoding the reply, and the best of five.
"""

import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Measurement, create_workspace, send_request
from benchmarks.prometheus import SCRAPE_INTERVAL, SHARDS_PER_JOB, start_fleet_exporter, wait_until
from jobwatch_exporter.demo.server_process import Server
from jobwatch_exporter.demo.servers import start_prometheus
from scripts.dashboard.queries import CHART_SHARDS, MAX_HISTORY_ROWS, TABLE_SHARDS
from scripts.dashboard.query_client import DashboardClient

SHARD_COUNT = 10_000
DOWN_JOB_COUNT = MAX_HISTORY_ROWS
ROUND_COUNT = 5
# The dashboard's default range, and the step that Grafana rounds a hundredth of it to.
RANGE_SECONDS, STEP_SECONDS = 3 * 3600, 120


def run_benchmark() -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        exporter = start_fleet_exporter(stack, directory, SHARD_COUNT, DOWN_JOB_COUNT)
        _backfill_history(directory, exporter)
        prometheus = start_prometheus(directory, [exporter.address], scrape_interval=f"{SCRAPE_INTERVAL}s")
        dashboard = DashboardClient(
            stack.enter_context(prometheus).address, range_seconds=RANGE_SECONDS, step_seconds=STEP_SECONDS
        )
        wait_until(lambda: len(dashboard.query_series("ALERTS")) >= DOWN_JOB_COUNT * SHARDS_PER_JOB)
        wait_until(lambda: dashboard.query_series("count_over_time(up[1m]) > 1"))

        # The worst case for the History row: shards with problems are spread over as many jobs as it can show.
        selections = {
            "charted_job": [f"job-{index}" for index in range(DOWN_JOB_COUNT)],
            "charted_shard": [str(index) for index in range(SHARDS_PER_JOB)],
        }

        def measure_query_ms(query: str, instant: bool = True) -> float:
            query = dashboard.interpolate_variables(query, selections)
            responses = [dashboard.execute_query(query, instant=instant) for _ in range(ROUND_COUNT)]
            return 1000 * min(response["stats"]["timings"]["execTotalTime"] for response in responses)

        baseline = "selecting one gauge", measure_query_ms("job_grace_seconds"), "ms"
        for name, _, query in [*TABLE_SHARDS.build_variables(), *CHART_SHARDS.build_variables()]:
            yield f"variable {name}", measure_query_ms(query), *baseline
        for title, panel in dashboard.panels.items():
            max_duration_ms = max(measure_query_ms(target["expr"], target["instant"]) for target in panel["targets"])
            yield f"panel {title!r}", max_duration_ms, *baseline


def _backfill_history(directory: Path, exporter: Server) -> None:
    """Fill `RANGE_SECONDS` of Prometheus's storage with copies of one scrape.

    The jobs that are down, which the History row shows, get a sample for every scrape interval. The
    others only enlarge the index, and get two an hour: a full history would take many minutes to write.
    """
    series = re.findall(r"(?m)^(job_\w+)\{(.*)$", send_request(exporter, "/metrics", accept_gzip=False).decode())
    target_labels = f'job="jobwatch",instance="{exporter.address}"'
    charted_prefixes = tuple(f'job_name="job-{index}",' for index in range(DOWN_JOB_COUNT))
    now = int(time.time())
    # promtool reads its whole input once for each block, so give it an hour at a time.
    for start in range(now - RANGE_SECONDS, now, 3600):
        with (path := directory / "history.txt").open("w") as file:
            for name, labels_and_value in series:
                timestamps = range(
                    start, start + 3600, SCRAPE_INTERVAL if labels_and_value.startswith(charted_prefixes) else 1800
                )
                sample = f"{name}{{{target_labels},{labels_and_value}"
                file.writelines(f"{sample} {timestamp}\n" for timestamp in timestamps)
            file.write("# EOF\n")
        command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "--quiet"]
        subprocess.run([*command, path, directory / "data"], check=True)
