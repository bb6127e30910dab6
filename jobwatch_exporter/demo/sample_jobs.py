"""The configuration and simulated behaviour of the demo's sample jobs."""

import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from jobwatch_exporter.client.monitor import Monitor

RUN_INTERVAL = 5


def _build_job_config(name: str, description: str, **settings: Any) -> dict[str, Any]:
    return {"name": name, "every": RUN_INTERVAL, "description": description, **settings}


JOB_CONFIGS = [
    _build_job_config("healthy-report", "Totals the day's sales.", labels={"team": "finance"}),
    _build_job_config(
        "order-sync",
        "Copies each city's new orders to the warehouse.",
        shards="0=Beijing,1=Shanghai,2=Shenzhen",
        labels={"team": "shop"},
    ),
    _build_job_config("slow-backup", "Archives the uploads.", timeout="2s", grace="30s"),
    _build_job_config("hung-import", "Loads the suppliers' price lists.", timeout="20s", grace="1h"),
    _build_job_config("failing-export", "Sends the invoices to the accountants.", failure_threshold=3),
]
SCENARIO_SUMMARY = """\
  healthy-report  stays healthy
  order-sync      shard 1=Shanghai stops after two runs    -> JobDown
  slow-backup     takes 3 s, with a limit of 2 s           -> JobTimeout
  hung-import     starts and never ends                    -> JobTimeout
  failing-export  fails six times in a row, then works     -> JobFailed, resolved"""


def build_job_loops(monitor: Monitor, stop_event: threading.Event) -> list[Callable[[], None]]:
    """Return a function for each sample shard, which runs it repeatedly until `stop_event` is set."""

    def build_job_loop(
        name: str,
        shard: str | None = None,
        *,
        duration: float | None = 0.4,
        max_run_count: int | None = None,
        failure_count: int = 0,
    ) -> Callable[[], None]:
        @monitor.job(name, shard=shard, keep_output=True)
        def run_job(run_index: int) -> None:
            stop_event.wait(duration)
            if run_index < failure_count:
                raise ConnectionError("the accounting server is unreachable")

        def run_job_loop() -> None:
            for run_index in count():
                with suppress(ConnectionError):
                    run_job(run_index)
                if run_index + 1 == max_run_count or stop_event.wait(RUN_INTERVAL):
                    return

        return run_job_loop

    return [
        build_job_loop("healthy-report"),
        build_job_loop("order-sync", "0=Beijing"),
        build_job_loop("order-sync", "1=Shanghai", max_run_count=2),
        build_job_loop("order-sync", "2=Shenzhen", duration=1.2),
        build_job_loop("slow-backup", duration=3),
        build_job_loop("hung-import", duration=None),
        build_job_loop("failing-export", failure_count=6),
    ]
