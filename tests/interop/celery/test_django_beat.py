"""Test `watch_celery` with django-celery-beat's scheduler and a thread pool worker."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from tests.support.helpers import wait_until
from tests.support.published_jobs import read_finished_runs, read_job_runs, read_published_jobs, read_published_problems

APPS_DIRECTORY = Path(__file__).parent / "apps"
SCRIPT_PRELUDE = """
import datetime, django
django.setup()
from django_celery_beat.models import *
now, one_day = django.utils.timezone.now(), datetime.timedelta(1)
def create_task(name, **fields):
    PeriodicTask.objects.create(name=name, task="site_tasks.return_none", **fields)
"""
CREATE_ROWS_SCRIPT = """
django.core.management.call_command("migrate", verbosity=0)
one_second = IntervalSchedule.objects.create(every=1, period="seconds")
create_task("often", interval=one_second)
create_task("to-pause", interval=one_second)
create_task("to-delete", interval=one_second)
create_task("deferred", interval=one_second, start_time=now + one_day)
create_task("expired", interval=one_second, expires=now - one_day)
create_task("once", interval=one_second, one_off=True)
create_task("sunset", solar=SolarSchedule.objects.create(event="sunset", latitude=52, longitude=13))
for hour in ("0", "12"):  # beat loads at most one of them
    crontab = CrontabSchedule.objects.create(minute="0", hour=hour, timezone="Asia/Tokyo")
    create_task(f"at-{hour}", crontab=crontab)
"""
UPDATE_ROWS_SCRIPT = """
task = PeriodicTask.objects.get(name="to-pause")
task.enabled = False
task.save()
PeriodicTask.objects.get(name="to-delete").delete()
crontab = CrontabSchedule.objects.get(hour="12")
crontab.day_of_week = "mon"
crontab.save()
create_task("added", interval=IntervalSchedule.objects.get())
"""


@pytest.fixture(scope="module")
def django_site(start_celery, start_module_redis, module_exit_stack, tmp_path_factory):
    url = f"redis://{start_module_redis().address}/0"
    environment = {
        "DJANGO_SETTINGS_MODULE": "site_settings",
        "DATABASE": str(tmp_path_factory.mktemp("site") / "db"),
        "CELERY_BROKER_URL": url,
        "JOBWATCH_REDIS_URL": url,
    }

    def run_django_script(code):
        command = [sys.executable, "-c", f"{SCRIPT_PRELUDE}import django.core.management{code}"]
        subprocess.run(command, cwd=APPS_DIRECTORY, env=os.environ | environment, check=True)

    run_django_script(CREATE_ROWS_SCRIPT)
    start_celery(APPS_DIRECTORY, "site_tasks", "worker", "--pool=threads", "--without-mingle", **environment)
    beat = start_celery(APPS_DIRECTORY, "site_tasks", "beat", **environment)
    connection = module_exit_stack.enter_context(closing(RedisConnection(parse_redis_url(url))))
    return SimpleNamespace(
        connection=connection,
        run_script=run_django_script,
        beat=beat,
        initial_jobs=wait_until(lambda: read_published_jobs(connection), timeout=90),
    )


def test_rows_not_loaded_by_beat_are_published(django_site):
    assert set(django_site.initial_jobs) == {"often", "to-pause", "to-delete", "deferred", "expired", "at-0", "at-12"}
    schedule = django_site.initial_jobs["at-12"].schedule
    assert (schedule.expression, schedule.timezone) == ("0 12 * * *", "Asia/Tokyo")
    assert [name for name, job in django_site.initial_jobs.items() if job.disabled] == ["deferred", "expired"]
    assert list(read_published_problems(django_site.connection)) == ["sunset"]


def test_runs_are_reported_by_row_name_except_one_offs(django_site):
    wait_until(lambda: "Sending due task once" in django_site.beat.log.read_text())
    initial_run_count = len(read_finished_runs(django_site.connection, "often"))
    wait_until(lambda: len(read_finished_runs(django_site.connection, "often")) >= initial_run_count + 2)
    assert {run.outcome for run in read_finished_runs(django_site.connection, "often")} == {"success"}
    assert read_job_runs(django_site.connection, "once") == []


def test_row_insert_update_pause_and_delete_are_published(django_site):
    django_site.run_script(UPDATE_ROWS_SCRIPT)
    published_jobs = wait_until(lambda: "added" in (jobs := read_published_jobs(django_site.connection)) and jobs)
    assert (published_jobs["to-pause"].disabled, "to-delete" in published_jobs) == (True, False)
    assert published_jobs["at-12"].schedule.expression == "0 12 * * 1"
    assert wait_until(lambda: read_finished_runs(django_site.connection, "added"))
