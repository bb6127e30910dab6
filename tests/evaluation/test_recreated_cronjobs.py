"""A CronJob that is deleted and applied again, with an exporter watching or not."""

from datetime import UTC, datetime

import pytest

from jobwatch_exporter.ingest.observed_run_writer import ObservedRunWriter
from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.sources.kubernetes.cronjob_tracker import CronJobTracker
from jobwatch_exporter.sources.kubernetes.source import KubernetesSource
from jobwatch_exporter.storage.action_log import add_actions
from tests.support.kubernetes_objects import FIRE_TIME, build_batch_job, build_cronjob
from tests.support.simulator import parse_test_time


class FakeCluster:
    """Holds one hourly CronJob and its Jobs. The test's thread does the work of the source's and the writer's."""

    def __init__(self, simulator, monkeypatch):
        self.simulator, self.objects, self._tracker, self._writer = simulator, [], None, None
        self.should_store_runs = True
        monkeypatch.setattr(KubernetesSource, "run_session", lambda source, sink: sink.stop_event.wait())
        monkeypatch.setattr(ObservedRunWriter, "start", lambda writer: setattr(self, "_writer", writer))
        monkeypatch.setattr(ObservedRunWriter, "close", lambda writer: None)
        simulator.configure_jobs(discovery={"kubernetes": [{"timezone": "UTC"}]})
        self._start_session()

    def create_cronjob(self, timestamp, **spec):
        self.advance_clock_to(timestamp)
        creation_time = datetime.fromtimestamp(self.simulator.now, UTC).isoformat()
        self._add_object(build_cronjob(metadata={"uid": creation_time, "creationTimestamp": creation_time}, **spec))

    def create_job(self, fire_time, condition_type="Complete"):
        self.advance_clock_to(parse_test_time(fire_time) + 31)
        owners = [{"kind": "CronJob", "uid": self.objects[0].metadata.uid}]
        fire_offset = int(parse_test_time(fire_time)) - FIRE_TIME
        self._add_object(build_batch_job(fire_offset, condition_type, metadata={"ownerReferences": owners}))

    def delete_cronjob(self, timestamp):
        self.advance_clock_to(timestamp)
        for api_object in self.objects:
            self._tracker.remove_object(api_object, self.simulator.now)
        self.objects = []
        self._publish_update()

    def start_exporter(self, timestamp):
        self.simulator.set_time(timestamp)
        self.simulator.start_exporter()
        self._start_session()

    def advance_clock_to(self, timestamp):
        self.simulator.advance_clock_to(timestamp)
        self._publish_update()

    def get_states(self, timestamp):
        self.advance_clock_to(timestamp)
        return [state for shard_view in self.simulator.get_shard_views() for state in shard_view.states]

    def _add_object(self, api_object):
        self.objects.append(api_object)
        self._tracker.upsert_object(api_object)
        self._publish_update()

    def _start_session(self):
        self._tracker = CronJobTracker(KubernetesSource())
        for api_object in self.objects:
            self._tracker.upsert_object(api_object)
        self._publish_update()

    def _publish_update(self):
        if engine := self.simulator.engine:
            [runner] = engine.discovery.runners.values()
            runner.publish_update(*self._tracker.pop_updates())
            if self.should_store_runs:
                self._writer._flush_source(self.simulator.connection, runner)
            engine.sync_state()


@pytest.fixture
def cluster(simulator, monkeypatch):
    """A cluster whose CronJob succeeded at 01:00."""
    fake_cluster = FakeCluster(simulator, monkeypatch)
    fake_cluster.create_cronjob("03-01 00:30")
    fake_cluster.create_job("03-01 01:00")
    return fake_cluster


def test_deleted_cronjob_warns_for_a_day(cluster):
    cluster.delete_cronjob("03-01 01:30")
    assert cluster.get_states("03-02 01:29") == ["removed"]
    assert cluster.get_states("03-02 01:31") == []


def test_deletion_without_exporter_warns_for_a_day_from_detection(cluster):
    cluster.advance_clock_to("03-01 01:20")
    cluster.simulator.stop_exporter()
    cluster.delete_cronjob("03-01 01:30")
    cluster.start_exporter("03-03 00:00")
    assert cluster.get_states("03-03 23:59") == ["removed"]
    assert cluster.get_states("03-04 00:01") == []


