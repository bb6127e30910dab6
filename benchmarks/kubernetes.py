"""Benchmark of loading CronJobs from a real API server, which `scripts/test-interop kubernetes` installs."""

import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from benchmarks.common import Measurement, create_workspace, send_request
from jobwatch_exporter.demo.servers import start_exporter, start_redis
from tests.interop.kubernetes.control_plane import ControlPlane, build_cronjob_manifest

CRONJOB_COUNT = 5000
RUNNING_SERIES_PREFIX = b"\njob_running_seconds{"
BATCH_API_PATH = "/apis/batch/v1/namespaces/shop"


def run_benchmark() -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        control_plane = stack.enter_context(ControlPlane(directory))
        control_plane.create_namespace("shop")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(_create_cronjob_and_job, control_plane), range(CRONJOB_COUNT)))
        values = _measure_initial_load(directory, control_plane.admin_kubeconfig)
        start_time, cpu_times = time.monotonic(), os.times()
        control_plane.run_cli("kubectl", "get", "cronjobs,jobs", "--all-namespaces", "--output=json")
        baseline_values = time.monotonic() - start_time, sum(os.times()[2:4]) - sum(cpu_times[2:4])
        description = f"from a start to a scrape of {CRONJOB_COUNT:,} CronJobs, each with a Job"
        for clock, value, baseline_value in zip(("elapsed", "CPU"), values, baseline_values, strict=True):
            yield f"{description}, {clock}", value, "kubectl get cronjobs,jobs -o json", baseline_value, "s"


def _create_cronjob_and_job(control_plane: ControlPlane, index: int) -> None:
    hour, minute = divmod(index % 1440, 60)
    manifest = build_cronjob_manifest(f"job-{index}", {"jobwatch/timeout": "2h"}, schedule=f"{minute} {hour} * * *")
    created_cronjob = control_plane.call_api("POST", f"{BATCH_API_PATH}/cronjobs", manifest)
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": f"job-{index}"}
    owner["uid"] = created_cronjob["metadata"]["uid"]
    metadata = {"name": f"job-{index}-1", "ownerReferences": [owner]}
    control_plane.call_api("POST", f"{BATCH_API_PATH}/jobs", {"metadata": metadata} | manifest["spec"]["jobTemplate"])


def _measure_initial_load(directory: Path, kubeconfig: Path) -> tuple[float, float]:
    """Return the elapsed and CPU seconds until a new exporter, on an empty Redis, shows every job's run."""
    with start_redis(directory) as redis:
        discovery = {"kubernetes": [{"kubeconfig": str(kubeconfig)}]}
        config = {"redis": {"url": f"redis://{redis.address}"}, "discovery": discovery}
        (directory / "config.yaml").write_text(json.dumps(config))
        start_time = time.monotonic()
        with start_exporter(directory / "config.yaml") as exporter:
            while send_request(exporter, "/metrics", accept_gzip=False).count(RUNNING_SERIES_PREFIX) < CRONJOB_COUNT:
                if time.monotonic() > start_time + 120:
                    raise RuntimeError(f"the CronJobs did not load within 120 s:\n{exporter.log.read_text()}")
                time.sleep(0.2)
            cpu_times = psutil.Process(exporter.process.pid).cpu_times()
            return time.monotonic() - start_time, cpu_times.user + cpu_times.system
