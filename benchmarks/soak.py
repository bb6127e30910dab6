"""Benchmark of the exporter's memory over ten minutes in which jobs are continually added and removed."""

import time
from collections.abc import Iterator
from itertools import count
from statistics import median

from benchmarks.common import Measurement, create_workspace, read_memory_megabytes, send_request
from benchmarks.fleet import Fleet
from jobwatch_exporter.demo.servers import start_exporter, start_redis
from jobwatch_exporter.model.job_definitions import DefinitionSet, JobDefinition
from jobwatch_exporter.storage.job_definitions import publish_definitions
from jobwatch_exporter.storage.reports import Report, send_reports

DURATION_MINUTES = 10
JOBS_PER_CYCLE = 200  # each cycle replaces them by jobs with new names and schedules


def run_benchmark() -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        url = f"redis://{stack.enter_context(start_redis(directory)).address}"
        # Runs that never finish would make the records themselves grow.
        fleet = Fleet(url, 10_000, 10, has_run_records=True, open_percent=0)
        exporter = stack.enter_context(start_exporter(fleet.write_config(directory)))
        memory_samples: list[list[float]] = [[] for _ in range(DURATION_MINUTES)]
        start_time = time.monotonic()
        for start_index in count(step=JOBS_PER_CYCLE):
            if (minute := int(time.monotonic() - start_time) // 60) >= DURATION_MINUTES:
                break
            jobs = [
                {"name": f"transient-{index}", "cron": f"{index % 60} {index // 60 % 60} {index // 3600 % 24} * * *"}
                for index in range(start_index, start_index + JOBS_PER_CYCLE)
            ]
            publish_definitions(fleet.connection, "soak", DefinitionSet(tuple(map(JobDefinition, jobs))))
            reports = [Report(job["name"], "", "success", "", time.monotonic()) for job in jobs]
            send_reports(fleet.connection, reports, [(f"typo-{start_index}", "")])
            fleet.update_tenth_of_shards()
            send_request(exporter, "/metrics")
            send_request(exporter, f"/?q={start_index}")
            memory_samples[minute].append(read_memory_megabytes(exporter, "VmRSS"))
            time.sleep(0.7)
        for minute in (4, 6, 8, DURATION_MINUTES):
            description = f"memory in minute {minute} of {DURATION_MINUTES}, as {start_index:,} jobs come and go"
            yield description, median(memory_samples[minute - 1]), "in minute 2", median(memory_samples[1]), "MB"
