"""The demo's nightly backup job: a generated month of history, followed by a real run that fails."""

import os
import random
import subprocess
import time
from collections.abc import Iterator
from typing import Any

from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND
from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.schedule import Schedule

JOB_NAME = "nightly-dump"
PAST_RUN_COUNT = 30
DISK_FULL_OUTPUT = """\
pg_dump: dumping contents of table "public.orders"
pg_dump: error: could not write to output file: No space left on device
"""


def build_job_config(cron: str) -> dict[str, Any]:
    return {
        "name": JOB_NAME,
        "cron": cron,
        "timeout": "1h",
        "grace": "3m",
        "description": "Dumps the orders database and copies it to cold storage.",
        "labels": {"team": "storage"},
    }


def generate_past_reports(schedule: Schedule, end_time: float) -> Iterator[Report]:
    """Yield a success for each of the PAST_RUN_COUNT fire times before `end_time`, except for two missed runs.

    The durations increase, as if the disk were filling up. `end_time` is in epoch seconds.
    """
    start_times = [end_time]
    while len(start_times) <= PAST_RUN_COUNT and (scheduled_time := schedule.slot_at(start_times[-1] - 1)[0]):
        start_times.append(scheduled_time)
    rng = random.Random(1)
    for run_index, start_time in enumerate(reversed(start_times[1:])):
        if run_index not in (11, 12):
            duration = rng.uniform(1500, 1900) + 55 * run_index
            finish_time = time.monotonic() - time.time() + start_time + duration
            yield Report(JOB_NAME, "", "success", f"{run_index:016x}", finish_time, duration, host="db1")


def run_failing_backup(redis_url: str) -> None:
    """Run a command under `jobwatch run` that prints DISK_FULL_OUTPUT and exits with status 28."""
    dump_command = ["sh", "-c", 'printf %s "$0" >&2; exit 28', DISK_FULL_OUTPUT]
    subprocess.run(
        [*JOBWATCH_COMMAND, "run", JOB_NAME, "--keep-output", "--", *dump_command],
        env=os.environ | {"JOBWATCH_REDIS_URL": redis_url},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
