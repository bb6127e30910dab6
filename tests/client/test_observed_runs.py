"""Test the storage of runs that a source observed in a scheduler, and that the job did not report."""

from functools import partial

import pytest

from tests.support.helpers import get_past_epoch_ms, read_run_record
from tests.support.simulator import SimulatedExporter

DAY = 86_400


@pytest.fixture
def submit_observed_report(submit_report):
    return partial(submit_report, via="source")


def test_observed_start_has_original_time_and_no_lease(submit_observed_report, read_job_record, stopwatch):
    submit_observed_report("start", 1, age=2 * DAY, elapsed=0)
    [run] = read_job_record()["open"]
    assert (run["start"], "renewed" in run) == (stopwatch.approx_timestamp(age=2 * DAY), False)
    assert "pinged" not in read_job_record()


def test_replay_is_idempotent_even_after_run_ids_are_evicted(submit_observed_report, read_job_record, client):
    def replay_reports():
        for run_number, outcome in (1, "failure"), (2, "success"), (3, "killed"):
            submit_observed_report("start", run_number, age=(9 - run_number) * DAY)
            submit_observed_report(outcome, run_number, age=(9 - run_number) * DAY - 60, elapsed=60)
        submit_observed_report("start", 4, age=DAY)
        return read_job_record()

    initial_record = replay_reports()
    assert (initial_record["failures"], initial_record["successes"], len(initial_record["open"])) == (2, 1, 1)
    assert replay_reports() == initial_record
    finished_ids_key = "jobwatch:{JobDownException:job}:finished"
    assert client.ttl(finished_ids_key) > 365 * DAY
    client.set(finished_ids_key, client.get(finished_ids_key)[:17])
    assert replay_reports() == initial_record


def test_unknown_outcome_closes_run_without_changing_counts(submit_observed_report, read_job_record):
    submit_observed_report("failure", 1, age=100, elapsed=5)
    submit_observed_report("start", 2, age=50)
    submit_observed_report("unknown", 2)
    record = read_job_record()
    assert (record["streak"], record["failures"], record.get("successes")) == (1, 1, None)
    assert (record.get("open"), [duration for _, duration in record["recent"]]) == (None, [5000])


def test_finish_without_duration_sets_start_time(submit_observed_report, read_job_record, stopwatch):
    submit_observed_report("success", 1, age=30)
    assert read_job_record()["start"] == stopwatch.approx_timestamp(age=30)
    assert read_job_record().keys() & {"recent", "finish_only"} == set()


def test_job_report_takes_precedence_over_observed_runs(submit_observed_report, submit_report, read_job_record):
    submit_observed_report("start", 1, age=10)
    submit_report("success", 2, elapsed=5)
    submit_observed_report("failure", 1, elapsed=10)
    submit_observed_report("start", 3)
    assert read_job_record().keys() & {"open", "failures", "observed"} == set()


def test_plain_keys_take_precedence_and_are_not_modified(submit_observed_report, read_job_record, client):
    submit_observed_report("start", 1, age=10)
    client.set("JobDownException:job", "2027-01-04 10:00:00")
    submit_observed_report("failure", 1, elapsed=10)
    submit_observed_report("failure", 2, elapsed=0)
    assert read_job_record().keys() & {"open", "failures", "observed"} == set()
    assert client.get("JobDownException:job") == b"2027-01-04 10:00:00"


def test_unreported_observed_run_counts_only_with_known_outcome(submit_observed_report, submit_report, read_job_record):
    submit_report("success", 1, age=DAY, elapsed=5)
    submit_observed_report("unknown", 3, age=99, elapsed=10)
    assert read_job_record()["start"] < get_past_epoch_ms(DAY)
    submit_observed_report("failure", 2, elapsed=10, error="BackoffLimitExceeded")
    assert (read_job_record()["streak"], read_job_record()["last_failure"]["error"]) == (1, "BackoffLimitExceeded")


def test_start_observed_after_later_finish_opens_run(submit_observed_report, read_job_record):
    submit_observed_report("success", 1, age=10, elapsed=5)
    submit_observed_report("start", 2, age=12)
    assert len(read_job_record()["open"]) == 1


def test_success_timestamp_is_not_counted_in_addition_to_run(tmp_path_factory, stack, monkeypatch):
    simulator = SimulatedExporter(tmp_path_factory.mktemp("r"), stack, monkeypatch)
    simulator.send_report("success", "1" * 16, elapsed=5, via="source")
    simulator.set_time(simulator.now + 1)
    simulator.send_report("success", "2" * 16, via="source")
    assert read_run_record(simulator.client, "j")["successes"] == 1
