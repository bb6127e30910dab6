"""A hung Kubernetes API server is at first indistinguishable from an idle one. No alert may be false or missed."""

import dataclasses
import threading

import pytest

from jobwatch_exporter.config.loader import load_config
from jobwatch_exporter.discovery import job_discovery, source_runner
from jobwatch_exporter.ingest import observed_run_writer
from jobwatch_exporter.model.job_definitions import ObservedRun
from jobwatch_exporter.model.scan_result import SourceError
from jobwatch_exporter.sources.kubernetes.api import READ_TIMEOUT_SECONDS
from jobwatch_exporter.sources.kubernetes.definitions import parse_cronjob
from jobwatch_exporter.storage.source_checkpoints import CheckpointCache
from tests.support.helpers import wait_until
from tests.support.kubernetes_objects import build_cronjob
from tests.support.simulator import parse_test_time

OBSERVED_RUN = ObservedRun("j", "", "1", parse_test_time("03-01 00:00"))


class FakeKubernetesSource:
    """Publishes one run of a CronJob that fires every minute, then stays idle until `unreachable_event` is set."""

    name, connection_settings, has_run_history = "kubernetes:*", None, True

    def __init__(self, simulator):
        self.simulator, self.runs, self.unreachable_event = simulator, [OBSERVED_RUN], threading.Event()

    def apply_settings(self, definition_set):
        return definition_set

    def run_session(self, sink):
        if not self.unreachable_event.is_set():
            sink.publish_update(parse_cronjob(self.name, "j", build_cronjob(schedule="* * * * *")), self.runs)
        while not self.unreachable_event.wait(0.01):
            if sink.stop_event.is_set():
                return
        raise SourceError("the API server does not respond")

    def get_states_after(self, seconds):
        """Return the alert states `seconds` after the run's start, once the observed runs have been stored."""
        self.simulator.advance_clock_to(OBSERVED_RUN.start + seconds)
        wait_until(lambda: self.unreachable_event.is_set() or self._get_coverage_end() >= self.simulator.now - 0.5)
        return self.simulator.get_alert_states()

    def disconnect(self):
        self.unreachable_event.set()
        wait_until(self._has_source_error)

    def _has_source_error(self):
        self.simulator.engine.sync_state()
        return self.simulator.engine.catalogue.source_errors

    def _get_coverage_end(self):
        (checkpoint_cache := CheckpointCache()).load(self.simulator.connection, self.name, self.simulator.now)
        return checkpoint_cache.get_latest(self.name)[0].stored_until


@pytest.fixture
def source(simulator, monkeypatch):
    monkeypatch.setattr(observed_run_writer, "FLUSH_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(source_runner, "INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(source_runner, "MAX_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(job_discovery, "create_source", lambda fake_source: fake_source)
    simulator.configure_jobs({"name": "other", "every": "1w"})
    fake_source = FakeKubernetesSource(simulator)
    simulator.engine.apply_config(dataclasses.replace(load_config(simulator.config_path), sources=(fake_source,)))
    assert fake_source.get_states_after(1) == []
    return fake_source


@pytest.mark.parametrize("hangs_at", [25, 59])
def test_run_does_not_overrun_while_source_hangs(source, hangs_at):
    detected_at = hangs_at + READ_TIMEOUT_SECONDS
    assert source.get_states_after(61) == source.get_states_after(detected_at) == []
    source.disconnect()
    assert [source.get_states_after(detected_at + delay) for delay in (1, 6, 7, 60, 600)] == [[]] * 5


def test_overrun_alerts_after_hang_detection_delay(source):
    assert (source.get_states_after(110), source.get_states_after(111)) == ([], ["timeout"])
    source.disconnect()
    assert "timeout" in source.get_states_after(150)


@pytest.mark.parametrize(
    ("run_changes", "expected_states"),
    [({}, ["timeout"]), ({"outcome": "failure", "finish": OBSERVED_RUN.start + 30}, ["failed"])],
)
def test_problem_during_hang_alerts_after_recovery(source, run_changes, expected_states):
    source.get_states_after(65)
    source.disconnect()
    assert source.get_states_after(100) == []
    source.runs = [OBSERVED_RUN._replace(**run_changes)]
    source.unreachable_event.clear()
    assert source.get_states_after(120) == expected_states


def test_run_does_not_overrun_while_redis_rejects_its_finish(source, simulator):
    assert source.get_states_after(108) == []
    simulator.client.config_set("maxmemory", 1)
    assert simulator.evaluate_at(OBSERVED_RUN.start + 112) == []
    simulator.client.config_set("maxmemory", 0)
    assert source.get_states_after(113) == ["timeout"]
