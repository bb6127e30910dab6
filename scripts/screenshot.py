"""Regenerate the manual's screenshots: `python -m scripts.screenshot`."""

import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from jobwatch_exporter import Schedule
from jobwatch_exporter.demo import sample_history
from jobwatch_exporter.demo.servers import start_exporter, start_redis, write_web_config
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.reports import Report, send_reports
from tests.support.browser import launch_chromium

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
SCREENSHOTS = {"": "status-page.png", f"job?name={sample_history.JOB_NAME}": "job-page.png"}
JOBS_YAML = """
- name: order-sync
  cron: "0 0/5 * * * ?"
  timezone: Asia/Shanghai
  shards: 0=Beijing,1=Shanghai,2=Shenzhen
  labels: {team: shop}
- {name: invoice-export, every: 1h, timeout: 20m, labels: {team: finance}}
- {name: search-index, every: 15m}
- {name: thumbnails, every: 1h}
"""
NIGHTLY_SCHEDULE = Schedule.parse("30 2 * * *", "Europe/Berlin")


def build_sample_reports() -> list[Report]:
    """Return reports that put the sample jobs in a variety of states."""
    now = time.time()
    seconds_since_fire, last_fire_time = (now - 45) % 300 + 45, NIGHTLY_SCHEDULE.slot_at(now - 60)[0]
    runs = [  # job, shard, event, seconds since the start, elapsed seconds
        ("order-sync", "0=Beijing", "success", seconds_since_fire, 41),
        ("order-sync", "1=Shanghai", "success", seconds_since_fire + 900, 38),
        ("order-sync", "2=Shenzhen", "success", seconds_since_fire, 12),
        ("invoice-export", "", "start", 1620, 1620),
        ("search-index", "", "start", 372, 372),
        ("thumbnails", "", "success", 1300, 9),
        (sample_history.JOB_NAME, "", "failure", now - last_fire_time, 41),
    ]
    *other_reports, failure = (
        Report(name, shard, event, "f" * 16, time.monotonic() - age + elapsed, elapsed, host="db1")
        for name, shard, event, age, elapsed in runs
    )
    backup_reports = sample_history.generate_past_reports(NIGHTLY_SCHEDULE, end_time=last_fire_time)
    return [*other_reports, *backup_reports, failure._replace(exit_status=28, output=sample_history.DISK_FULL_OUTPUT)]


@contextmanager
def start_sample_exporter(username: str, password: str) -> Iterator[str]:
    """Start Redis and an exporter with the sample jobs, and yield the exporter's base URL."""
    with tempfile.TemporaryDirectory() as directory, start_redis(Path(directory)) as redis:
        url = f"redis://{redis.address}"
        send_reports(RedisConnection(parse_redis_url(url)), build_sample_reports())
        config_path = Path(directory, "config.yaml")
        jobs = [*yaml.safe_load(JOBS_YAML), sample_history.build_job_config(NIGHTLY_SCHEDULE.expression)]
        defaults = {"timezone": NIGHTLY_SCHEDULE.timezone}
        config_path.write_text(yaml.safe_dump({"redis": {"url": url}, "defaults": defaults, "jobs": jobs}))
        with start_exporter(config_path, write_web_config(Path(directory), username, password)) as exporter:
            yield f"http://{exporter.address}/"


if __name__ == "__main__":
    username, password = "ana", secrets.token_hex(16)  # the job page shows output only after a login
    with launch_chromium() as browser, start_sample_exporter(username, password) as base_url:
        page = browser.new_page(
            viewport={"width": 1200, "height": 900}, http_credentials={"username": username, "password": password}
        )
        for path, filename in SCREENSHOTS.items():
            page.goto(base_url + path)
            height = min(page.evaluate("document.body.offsetHeight"), 900)
            page.screenshot(path=DOCS_DIRECTORY / filename, clip={"x": 0, "y": 0, "width": 1200, "height": height})
