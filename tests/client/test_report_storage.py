"""Test how reports update a shard's run record in Redis."""

import json
import re
import threading
import time

import pytest

from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.connection import NewerFormatError
from jobwatch_exporter.storage.reports import read_reporters, send_reports
from tests.support.helpers import get_past_epoch_ms, resume_process, suspend_process

RECORD_KEY = "jobwatch:{JobDownException:job}"


def get_recent_durations(record):
    return [duration for _, duration in record["recent"]]


def test_report_sets_plain_start_key_from_age(submit_report, client, stopwatch):
    submit_report("start", 1, age=30, elapsed=0)
    assert int(client.get("JobDownException:job")) == stopwatch.approx_timestamp(age=30)


def test_overlapping_runs_have_separate_durations(submit_report, read_job_record, stopwatch):
    submit_report("start", 1, age=50)
    submit_report("start", 2, age=40)
    submit_report("success", 1, age=20)
    submit_report("success", 2)
    assert get_recent_durations(read_job_record()) == [stopwatch.approx_duration(30), stopwatch.approx_duration(40)]
    assert read_job_record().get("open") is None


def test_finish_without_id_leaves_older_run_open(submit_report, read_job_record, stopwatch):
    submit_report("start", age=500)
    submit_report("start", age=5)
    submit_report("success")
    [hung_run] = read_job_record()["open"]
    assert hung_run["start"] == stopwatch.approx_timestamp(age=500)
    assert get_recent_durations(read_job_record()) == [stopwatch.approx_duration(5)]


def test_finish_without_start_is_heartbeat_until_next_start(submit_report, read_job_record):
    submit_report("success")
    assert read_job_record()["finish_only"] and "recent" not in read_job_record()
    submit_report("start")
    assert "finish_only" not in read_job_record()


def test_duplicate_reports_with_same_id_count_once(submit_report, read_job_record):
    for event in "start", "start", "failure", "failure", "start":
        submit_report(event, 7)
    assert (read_job_record()["failures"], read_job_record()["streak"], read_job_record().get("open")) == (1, 1, None)


def test_success_resets_failure_streak(submit_report, read_job_record):
    for run_number, event in enumerate(["failure", "failure", "success", "failure"]):
        submit_report(event, run_number)
    assert (read_job_record()["streak"], read_job_record()["failures"], read_job_record()["successes"]) == (1, 3, 1)


def test_late_reports_do_not_override_newer_reports(submit_report, read_job_record):
    submit_report("failure", 1, elapsed=1)
    latest_start = read_job_record()["start"]
    submit_report("success", 2, age=100, elapsed=7)
    record = read_job_record()
    assert (record["start"], record["streak"], get_recent_durations(record)[-1]) == (latest_start, 1, 1000)
    submit_report("success", 3, elapsed=1)
    submit_report("failure", 4, age=50, elapsed=1)
    assert "streak" not in read_job_record()


def test_retry_corrects_start_time_of_delayed_report(submit_report, read_job_record, stopwatch):
    submit_report("start", 1, elapsed=0)
    submit_report("start", 1, age=60, elapsed=0)
    record = read_job_record()
    assert record["start"] == record["open"][0]["start"] == stopwatch.approx_timestamp(age=60)


def test_renewal_restores_run_after_data_loss(submit_report, read_job_record, stopwatch):
    submit_report("start", 1, elapsed=600)
    [run] = read_job_record()["open"]
    assert (run["start"], run["renewed"]) == (stopwatch.approx_timestamp(age=600), stopwatch.approx_timestamp(age=0))


def test_long_run_duration_is_retained_after_burst_of_short_runs(submit_report, read_job_record):
    submit_report("success", 0, elapsed=90)
    for run_number in range(1, 50):
        submit_report("success", run_number, elapsed=0)
    assert get_recent_durations(read_job_record()) == [90_000, 0, 0, 0, 0, 0]


def test_open_runs_are_capped_and_oldest_are_retained(submit_report, read_job_record, client):
    for run_number in range(200):
        submit_report("start", run_number, age=200 - run_number, abandon_after=9999)
    assert [int(run["id"], 16) for run in read_job_record()["open"]] == list(range(64))
    assert client.strlen(RECORD_KEY) < 8000


