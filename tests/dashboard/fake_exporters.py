"""Exporters that serve fixed metrics, with a shard in every state."""

import time

from tests.alerts.fake_exporter import serve_metrics
from tests.alerts.scenario import (
    JOB_DOWN,
    JOB_FAILED,
    JOB_HEALTHY,
    JOB_INVALID,
    JOB_TIMED_OUT,
    SUPERVISOR_HEALTHY,
    build_series_key,
    build_state_series,
)

LAST_RUN_TIMESTAMP = 1_700_000_000
INFINITE_LIMITS = {"job_interval_seconds": float("inf"), "job_timeout_seconds": float("inf")}
JOB_WITHIN_TIMEOUT = JOB_HEALTHY | {"job_last_duration_seconds": 15, "job_last_timeout_seconds": 30}
OK_STATE = {build_series_key("job_state", job_state="ok"): 1}
PAUSE_CAUSE = "by ann until 2027-01-05 02:00 UTC: moving db1"
BULK_SHARD_COUNT = 120

# (job name, shard): gauges.
METRICS_BY_SHARD = {
    ("bulk", str(shard)): JOB_HEALTHY | OK_STATE | {"job_last_run_timestamp_seconds": LAST_RUN_TIMESTAMP}
    for shard in range(BULK_SHARD_COUNT)
} | {
    ("sync", "0=Beijing"): JOB_WITHIN_TIMEOUT
    | OK_STATE
    | {"job_last_start_delay_seconds": 4, "job_last_run_timestamp_seconds": LAST_RUN_TIMESTAMP},
    ("sync", "1=Shanghai (B)"): JOB_FAILED | JOB_DOWN | build_state_series("down", "due 02:00"),
    ("hung", ""): JOB_WITHIN_TIMEOUT | {"job_running_seconds": 120} | build_state_series("timeout"),
    ("slow", ""): JOB_TIMED_OUT | {"job_running_seconds": 6} | build_state_series("timeout"),
    ("failing", ""): JOB_FAILED,
    ("retired", ""): JOB_DOWN | {"job_last_run_timestamp_seconds": 0} | build_state_series("never_reported"),
    ("unsure", ""): JOB_HEALTHY | build_state_series("unconfirmed"),
    ("moving", ""): JOB_HEALTHY | {"job_grace_seconds": float("inf")} | build_state_series("paused", PAUSE_CAUSE),
    ("once", ""): JOB_HEALTHY | OK_STATE | INFINITE_LIMITS,
    ("garbled", ""): JOB_INVALID,
}
PROCESS_METRICS = {
    "jobwatch_source_up": 1,
    "jobwatch_scrape_duration_seconds": 0.25,
    "process_resident_memory_bytes": 5e7,
}


def start_fake_exporter(health_metrics, shards):
    """Return a context manager that serves `health_metrics` and the metrics of `shards`, and yields its address."""

    def get_metrics():
        yield PROCESS_METRICS | health_metrics, {}
        for name in {name for name, _ in shards}:
            yield {"job_info": 1}, {"job_name": name}
        for (name, shard), gauges in shards.items():
            yield gauges, {"job_name": name, "shard": shard, "team": "shop"}
        if shards:
            yield SUPERVISOR_HEALTHY, {"pipeline": "orders"}
            task_metrics = {
                "jobwatch_tasks_open": 40,
                "jobwatch_tasks_overdue": 3,
                "jobwatch_tasks_exhausted": 1,
                "jobwatch_task_resends_total": time.monotonic(),  # increases by 1 a second
            }
            yield task_metrics, {"pipeline": "orders", "task_stage": "2"}

    return serve_metrics(get_metrics)
