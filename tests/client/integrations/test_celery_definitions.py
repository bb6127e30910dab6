"""Test the conversion of beat entries to jobs. tests/interop/celery runs a real beat and workers."""

from datetime import timedelta

import pytest
from celery import Celery
from celery.beat import ScheduleEntry
from celery.schedules import crontab, schedule, solar

from jobwatch_exporter import Schedule
from jobwatch_exporter.client.integrations.celery.definitions import convert_entries
from tests.support.dialect_cases import generate_cases


class CustomCrontab(crontab):
    pass


def convert_schedule(celery_schedule, name="a", **app_settings):
    app = Celery(set_as_current=False)
    app.conf.update({"timezone": "Europe/Berlin"} | app_settings)
    # No app, as in beat's schedule file.
    return convert_entries([ScheduleEntry(name, "task", schedule=celery_schedule)], app)


@pytest.mark.parametrize(
    ("celery_schedule", "expected_settings"),
    [
        (crontab(0, 6, "mon", "1-7"), {"cron": "0 6 1-7 * 1", "dialect": "celery"}),
        (
            crontab("*/15", [9, 10, 17], "sat-sun"),
            {"cron": "*/15 9-10,17 * * 0,6", "dialect": "celery"},
        ),
        (30, {"every": 30}),
        (schedule(timedelta(hours=1), relative=True), {"every": 3600}),
    ],
)
def test_entry_converts_to_schedule_with_app_timezone(celery_schedule, expected_settings):
    [job] = convert_schedule(celery_schedule)
    assert job.settings == expected_settings | {"timezone": "Europe/Berlin"}


def test_conversion_does_not_mutate_entry():
    ScheduleEntry(schedule=(celery_schedule := crontab(0, 6)))
    original_attributes = vars(celery_schedule).copy()
    convert_schedule(celery_schedule)
    assert vars(celery_schedule) == original_attributes


def test_converted_crontab_has_same_fire_times():
    compared_count = 0
    for case in generate_cases(lambda writer, change: " ".join(writer.generate_five_fields(change)), 200):
        try:
            [job] = convert_schedule(crontab.from_string(case.expression))
        except ValueError:
            continue
        converted_schedule, original_schedule = (
            Schedule.parse(expression, "UTC", "celery") for expression in (job.settings["cron"], case.expression)
        )
        assert converted_schedule.in_words() == original_schedule.in_words()
        compared_count += 1
    assert compared_count > 100


def test_app_without_timezone_uses_utc_not_host_timezone(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    [job] = convert_schedule(crontab(0, 6), timezone=None)
    assert job.settings["timezone"] == "UTC"


@pytest.mark.parametrize("celery_schedule", [solar("sunset", 52, 13), CustomCrontab(0, 6)])
def test_unsupported_schedule_type_has_reason(celery_schedule):
    [job] = convert_schedule(celery_schedule)
    type_name = type(celery_schedule).__name__
    assert job.unsupported_reason == f"the fire times of a {type_name} schedule cannot be computed"


def test_backend_cleanup_entry_is_ignored():
    assert convert_schedule(crontab(0, 4), "celery.backend_cleanup") == []


def test_invalid_entry_name_is_sanitized():
    names = [convert_schedule(30, f"tasks.add({{'n': {'9' * 300}{suffix}}})")[0].name for suffix in (1, 2)]
    assert names[0] != names[1]
    assert names[0].startswith("tasks.add(_'n': 999") and len(names[0]) < 200
