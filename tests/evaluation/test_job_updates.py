"""An update of a job's definition raises no false alert, and clears no real one."""

import pytest

MONTHLY = {"cron": "0 2 1 * *"}


@pytest.fixture(params=["reload", "restart"])
def update_jobs(request, simulator):
    def apply_update(*jobs):
        if request.param == "restart":
            simulator.stop_exporter()
        simulator.configure_jobs(*jobs)

    return apply_update


@pytest.mark.parametrize(
    "new_settings",
    [
        {"cron": "0 02 1 * *"},
        {"cron": "0 3 2 * *"},
        {"every": "31d"},
        MONTHLY | {"timezone": "CET"},
    ],
    ids=str,
)
def test_reschedule_keeps_missed_run(simulator, update_jobs, new_settings):
    simulator.configure_jobs(MONTHLY)
    simulator.advance_clock_to("03-01 02:00:01")
    simulator.report_run()
    assert simulator.evaluate_at("06-04 02:00") == ["down"]
    update_jobs(new_settings)
    assert simulator.get_alert_states() == simulator.get_read_only_alert_states() == ["down"]
    update_jobs(MONTHLY)
    assert simulator.get_alert_states() == ["down"]


def test_reschedule_keeps_missed_first_run(simulator, update_jobs):
    simulator.configure_jobs(MONTHLY)
    assert simulator.evaluate_at("03-05 00:00") == ["down"]
    update_jobs({"cron": "0 02 1 * *"})
    assert simulator.get_alert_states() == ["down"]


def test_reschedule_within_grace_does_not_exclude_fire_time(simulator, update_jobs):
    simulator.configure_jobs(MONTHLY)
    simulator.advance_clock_to("03-01 02:01")
    update_jobs({"cron": "0 02 1 * *"})
    assert (simulator.evaluate_at("03-01 02:03"), simulator.evaluate_at("03-01 02:03:01")) == ([], ["down"])


def test_reschedule_keeps_overrun(simulator, update_jobs):
    simulator.configure_jobs({"cron": "0 * * * *"})
    simulator.advance_clock_to("03-01 01:30")
    simulator.report_run(seconds=5400)
    assert simulator.evaluate_at("03-01 01:40") == ["timeout"]
    update_jobs({"cron": "00 * * * *"})
    assert simulator.evaluate_at("03-01 01:50") == ["timeout"]


def test_reschedule_keeps_unconfirmed_state(simulator, update_jobs):
    simulator.configure_jobs(MONTHLY)
    simulator.advance_clock_to("03-01 01:59")
    with simulator.simulate_outage(120):
        pass
    assert simulator.evaluate_at("03-02 00:00") == ["unconfirmed"]
    update_jobs({"cron": "0 02 1 * *"})
    assert simulator.get_alert_states() == ["unconfirmed"]


def test_correcting_schedule_clears_false_alert(simulator, update_jobs):
    simulator.configure_jobs({"cron": "0 2 * * *"})
    simulator.advance_clock_to("03-01 02:00:01")
    simulator.report_run()
    assert simulator.evaluate_at("03-04 00:00") == ["down"]
    update_jobs(MONTHLY)
    assert (simulator.get_alert_states(), simulator.evaluate_at("04-01 02:03:01")) == ([], ["down"])


def test_on_time_shard_is_not_due_until_new_schedule_fires(simulator, update_jobs):
    simulator.configure_jobs(MONTHLY | {"shards": 2})
    simulator.advance_clock_to("03-01 03:00")
    simulator.report_run(seconds=3600, shard="0")
    simulator.advance_clock_to("03-04 00:01")
    update_jobs({"cron": "*/5 * * * *", "shards": 2})
    assert [shard_view.problems for shard_view in simulator.get_shard_views()] == [[], ["down"]]
    assert simulator.evaluate_at("03-04 00:08:01") == ["down", "down"]


def test_readded_job_without_runs_resets_monitored_since(simulator, update_jobs):
    simulator.configure_jobs({"every": "1h"})
    update_jobs({"name": "other", "every": "1w"})
    simulator.advance_clock_to("03-03 00:00")
    update_jobs({"every": "1h"})
    assert (simulator.get_alert_states(), simulator.evaluate_at("03-03 01:03:01")) == ([], ["down"])
