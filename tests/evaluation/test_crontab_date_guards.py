"""A day that a crontab line's date guard skips is not a missed run, and does not clear an alert."""

import os
import shlex
import subprocess

import pytest

from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND
from jobwatch_exporter.instrumentation.crontab.rewriter import wrap_crontab
from jobwatch_exporter.instrumentation.wrapper_config import WrapperConfig
from jobwatch_exporter.storage.run_history import read_history
from tests.evaluation.test_operator_overrides import (
    add_action,
    simulate_failure,
    simulate_killed_run,
    simulate_overrun,
    simulate_too_fast_run,
)

JOB = {"cron": "0 9 1-7 * *", "timeout": "1m", "min_duration": "1s"}
PROGRAM = shlex.join(map(str, JOBWATCH_COMMAND))


def run_crontab_line(simulator, day, guarded_command="[ $DAY = 1 ] && env false"):
    """Run the wrapped line on `day` of March, and return the alert states. The guard passes only on day 1."""
    crontab = f"0 9 1-7 * * {guarded_command} # jobwatch: j\n".encode()
    command = wrap_crontab(crontab, WrapperConfig(PROGRAM, ""), "user").text.split(" ", 5)[5]
    simulator.advance_clock_to(f"03-0{day} 09:00:05")
    subprocess.run(["sh", "-c", command], env=os.environ | {"DAY": str(day)})
    return simulator.evaluate_at(f"03-0{day} 12:00")


@pytest.mark.parametrize("guarded_command", ["[ $DAY = 1 ] && env false", "if [ $DAY = 1 ]; then env false; fi"])
def test_failure_persists_across_skipped_days(simulator, guarded_command):
    simulator.configure_jobs(JOB)
    assert [run_crontab_line(simulator, day, guarded_command) for day in (1, 2, 3)] == [["failed"]] * 3
    assert simulator.get_shard_views()[0].status.last_failure.exit_status == 1
    assert simulator.evaluate_at("03-04 09:03:01") == ["down", "failed"]


@pytest.mark.parametrize(
    ("run_scenario", "expected_state"),
    [
        (simulate_failure, "failed"),
        (simulate_killed_run, "failed"),
        (simulate_overrun, "timeout"),
        (simulate_too_fast_run, "too_fast"),
    ],
)
def test_skipped_day_preserves_problem_and_ack(simulator, run_scenario, expected_state):
    simulator.configure_jobs(JOB)
    simulator.advance_clock_to("03-01 09:02")
    run_scenario(simulator)
    assert run_crontab_line(simulator, 2) == [expected_state]
    add_action(simulator, "ack")
    assert run_crontab_line(simulator, 3) == []


def test_skipped_day_is_recorded_without_outcome_or_duration(simulator):
    simulator.advance_clock_to("03-02 00:00")
    simulator.configure_jobs(JOB)
    assert run_crontab_line(simulator, 2) == []
    [run] = read_history(simulator.connection, "j", "")
    assert (run.outcome, run.duration_seconds) == ("skipped", None)
    status = simulator.get_shard_views()[0].status
    assert (status.success_count, status.grace) == (0, 180)


def test_failure_before_reenable_stays_suppressed_on_skipped_day(simulator):
    simulator.configure_jobs(JOB)
    run_crontab_line(simulator, 1)
    simulator.configure_jobs(JOB | {"disabled": True})
    simulator.advance_clock_to("03-02 00:00")
    simulator.configure_jobs(JOB)
    assert run_crontab_line(simulator, 2) == []