def test_killed_runs_are_evicted_and_counted_as_failures(submit_report, read_job_record, client):
    killed_runs = [
        {"id": str(i), "start": get_past_epoch_ms(300), "renewed": get_past_epoch_ms(200)} for i in range(64)
    ]
    client.set(RECORD_KEY, json.dumps({"format": 1, "start": get_past_epoch_ms(300), "open": killed_runs}))
    submit_report("start", 1, elapsed=0)
    assert (len(read_job_record()["open"]), read_job_record()["failures"], read_job_record()["streak"]) == (1, 64, 64)


def test_abandoned_run_is_removed_after_later_run_finishes(submit_report, read_job_record):
    submit_report("start", 1, age=100, abandon_after=50)
    submit_report("start", 2, age=90, abandon_after=500)
    submit_report("success", 3)
    assert [int(run["id"], 16) for run in read_job_record()["open"]] == [2]


def test_buffered_finish_and_retries_count_once_and_close_one_run(submit_report, read_job_record, stopwatch):
    submit_report("start", age=900)
    submit_report("start", age=20)
    submit_report("failure", age=10, retry_window=60)
    submit_report("failure", age=5, retry_window=60)
    submit_report("failure")
    record = read_job_record()
    assert (record["failures"], len(record["open"]), "finish_only" in record) == (1, 1, False)
    assert get_recent_durations(record) == [stopwatch.approx_duration(10)]


def test_buffered_finish_without_start_keeps_outcome(submit_report, read_job_record, stopwatch):
    submit_report("failure", age=10, retry_window=60)
    assert (read_job_record()["streak"], read_job_record()["start"]) == (1, stopwatch.approx_timestamp(age=10))
    submit_report("success", age=5, retry_window=60)
    assert "streak" not in read_job_record()


def test_buffered_finish_does_not_deduplicate_next_run(submit_report, read_job_record):
    submit_report("failure", age=10, retry_window=60)
    submit_report("start")
    submit_report("failure")
    assert read_job_record()["streak"] == 2


def test_second_attempt_with_same_id_can_succeed(submit_report, read_job_record):
    for event in "start", "failure", "start", "success":
        submit_report(event, 7)
    assert (read_job_record().get("streak"), read_job_record().get("open")) == (None, None)


@pytest.mark.parametrize("corrupt_value", ["{", "[]", '{"format": 1, "open": 3}', '{"format": 1, "start": "x"}', None])
def test_corrupt_record_is_replaced(submit_report, read_job_record, client, corrupt_value):
    client.set(RECORD_KEY, corrupt_value) if corrupt_value else client.hset(RECORD_KEY, "a", "b")
    submit_report("success", 1, elapsed=1)
    assert read_job_record()["successes"] == 1


def test_future_dated_record_does_not_override_new_reports(submit_report, read_job_record, client, stopwatch):
    future_time = get_past_epoch_ms(-9999)
    client.set(RECORD_KEY, json.dumps({"format": 1, "start": future_time, "finish": future_time}))
    submit_report("success", 1, elapsed=0)
    assert read_job_record()["start"] == stopwatch.approx_timestamp(age=0)


def test_newer_format_record_is_rejected_and_not_modified(connection, client):
    client.set(RECORD_KEY, '{"format": 2}')
    [error] = send_reports(connection, [Report("job", "", "success", "", time.monotonic())])
    assert isinstance(error, NewerFormatError)
    assert client.get(RECORD_KEY) == b'{"format": 2}'


def test_reporter_index_is_bounded_and_entries_expire(connection, client):
    client.zadd("jobwatch:reporters", {"stale\n": time.time() - 26 * 3600})
    assert read_reporters(connection, time.time()) == []
    send_reports(connection, [], [(f"typo{index}", "") for index in range(10_500)])
    assert client.zcard("jobwatch:reporters") == 10_000
    assert 0 < client.ttl("jobwatch:reporters") <= 25 * 3600


def test_buffered_finishes_of_separate_runs_count_separately(submit_report, read_job_record):
    for report_age in 300, 200, 100:
        submit_report("failure", age=report_age, retry_window=50)
    submit_report("failure")
    assert read_job_record()["streak"] == 4


def test_slow_connection_does_not_shift_report_time(redis_server, connection, read_job_record, stopwatch):
    suspend_process(redis_server)
    report = Report("job", "", "start", f"{1:016x}", time.monotonic(), elapsed=0)
    threading.Timer(1, resume_process, [redis_server]).start()
    assert send_reports(connection, [report]) == [None]
    assert read_job_record()["start"] == stopwatch.approx_timestamp(age=0)
    assert read_job_record()["start"] <= get_past_epoch_ms(1) + 5  # not late by the 1 s that connecting took


