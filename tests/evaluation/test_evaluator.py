"""The pure evaluator, on records that are built in memory."""

import json
from datetime import datetime
from math import inf

import pytest

from jobwatch_exporter.engine.snapshot import ShardView
from jobwatch_exporter.evaluation.context import EvaluationContext
from jobwatch_exporter.evaluation.evaluator import evaluate_shard
from jobwatch_exporter.evaluation.states import get_states
from jobwatch_exporter.model.exclusions import ExclusionWindow, ShardMetadata
from jobwatch_exporter.model.job import build_job
from jobwatch_exporter.model.run_record import OpenRun, RunRecord, ShardRecord
from tests.support.helpers import ROOT

CASES = [json.loads(line) for line in (ROOT / "tests/data/evaluation-cases.jsonl").open()]


def parse_test_time(text):
    """Return the epoch seconds of `12:00` (UTC, on 5 January 2027), `06 07:00` (on 6 January) or an ISO 8601 time."""
    if "T" not in text:
        text = f"2027-01-{text if ' ' in text else '05 ' + text}Z"
    return datetime.fromisoformat(text).timestamp()


def parse_test_time_ms(text):
    return round(parse_test_time(text) * 1000)


class ShardHarness:
    """Evaluates one shard with fixed inputs at any time."""

    def __init__(self, record=None, *, metadata=None, outages=(), **settings):
        self.job = build_job({"name": "job", "timezone": "UTC", **settings})
        self.inputs = (
            record or ShardRecord(),
            EvaluationContext(metadata or ShardMetadata(parse_test_time("01 00:00")), outages),
        )

    def get_status(self, time):
        return evaluate_shard(self.job, *self.inputs, parse_test_time(time))

    def get_view(self, time):
        return ShardView(self.job, "", status := self.get_status(time), get_states(status), self.inputs[1])

    def get_states(self, time):
        return self.get_view(time).problems + self.get_view(time).warnings


def build_plain_record(start, duration=None):
    return ShardRecord(parse_test_time(start), duration)


def build_record(*finished_runs, open_runs=(), **fields):
    """Return a record with the finished runs, each a (start, finish) pair, and `open_runs`."""
    start = max([parse_test_time_ms(start) for start, _ in finished_runs] + [run.start for run in open_runs])
    run_record = RunRecord(
        format_version=1,
        start=start,
        open_runs=open_runs,
        recent_runs=tuple(
            (parse_test_time_ms(start), parse_test_time_ms(finish) - parse_test_time_ms(start))
            for start, finish in finished_runs
        ),
        finish=parse_test_time_ms(finished_runs[-1][1]) if finished_runs else 0,
        last_finished_start=parse_test_time_ms(finished_runs[-1][0]) if finished_runs else 0,
        **fields,
    )
    return ShardRecord(start / 1000, None, run_record)


def build_open_run(start, renewed_at=None):
    return OpenRun(parse_test_time_ms(start), renewed_at and parse_test_time_ms(renewed_at))


