"""The missed runs and the statistics that are derived from a shard's history."""

from math import inf
from types import SimpleNamespace

import pytest

from jobwatch_exporter.engine.snapshot import ShardView
from jobwatch_exporter.evaluation.context import EvaluationContext
from jobwatch_exporter.evaluation.evaluator import evaluate_shard
from jobwatch_exporter.evaluation.operator_overrides import build_overrides
from jobwatch_exporter.evaluation.states import get_states
from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.model.exclusions import ExclusionWindow, ShardMetadata
from jobwatch_exporter.model.job import build_job
from jobwatch_exporter.model.run_record import ShardRecord
from jobwatch_exporter.query.run_history import (
    MAX_FIRE_TIMES,
    OmissionNote,
    build_shard_history,
    compute_statistics,
    list_events,
    strip_control_sequences,
)
from jobwatch_exporter.storage.run_history import PastRun, StoredHistory
from jobwatch_exporter.web.pages.job import build_single_shard_context

MIDNIGHT, HOUR = 1_800_057_600, 3600
HOURLY_SETTINGS = {"cron": "0 * * * *"}


def get_timestamp(hour):
    return MIDNIGHT + hour * HOUR


def build_run(hour, outcome="success", duration_hours=0.01, **run_fields):
    return PastRun("job", "", get_timestamp(hour), outcome, duration_hours and duration_hours * HOUR, **run_fields)


def build_expired_run(hour):
    return build_run(hour, "killed", None, last_renewal_timestamp_seconds=get_timestamp(hour + 0.01))


def build_shard_view(runs, now, settings=HOURLY_SETTINGS, metadata=None, last_start=None, **context):
    job = build_job({"name": "job", "timezone": "UTC", **settings})
    context = EvaluationContext(metadata or ShardMetadata(get_timestamp(0)), **context)
    last_run = runs[-1] if runs and not last_start else None
    record = ShardRecord(last_run.start_timestamp_seconds, last_run.duration_seconds) if last_run else ShardRecord()
    if last_start:
        record = ShardRecord(get_timestamp(last_start))
    status = evaluate_shard(job, record, context, get_timestamp(now))
    return ShardView(job, "", status, get_states(status), context, record)


def build_history(runs, now, older_failures=None, **options):
    """Return the history of `runs`, which are oldest first. With `older_failures`, earlier runs have been dropped."""
    shard_view = build_shard_view(runs, now, **options)
    stored_history = StoredHistory([], runs[::-1], (older_failures or [])[::-1], is_complete=older_failures is None)
    return build_shard_history(shard_view, stored_history, shard_view.context, get_timestamp(now))


def build_run_history(*arguments, **options):
    return build_history(*arguments, **options).runs[::-1]


def format_events(history):
    """Return the hour of each run and the text of each note, newest first."""
    return [
        event.text if isinstance(event, OmissionNote) else (event.start_timestamp_seconds - MIDNIGHT) / HOUR
        for event in list_events(history.runs, [])
    ]


def get_missed_hours(*arguments, **options):
    """Return the missed fire times, in hours after midnight."""
    return [
        round((run.start_timestamp_seconds - MIDNIGHT) / HOUR, 2)
        for run in build_run_history(*arguments, **options)
        if run.outcome == "missed"
    ]


def test_fire_times_between_and_after_runs_are_missed():
    assert get_missed_hours([build_run(1), build_run(4), build_run(5)], now=7.5) == [2, 3, 6, 7]


def test_fire_time_is_missed_only_after_grace():
    assert [get_missed_hours([build_run(1)], now=2 + seconds / HOUR) for seconds in (179, 181)] == [[], [2]]


def test_late_or_slightly_early_run_covers_fire_time():
    assert get_missed_hours([build_run(1), build_run(2.6), build_run(3 - 20 / HOUR), build_run(4)], now=4.5) == []


def test_long_run_excludes_overlapping_fire_times():
    assert get_missed_hours([build_run(1, duration_hours=2.5), build_run(5)], now=5.5) == [4]


def test_open_run_excludes_fire_times_until_timeout():
    settings = HOURLY_SETTINGS | {"timeout": "150m"}
    assert get_missed_hours([build_run(1, "running", None)], now=4.5, settings=settings)[-1:] == [4]


def test_job_without_runs_misses_only_since_monitoring_began():
    assert get_missed_hours([], now=5.5, metadata=ShardMetadata(get_timestamp(3.2))) == [4, 5]


