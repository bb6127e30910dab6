"""The job key `fixed_delay`, from the config to the alerts, the metrics and the pages."""

import pytest

from jobwatch_exporter.config.loader import ConfigError, load_config
from jobwatch_exporter.schedule import Schedule
from tests.support.helpers import fetch_url, run_jobwatch, scrape_metrics
from tests.support.simulator import SimulatedExporter


@pytest.fixture
def simulator(tmp_path_factory, stack, monkeypatch, isolated_redis_url):
    return SimulatedExporter(tmp_path_factory.mktemp("w"), stack, monkeypatch)


@pytest.mark.parametrize(
    ("settings", "timeout"),
    [({"fixed_delay": "2s"}, 3600), ({"fixed_delay": "2h"}, 7200), ({"fixed_delay": "2s", "timeout": "10s"}, 10)],
    ids=str,
)
def test_timeout_defaults_to_longer_of_hour_and_delay(simulator, settings, timeout):
    simulator.configure_jobs(settings)
    simulator.send_report("start", "a")
    start = simulator.now
    assert simulator.evaluate_at(start + timeout) == []
    assert "timeout" in simulator.evaluate_at(start + timeout + 1)


def test_next_run_is_due_one_delay_after_finish(simulator):
    simulator.configure_jobs({"fixed_delay": "2s", "grace": "10s"})
    simulator.advance_clock_to(finish := simulator.now + 40)
    simulator.report_run(seconds=40)
    assert (simulator.evaluate_at(finish + 12), simulator.evaluate_at(finish + 13)) == ([], ["down"])


@pytest.mark.parametrize("should_restart", [False, True])
@pytest.mark.parametrize("change_minutes", [50, 62, 70], ids=["before due", "within grace", "down"])
@pytest.mark.parametrize(("old_key", "new_key"), [("every", "fixed_delay"), ("fixed_delay", "every")])
def test_change_of_key_keeps_due_time(simulator, old_key, new_key, change_minutes, should_restart):
    simulator.configure_jobs({old_key: "1h"})
    simulator.report_run()
    finish = simulator.now
    simulator.evaluate_at(finish + 60 * change_minutes)
    if should_restart:
        simulator.stop_exporter()
    simulator.configure_jobs({new_key: "1h"})
    assert simulator.evaluate_at(finish + 60 * 71) == simulator.get_read_only_alert_states() == ["down"]


def test_change_of_key_keeps_failure(simulator):
    simulator.configure_jobs({"every": "2s"})
    simulator.report_run("failure")
    simulator.configure_jobs({"fixed_delay": "2s"})
    assert simulator.get_alert_states() == ["failed"]


def test_stored_fixed_delay_is_restored_to_evaluate_reschedule(simulator):
    simulator.configure_jobs({"fixed_delay": "1d"})
    simulator.report_run()
    simulator.evaluate_at(change_time := simulator.now + 7200)
    simulator.stop_exporter()
    simulator.configure_jobs({"fixed_delay": "1m"})
    assert (simulator.get_alert_states(), simulator.evaluate_at(change_time + 300)) == ([], ["down"])


def test_default_applies_only_to_entries_without_schedule(write_config):
    config = write_config("""
defaults: {fixed_delay: 30s, timezone: UTC, dialect: quartz}
jobs: [{name: a}, {name: b, every: 1m}, {name: c, cron: "0 0 9 ? * 2"}]
""")
    assert [job.schedule for job in load_config(config).jobs.values()] == [
        Schedule.fixed_delay(30, "UTC"),
        Schedule.every(60, "UTC"),
        Schedule.parse("0 0 9 ? * 2", "UTC", "quartz"),
    ]


@pytest.mark.parametrize("value", ["0s", "-1s", "soon", "[2s]"])
def test_invalid_delay_is_rejected(write_config, value):
    with pytest.raises(ConfigError, match="job 'a': fixed_delay: "):
        load_config(write_config(f"jobs: [{{name: a, fixed_delay: {value}}}]"))


def test_check_shows_delay_and_default_timeout(write_config, redis_url):
    output = run_jobwatch("check", "--config", write_config("jobs: [{name: a, fixed_delay: 2s}]")).stdout
    assert "schedule  fixed_delay 2s in " in output
    assert "timeout 1 h" in output


def test_exporter_shows_fixed_delay(exporter_factory, redis_url):
    exporter = exporter_factory("jobs: [{name: a, fixed_delay: 2s}]")
    assert scrape_metrics(exporter)("job_info", "a", schedule="fixed_delay 2s", dialect="fixed_delay") == 1
    assert b"2 s after each run ends" in fetch_url(f"http://{exporter.address}/")[1]