def build_outages(start, end=None):
    return [ExclusionWindow(parse_test_time(start), parse_test_time(end) if end else inf)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_down_state_matches_reference_cases(case):
    shard = ShardHarness(
        build_plain_record(case["last_start"]), **{key: case[key] for key in ("cron", "dialect", "timezone")}
    )
    assert shard.get_status(case["healthy_at"]).interval == case["interval_seconds"]
    assert (shard.get_states(case["healthy_at"]), shard.get_states(case["down_at"])) == ([], ["down"])


@pytest.mark.parametrize(
    ("cron", "start", "expected_scheduled_time"),
    [
        ("0 * * * *", "12:59:00", "13:00"),
        ("0 * * * *", "12:58:59", "12:00"),
        ("* * * * *", "12:00:54", "12:01"),
        ("* * * * *", "12:00:53", "12:00"),
    ],
)
def test_slightly_early_start_belongs_to_next_fire_time(cron, start, expected_scheduled_time):
    status = ShardHarness(build_plain_record(start), cron=cron).get_status("13:01")
    assert status.scheduled_time == parse_test_time(expected_scheduled_time)


def test_period_counts_from_start_or_known_finish():
    assert ShardHarness(build_plain_record("12:00:07"), every="1m").get_status("12:01").start_delay == 0
    fixed_delay = ShardHarness(build_plain_record("12:00", 50), every="1m")
    assert (fixed_delay.get_states("12:04:50"), fixed_delay.get_states("12:04:51")) == ([], ["down"])


def test_new_shard_is_due_at_first_fire_time_after_monitored_since():
    shard = ShardHarness(metadata=ShardMetadata(parse_test_time("12:59:59")), cron="0 * * * *")
    assert (shard.get_states("13:03"), shard.get_states("13:03:01")) == ([], ["down"])


def test_stale_start_before_monitored_since_is_down():
    metadata = ShardMetadata(parse_test_time("12:30"))
    shard = ShardHarness(build_plain_record("01:00"), metadata=metadata, cron="0 * * * *")
    assert shard.get_states("12:30") == ["down"]


def test_exhausted_schedule_is_never_down():
    assert ShardHarness(build_plain_record("2020-06-01T00:00Z"), cron="0 0 0 1 6 ? 2020").get_states("12:00") == []


@pytest.mark.parametrize("field_name", ["rescheduled_at", "enabled_at"])
def test_job_update_does_not_alert_before_next_fire_time(field_name):
    metadata = ShardMetadata(parse_test_time("01 00:00"), **{field_name: parse_test_time("12:01")})
    shard = ShardHarness(build_plain_record("02:00", 1800), metadata=metadata, cron="*/5 * * * *")
    assert (shard.get_states("12:02"), shard.get_states("12:08"), shard.get_states("12:08:01")) == ([], [], ["down"])


def test_failures_before_reenable_are_suppressed_until_next_run():
    metadata = ShardMetadata(parse_test_time("01 00:00"), enabled_at=parse_test_time("12:01"))
    old_failure_record = build_record(("02:00", "02:01"), consecutive_failures=1)
    assert ShardHarness(old_failure_record, metadata=metadata, every="1h").get_states("12:02") == []
    new_failure_record = build_record(("12:02", "12:03"), consecutive_failures=2)
    assert ShardHarness(new_failure_record, metadata=metadata, every="1h").get_states("12:04") == ["failed"]


def test_timeout_comparison_is_strict():
    assert ShardHarness(build_plain_record("12:00", 60), cron="* * * * *").get_states("12:01:30") == []
    assert ShardHarness(build_plain_record("12:00", 60.001), cron="* * * * *").get_states("12:01:30") == ["timeout"]


def test_finished_run_uses_timeout_of_its_scheduled_time():
    record = build_record(("04 23:00", "01:00"), open_runs=(build_open_run("07:00", "07:00:10"),))
    for shard in (
        ShardHarness(record, cron="0 7-23 * * *"),
        ShardHarness(build_plain_record("07:00", 7200), cron="0 7-23 * * *"),
    ):
        assert shard.get_states("07:00:20") == []
        status = shard.get_status("07:00:20")
        assert (status.last_timeout, status.timeout) == (8 * 3600, 3600)


def test_hung_run_times_out_despite_later_successes():
    shard = ShardHarness(
        build_record(("12:09", "12:09:01"), open_runs=(build_open_run("12:00"),)), every="5m", timeout="10m"
    )
    assert (shard.get_states("12:10"), shard.get_states("12:10:00.001")) == ([], ["timeout"])


def test_long_run_within_timeout_is_not_down():
    settings = {"cron": "*/5 * * * *", "timeout": "2h"}
    running_shard = ShardHarness(build_record(open_runs=(build_open_run("12:00", "13:29"),)), **settings)
    assert running_shard.get_states("13:29:30") == []
    finished_shard = ShardHarness(build_record(("12:00", "13:30:10")), **settings)
    assert [finished_shard.get_states(time) for time in ("13:30:11", "13:38", "13:38:01")] == [[], [], ["down"]]


def test_overrun_followed_by_short_run_alerts_for_five_minutes():
    shard = ShardHarness(build_record(("12:00", "12:02"), ("12:02", "12:02:01")), every="1h", timeout="1m")
    assert (shard.get_states("12:06:59"), shard.get_states("12:07")) == (["timeout"], [])


@pytest.mark.parametrize(
    ("settings", "expected_grace"),
    [({"every": "1d"}, 3780), ({"every": "5m"}, 480), ({"every": "1d", "timeout": "3h"}, 10980)],
)
def test_finish_only_shard_has_extended_grace_and_no_duration(settings, expected_grace):
    status = ShardHarness(build_record(("12:00", "12:00"), is_finish_only=True), **settings).get_status("12:01")
    assert (status.grace, status.duration) == (expected_grace, None)


def test_failures_alert_at_threshold():
    for failure_count, expected_problems in (1, []), (2, ["failed"]):
        record = build_record(("12:00", "12:01"), consecutive_failures=failure_count)
        assert ShardHarness(record, every="1h", failure_threshold=2).get_states("12:02") == expected_problems


def test_expired_lease_counts_as_failure_for_daily_job():
    shard = ShardHarness(build_record(open_runs=(build_open_run("02:00", "02:10"),)), cron="0 2 * * *")
    assert (shard.get_states("02:11"), shard.get_states("02:11:01")) == ([], ["failed"])
    assert (shard.get_status("02:12").failure_count, shard.get_status("02:12").running_since) == (1, None)


def test_success_after_killed_run_clears_failure():
    record = build_record(
        ("02:10:05", "02:10:30"),
        open_runs=(build_open_run("02:00", "02:10"),),
        last_success=parse_test_time_ms("02:10:30"),
    )
    assert ShardHarness(record, cron="0 2 * * *").get_states("02:15") == []


def test_superseded_pinged_run_is_abandoned_one_hour_after_timeout():
    settings = {"every": "1d", "timeout": "10m"}
    shard = ShardHarness(build_record(("12:30", "12:31"), open_runs=(build_open_run("12:00"),)), **settings)
    assert (shard.get_states("13:10"), shard.get_states("13:10:01")) == (["timeout"], [])
    shard = ShardHarness(build_record(open_runs=(build_open_run("12:00"),)), **settings)
    assert shard.get_states("20:00") == ["timeout"]


def test_fire_time_in_outage_is_unconfirmed_until_next_fire_time():
    shard = ShardHarness(build_plain_record("11:00"), outages=build_outages("11:55", "12:10"), cron="0 * * * *")
    states = [shard.get_states(time) for time in ("12:11", "13:03", "13:03:01")]
    assert states == [["unconfirmed"], ["unconfirmed"], ["down"]]


@pytest.mark.parametrize("outage_bounds", [("12:03:01", "12:30"), ("11:10", "11:59")])
def test_outage_outside_report_window_does_not_exclude_fire_time(outage_bounds):
    shard = ShardHarness(build_plain_record("11:00"), outages=build_outages(*outage_bounds), cron="0 * * * *")
    assert shard.get_states("12:31") == ["down"]


def test_ongoing_outage_excludes_later_fire_times():
    shard = ShardHarness(build_plain_record("11:00"), outages=build_outages("11:55"), cron="0 * * * *")
    assert (shard.get_states("11:59"), shard.get_states("18:30")) == ([], ["unconfirmed"])


def test_lease_expired_during_outage_is_only_unconfirmed():
    record = build_record(open_runs=(build_open_run("02:00", "02:01"),))
    shard = ShardHarness(record, outages=build_outages("02:01:05", "02:30"), cron="0 2 * * *", timeout="10m")
    states = [shard.get_states(time) for time in ("02:30:01", "23:00", "06 02:03:01")]
    assert states == [["unconfirmed"], ["unconfirmed"], ["down"]]


def test_overrun_before_outage_persists_after_outage():
    record = build_record(open_runs=(build_open_run("02:00", "02:20"),))
    shard = ShardHarness(record, outages=build_outages("02:20:05", "02:30"), every="1d", timeout="10m")
    assert "timeout" in shard.get_states("02:30:01")


def test_pinged_run_does_not_overrun_during_outage():
    record, settings = build_record(open_runs=(build_open_run("02:00"),)), {"every": "1d", "timeout": "10m"}
    assert ShardHarness(record, outages=build_outages("02:05"), **settings).get_states("02:30") == []
    assert ShardHarness(record, outages=build_outages("02:05", "02:29"), **settings).get_states("02:30") == ["timeout"]


def test_reason_uses_job_timezone():
    shard = ShardHarness(build_plain_record("04 01:00"), cron="0 9 * * *", timezone="Asia/Shanghai")
    reason = shard.get_view("01:14").format_reason(parse_test_time("01:14"))
    assert reason == "due 09:00 Asia/Shanghai, 14 min late"


def test_short_outage_after_missed_renewals_does_not_mask_killed_run():
    record = build_record(open_runs=(build_open_run("02:00", "02:01"),))
    shard = ShardHarness(record, outages=build_outages("02:01:42", "02:01:44"), every="1d")
    assert shard.get_states("02:03") == ["failed"]


def test_fixed_rate_start_lost_in_outage_is_unconfirmed():
    shard = ShardHarness(build_plain_record("12:00", 1200), outages=build_outages("12:59", "13:01"), every="1h")
    assert shard.get_states("13:30") == ["unconfirmed"]


def test_pinged_run_in_data_loss_is_unconfirmed_unless_timed_out():
    record, settings = build_record(open_runs=(build_open_run("02:00"),)), {"every": "1d", "timeout": "10m"}
    for lost_at, expected_state in ("02:05", "unconfirmed"), ("02:15", "timeout"):
        loss_windows = [ExclusionWindow(parse_test_time(lost_at), parse_test_time("02:16"), reason="lost")]
        assert ShardHarness(record, outages=loss_windows, **settings).get_states("05:00") == [expected_state]