def test_ack_before_unobserved_deletion_does_not_end_warning(cluster):
    simulator = cluster.simulator
    cluster.advance_clock_to("03-01 01:10")
    [shard_view] = simulator.get_shard_views()
    simulator.stop_exporter()
    simulator.set_time("03-01 01:15")
    add_actions(simulator.connection, [OperatorAction("ack", simulator.now, "ann", shard_view.job.name)])
    cluster.delete_cronjob("03-01 01:20")
    cluster.start_exporter("03-01 01:25")
    assert cluster.get_states("03-01 01:26") == ["removed"]


def test_removed_discovery_section_raises_nothing(cluster):
    cluster.simulator.configure_jobs()
    assert cluster.simulator.get_shard_views() == ()


@pytest.mark.parametrize("is_watched", [True, False])
def test_fire_time_without_cronjob_is_excluded(cluster, is_watched):
    cluster.advance_clock_to("03-01 01:50")
    if not is_watched:
        cluster.simulator.stop_exporter()
    cluster.delete_cronjob("03-01 01:59")
    cluster.create_cronjob("03-01 02:01")
    if not is_watched:
        cluster.start_exporter("03-01 02:30")
    assert cluster.get_states("03-01 03:02") == ["ok"]
    assert cluster.get_states("03-01 03:04") == ["down"]


def test_miss_after_unwatched_creation_alerts(cluster):
    cluster.simulator.stop_exporter()
    cluster.delete_cronjob("03-01 01:30")
    cluster.create_cronjob("03-01 01:40")
    cluster.start_exporter("03-01 02:30")
    assert cluster.get_states("03-01 02:31") == ["down"]


def test_cronjob_recreated_by_each_deploy_alerts_if_it_never_runs(simulator, monkeypatch):
    cluster = FakeCluster(simulator, monkeypatch)
    cluster.create_cronjob("03-01 00:30")
    for deploy_time in "00:50", "01:01", "01:10":
        cluster.delete_cronjob(f"03-01 {deploy_time}")
        cluster.create_cronjob(f"03-01 {deploy_time}:05")
    assert cluster.get_states("03-01 01:11") == ["down"]


def test_earlier_failure_is_not_hidden(cluster):
    cluster.create_job("03-01 02:00", "Failed")
    cluster.delete_cronjob("03-01 02:30")
    cluster.create_cronjob("03-01 03:30")
    assert cluster.get_states("03-01 03:31") == ["failed"]


def test_cronjob_deleted_while_hung_warns_until_acknowledged(cluster):
    cluster.create_job("03-01 02:00", None)
    cluster.delete_cronjob("03-01 03:02")
    assert cluster.get_states("03-09 00:00") == ["removed"]


def test_run_open_at_deletion_still_excludes_its_fire_times(cluster):
    cluster.simulator.configure_jobs(discovery={"kubernetes": [{"timezone": "UTC"}]}, defaults={"timeout": "5h"})
    cluster.create_job("03-01 02:00", None)
    cluster.delete_cronjob("03-01 03:30")
    cluster.create_cronjob("03-01 03:31")
    assert cluster.get_states("03-01 03:32") == ["ok"]


def test_new_cronjob_does_not_inherit_open_run(cluster):
    cluster.create_job("03-01 02:00", None)
    cluster.simulator.stop_exporter()
    cluster.delete_cronjob("03-01 02:10")
    cluster.start_exporter("03-01 02:20")
    cluster.advance_clock_to("03-01 05:30")
    cluster.should_store_runs = False  # the new definition is served before the old run is closed
    cluster.create_cronjob("03-01 05:30")
    assert cluster.get_states("03-01 05:30:01") == ["ok"]
    cluster.should_store_runs = True
    assert cluster.get_states("03-01 05:31") == ["ok"]


def test_hung_run_ends_with_its_cronjob_before_that_is_stored(cluster):
    cluster.create_job("03-01 02:00", None)
    assert cluster.get_states("03-01 03:02") == ["timeout"]
    cluster.simulator.stop_exporter()
    cluster.delete_cronjob("03-01 03:10")
    cluster.create_cronjob("03-01 03:11")
    cluster.should_store_runs = False
    cluster.start_exporter("03-01 03:12")
    assert "timeout" not in cluster.get_states("03-01 03:12:01")
