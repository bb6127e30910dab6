"""Benchmark of `jobwatch register`, with a local Redis."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.common import Measurement, create_workspace, measure_medians
from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND, start_redis

ROUND_COUNT = 5
SCHEDULE_COUNT = 1000
JOBS_PER_MODULE = 10


def run_benchmark() -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        redis = stack.enter_context(start_redis(directory))

        def measure_command(*command: str) -> float:
            return _measure_median_seconds(command, directory, f"redis://{redis.address}")

        register_command = (*JOBWATCH_COMMAND, "register", "--source=benchmark")
        startup_seconds = measure_command(sys.executable, "-c", "import redis")
        for job_count in (10, 10_000):
            _write_crontab(directory / "crontab", job_count)
            register_seconds = measure_command(*register_command, "--crontab=crontab")
            description = f"register, crontab of {job_count:,} jobs"
            yield description, register_seconds, "python -c 'import redis'", startup_seconds, "s"
        for job_count in (10, 10_000):
            modules = _write_package(directory / f"app{job_count}", job_count)
            register_seconds = measure_command(*register_command, f"--package=app{job_count}")
            import_seconds = measure_command(sys.executable, "-c", f"import {', '.join(modules)}")
            description = f"register, package of {job_count:,} jobs"
            yield description, register_seconds, "importing its modules", import_seconds, "s"


def _measure_median_seconds(command: tuple[str, ...], directory: Path, redis_url: str) -> float:
    environment = os.environ | {"JOBWATCH_REDIS_URL": redis_url, "PYTHONDONTWRITEBYTECODE": ""}
    options = {"cwd": directory, "env": environment, "stdout": subprocess.DEVNULL, "check": True}
    [milliseconds] = measure_medians(ROUND_COUNT, partial(subprocess.run, command, **options))
    return milliseconds / 1000


def _build_cron_expression(index: int) -> str:
    hour, minute = divmod(index % SCHEDULE_COUNT, 60)
    return f"{minute} {hour} * * *"


def _write_crontab(path: Path, job_count: int) -> None:
    line_template = '{} cd /srv && jobwatch run job-{} --shard "$(hostname)" -- work >/dev/null 2>&1\n'
    path.write_text("".join(line_template.format(_build_cron_expression(index), index) for index in range(job_count)))


def _write_package(directory: Path, job_count: int) -> list[str]:
    """Write a package that declares `job_count` jobs, and return the names of its modules."""
    directory.mkdir()
    (directory / "__init__.py").write_text("import jobwatch_exporter\nm = jobwatch_exporter.Monitor()")
    job_template = "@m.job('job-{0}', cron='{1}')\ndef job{0}(): ...\n"
    start_indexes = range(0, job_count, JOBS_PER_MODULE)
    for start_index in start_indexes:
        jobs = (
            job_template.format(index, _build_cron_expression(index))
            for index in range(start_index, start_index + JOBS_PER_MODULE)
        )
        (directory / f"jobs{start_index}.py").write_text("from . import m\n" + "".join(jobs))
    return [f"{directory.name}.jobs{start_index}" for start_index in start_indexes]
