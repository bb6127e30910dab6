"""Synthetic jobs with 1,000 distinct schedules in five time zones, and their reports."""

import random
import time
from pathlib import Path

import yaml

from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.reports import Report, send_reports

TIMEZONES = ("UTC", "Asia/Shanghai", "Europe/Berlin", "America/New_York", "Australia/Sydney")
SCHEDULE_COUNT = 1000
TEAM_COUNT = 20
PING_KEY = "benchmark"


def build_schedule(index: int) -> dict[str, str]:
    """Return the schedule settings of job `index`, cycling through five kinds of schedule with varying values."""
    cycle, kind = divmod(index % SCHEDULE_COUNT, 5)
    timezone, offset = TIMEZONES[cycle % 5], cycle // 5
    expressions = (
        f"{offset} * * * *",
        f"{offset} {offset % 24} * * *",
        f"{offset} 0/5 * * * ?",
        f"0 {offset} 9 ? * MON-FRI",
    )
    return {"timezone": timezone} | ({"cron": expressions[kind]} if kind < 4 else {"every": f"{30 + cycle}s"})


class Fleet:
    """A set of synthetic jobs whose shards report to the Redis at `url`."""

    def __init__(
        self, url: str, shard_count: int, shards_per_job: int, *, has_run_records: bool, open_percent: int = 5
    ) -> None:
        """Store one run of every shard: as a run record if `has_run_records`, and otherwise as the two plain keys.

        `open_percent` of the reported runs never finish.
        """
        self._open_percent = open_percent
        self.url, self.shards_per_job, self.has_run_records = url, shards_per_job, has_run_records
        self.job_names = [f"job-{index}" for index in range(shard_count // shards_per_job)]
        shard_names = [str(index) for index in range(shards_per_job)] if shards_per_job > 1 else [""]
        self.shards = [(job, shard_name) for job in self.job_names for shard_name in shard_names]
        self.connection = RedisConnection(parse_redis_url(url), timeout=30)
        self._random = random.Random(1)
        self._send_reports(self.shards, max_age=3600)

    def write_config(self, directory: Path, grace: str = "3m") -> Path:
        """Write a config.yaml that defines the jobs, and return its path."""
        jobs = [
            {
                "name": name,
                **build_schedule(index),
                "shards": self.shards_per_job,
                "labels": {"team": f"t{index % TEAM_COUNT}"},
            }
            for index, name in enumerate(self.job_names)
        ]
        settings = {
            "redis": {"url": self.url},
            "ping": {"key": PING_KEY},
            "defaults": {"grace": grace},
        }
        path = directory / "config.yaml"
        path.write_text(yaml.dump(settings | {"jobs": jobs}, Dumper=yaml.CSafeDumper))
        return path

    def update_tenth_of_shards(self) -> None:
        self._send_reports(self._random.sample(self.shards, len(self.shards) // 10), max_age=0)

    def update_all_shards(self) -> None:
        self._send_reports(self.shards, max_age=0)

    def _send_reports(self, shards: list[tuple[str, str]], max_age: float) -> None:
        rng, reports, commands = self._random, [], []
        for name, shard_name in shards:
            age, duration = rng.uniform(0, max_age), rng.uniform(0.1, 20 if max_age else 0.5)
            if self.has_run_records:
                event_time, run_id = time.monotonic() - age, f"{rng.getrandbits(64):016x}"
                event = rng.choices(
                    ("success", "failure", "start"),
                    (97 - self._open_percent, 3, self._open_percent),
                )[0]
                reports.append(Report(name, shard_name, event, run_id, event_time, duration))
            else:
                suffix = f"{name}:{shard_name}".removesuffix(":")
                start_key, duration_key = f"JobDownException:{suffix}", f"JobDurationMillis:{suffix}"
                commands.append((start_key, ("SET", start_key, int((time.time() - age - duration) * 1000))))
                commands.append((duration_key, ("SET", duration_key, int(duration * 1000))))
        replies = send_reports(self.connection, reports) if reports else self.connection.execute_commands(commands)
        if error := next((reply for reply in replies if isinstance(reply, Exception)), None):
            raise error