@pytest.mark.parametrize("outage", [(2.9, 4.1), (3.01, 4)], ids=["around", "within the grace"])
def test_outage_excludes_overlapping_fire_times(outage):
    outages = [ExclusionWindow(*map(get_timestamp, outage))]
    assert get_missed_hours([build_run(1), build_run(6)], now=6.5, outages=outages) == [2, 5]


def test_ongoing_outage_excludes_all_later_fire_times():
    assert get_missed_hours([build_run(1)], now=6.5, outages=[ExclusionWindow(get_timestamp(2.5), inf)]) == [2]


@pytest.mark.parametrize("change", ["rescheduled_at", "enabled_at"])
def test_fire_times_before_definition_change_are_not_missed(change):
    metadata = ShardMetadata(get_timestamp(0), **{change: get_timestamp(3.5)})
    assert get_missed_hours([build_run(1), build_run(6)], now=6.5, metadata=metadata) == [4, 5]


def build_action_overrides(kind, hour, until=None):
    return build_overrides(
        [OperatorAction(kind, get_timestamp(hour), "ana", "job", until=get_timestamp(until) if until else 0)]
    )


@pytest.mark.parametrize(("pause_hour", "expected"), [(2.01, [5, 6]), (2.1, [2, 5, 6])], ids=["in grace", "after it"])
def test_pause_excludes_overlapping_fire_times(pause_hour, expected):
    overrides = build_action_overrides("pause", pause_hour, until=4.5)
    assert get_missed_hours([build_run(1)], now=6.5, overrides=overrides) == expected


def test_skip_dates_are_not_missed():
    skipped_windows = [ExclusionWindow(get_timestamp(3), get_timestamp(5) - 0.001)]
    assert get_missed_hours([build_run(1)], now=6.5, skip_windows=skipped_windows) == [2, 5, 6]


@pytest.mark.parametrize("runs", [[build_run(1)], []], ids=len)
def test_acknowledged_miss_remains_in_history(runs):
    assert get_missed_hours(runs, now=3.9, overrides=build_action_overrides("ack", 3.5))[-2:] == [2, 3]


def test_runs_absent_from_history_are_not_missed():
    assert get_missed_hours([build_run(1)], now=7.5, last_start=5) == [6, 7]


def test_older_failures_are_set_apart_and_have_no_misses_between_them():
    older_failures = [build_run(1, "failure"), build_run(9, "failure")]
    history = build_history([build_run(20), build_run(21)], now=21.5, older_failures=older_failures)
    assert [run.omitted_before for run in history.runs] == [None, "runs", "runs", "runs"]
    first_note = "older runs are not kept, except for the last 10 failures"
    assert format_events(history) == [21, 20, first_note, 9, "any runs in between are not kept", 1]
    assert compute_statistics(history)[:2] == (2, 2)


def test_expired_lease_that_was_stored_late_starts_no_misses():
    history = build_history([build_expired_run(3), build_run(20), build_run(21)], now=21.5, older_failures=[])
    assert [(run.outcome, run.omitted_before) for run in history.runs[1:]] == [("success", "runs"), ("killed", "runs")]


def test_complete_history_has_no_cut():
    history = build_history([build_run(1)], now=86.5)
    assert format_events(history) == [*range(86, 0, -1)]
    assert {run.omitted_before for run in history.runs} == {None}


def test_cut_of_missed_fire_times_is_marked_and_bounds_success_rate():
    history = build_history([build_run(1), build_run(2)], now=300.5)
    assert format_events(history) == [*range(300, 100, -1), "older missed fire times are not listed", 2, 1]
    assert [run.omitted_before for run in history.runs[198:]] == [None, "missed", "missed", "missed"]
    assert compute_statistics(history)[:2] == (0, 200)


def test_cut_of_actions_is_marked_only_within_requested_time():
    actions = [OperatorAction("ack", get_timestamp(hour), "ana", "job") for hour in range(53)]
    context = EvaluationContext(ShardMetadata(get_timestamp(0)), overrides=build_overrides(actions))
    shard_views = [ShardView(None, "", None, (), context)]
    *listed_actions, note = list_events([], shard_views)
    assert listed_actions == actions[:2:-1]
    assert note.text == "older acknowledgements and pauses are not listed (3 more)"
    assert list_events([], shard_views, get_timestamp(3)) == listed_actions


def test_period_counts_from_last_finish_and_allows_late_start():
    runs = [build_run(0, duration_hours=0.1), build_run(1.3, duration_hours=0.1), build_run(4.4, duration_hours=0.1)]
    assert get_missed_hours(runs, now=6, settings={"every": "1h"}) == [2.4, 3.4, 5.5]