def test_record_has_last_failure_details_and_success_duration(submit_report, read_job_record, stopwatch):
    submit_report("failure", 1, age=9, elapsed=1, exit_status=28, host="db1")
    submit_report("success", 2, elapsed=7)
    submit_report("failure", 3, age=50, elapsed=1, error="Older")
    failure_time = stopwatch.approx_timestamp(age=9)
    assert read_job_record()["last_failure"] == {"at": failure_time, "exit_status": 28, "host": "db1"}
    assert read_job_record()["success_duration"] == 7000


def test_killed_run_is_failure_with_killed_flag(submit_report, read_job_record):
    submit_report("start", 1, host="db1")
    submit_report("killed", 1, signal="SIGKILL")
    expected_fields = {"killed": True, "signal": "SIGKILL", "host": "db1"}
    assert read_job_record()["streak"] == 1
    assert read_job_record()["last_failure"].items() >= expected_fields.items()


def test_record_has_transport_and_exit_wait_of_last_run(submit_report, read_job_record):
    def submit_and_read_origin(*arguments, **fields):
        submit_report(*arguments, **fields)
        return read_job_record().get("pinged"), read_job_record().get("waits")

    assert submit_and_read_origin("start", 1, elapsed=0, exit_wait=10, via="http") == (True, 10_000)
    assert submit_and_read_origin("start", 2, via="http") == (True, None)
    assert submit_and_read_origin("start", 3, elapsed=0, exit_wait=2) == (None, 2000)


def test_finish_without_id_closes_pinged_run_not_leased_run(submit_report, read_job_record, stopwatch):
    submit_report("start", 1, age=9)
    submit_report("start", 2, age=5, elapsed=0)
    submit_report("success")
    assert get_recent_durations(read_job_record()) == [stopwatch.approx_duration(9)]
    assert [int(run["id"], 16) for run in read_job_record()["open"]] == [2]


@pytest.mark.parametrize("clock_skew", [3600, 200, 5])
def test_future_timestamps_are_clamped_after_clock_rollback(submit_report, read_job_record, client, clock_skew):
    future_time = get_past_epoch_ms(-clock_skew)
    timestamp_fields = dict.fromkeys(["start", "finish", "finished_start", "success", "doubt_until"], future_time)
    open_runs = [
        {"id": "leased", "start": get_past_epoch_ms(500), "renewed": future_time},
        {"id": "", "start": future_time, "abandon": future_time + 9000},
    ]
    nested_fields = {"open": open_runs, "recent": [[future_time - 10, 10]], "last_failure": {"at": future_time}}
    record = {"format": 1, "doubt": "failure", "failures": 4} | timestamp_fields | nested_fields
    client.set(RECORD_KEY, json.dumps(record))
    submit_report("failure", age=2, exit_status=3)
    stored_record = read_job_record()
    assert max(map(int, re.findall(r"\d{13}", json.dumps(stored_record)))) <= get_past_epoch_ms(0)
    assert (stored_record["failures"], stored_record["streak"], len(stored_record["open"])) == (5, 1, 1)
    assert stored_record["last_failure"]["exit_status"] == 3


def test_failure_count_is_unchanged_when_killed_run_resumes(submit_report, read_job_record, client):
    expired_run = {"id": f"{1:016x}", "start": get_past_epoch_ms(2000), "renewed": get_past_epoch_ms(1000)}
    client.set(RECORD_KEY, json.dumps({"format": 1, "start": get_past_epoch_ms(2000), "open": [expired_run]}))
    submit_report("success", 2, elapsed=0)
    assert (read_job_record()["failures"], read_job_record()["last_failure"]["killed"]) == (1, True)
    submit_report("start", 1, elapsed=2000)
    submit_report("success", 1, elapsed=2000)
    assert read_job_record()["failures"] == 1


def test_failing_since_is_start_of_failure_streak(submit_report, read_job_record, stopwatch):
    for run_number, event in enumerate(["failure", "success", "failure", "failure"]):
        submit_report(event, run_number, age=90 - 10 * run_number)
    assert read_job_record()["failing_since"] == stopwatch.approx_timestamp(age=70)
    submit_report("success", 9)
    assert "failing_since" not in read_job_record()