def test_period_restarts_after_outage():
    outages = [ExclusionWindow(get_timestamp(0.9), get_timestamp(1.9))]
    assert get_missed_hours([build_run(0)], now=2.5, settings={"every": "1h"}, outages=outages) == []


def test_undersampled_plain_keys_show_no_missed_runs():
    runs = [build_run(1, "unknown", None), build_run(1.01, "unknown", None)]
    assert get_missed_hours(runs, now=1.011, settings={"cron": "*/5 * * * * ?", "grace": "10s"}) == []


@pytest.mark.parametrize("settings", [{"cron": "* * * * * ?"}, {"every": "1s"}], ids=str)
def test_missed_run_list_is_truncated_to_newest(settings):
    outages = [ExclusionWindow(get_timestamp(5000), get_timestamp(9000))]
    fire_times = get_missed_hours([build_run(1)], now=9000, settings=settings, outages=outages)
    assert (len(fire_times), fire_times[0] > 4999) == (MAX_FIRE_TIMES, True)


def test_lease_expiry_during_outage_has_unknown_outcome():
    runs = [build_expired_run(1), build_expired_run(2), build_run(3, "killed")]
    windows = [ExclusionWindow(get_timestamp(hour + 0.011), get_timestamp(hour + 0.5)) for hour in (2, 3)]
    outcomes = [run.outcome for run in build_run_history(runs, now=3.6, outages=windows)]
    assert outcomes == ["killed", "unknown", "killed"]


@pytest.mark.parametrize(
    ("runs", "now", "expected"),
    [
        pytest.param([(1, "success"), (2, "success")], 8.5, (2, 8, 6), id="misses"),
        pytest.param([], 3.5, (0, 3, 3), id="never ran"),
        pytest.param([(1, "success"), (2, "skipped"), (3, "failure")], 3.5, (1, 2, 0), id="skip"),
        pytest.param([(1, "retry"), (1.1, "retry"), (1.2, "success")], 1.5, (1, 1, 0), id="retries"),
        pytest.param([(1, "failure"), (1.1, "success")], 1.5, (1, 1, 0), id="rerun"),
        pytest.param([(1, "unknown"), (2, "unknown")], 3.5, (0, 0, 1), id="plain keys"),
        pytest.param([(1, "unknown"), (2, "success")], 3.5, (1, 2, 1), id="one unknown"),
    ],
)
def test_success_rate_is_over_owed_fire_times(runs, now, expected):
    statistics = compute_statistics(
        build_history([build_run(*run) for run in runs], now, metadata=ShardMetadata(get_timestamp(0.5)))
    )
    assert (statistics.success_count, statistics.owed_count, statistics.missed_count) == expected


def test_durations_omit_skips_retries_expired_leases_and_older_failures():
    runs = [build_run(hour, duration_hours=hour / HOUR) for hour in range(1, 20)]
    runs += [build_run(20, "killed", 20 / HOUR), build_run(21, "skipped", 0.5), build_run(22, "retry", 0.5)]
    history = build_history([*runs, build_expired_run(23)], now=23.5, older_failures=[build_run(0, "failure", 0.5)])
    statistics = compute_statistics(history)
    assert (statistics.median_duration, statistics.p95_duration) == pytest.approx((10.5, 19))


def test_timeline_has_one_mark_for_each_fire_time_by_its_result():
    runs = [build_run(1, "failure"), build_run(1.2), build_run(2, "retry"), build_run(2.1, "retry")]
    runs += [build_run(3, "skipped", None), build_run(6, "failure"), build_expired_run(7), build_run(8, "unknown")]
    options = {
        "outages": [ExclusionWindow(get_timestamp(3.9), get_timestamp(4.1))],
        "overrides": build_action_overrides("pause", 5.9, until=6.5),
    }
    shard_view, history = build_shard_view(runs, 8.5, **options), build_history(runs, 8.5, **options)
    context = build_single_shard_context(SimpleNamespace(timestamp=get_timestamp(8.5)), shard_view, history)
    assert [(mark.style.title, len(mark.run_views)) for mark in context["timeline"]] == [
        ("Succeeded", 2),
        ("Failed", 2),
        ("Skipped", 1),
        ("Unconfirmed", 0),
        ("Missed", 1),
        ("Excluded", 1),
        ("Killed", 1),
        ("Ran", 1),
    ]


def test_output_is_stripped_of_terminal_control_sequences():
    assert strip_control_sequences("\x1b[31mred\x1b[0m\r\n\x1b]0;title\x07\t50%\r99%\n") == "red\n]0;title\t50%\n99%"
