"""A replica with an older config does not postpone the alert of a job that is missing from that config."""

import json
from contextlib import closing

import pytest

from jobwatch_exporter.config.loader import load_config
from tests.support.engine_harness import EngineHarness

DAILY = {"cron": "0 2 * * *", "timezone": "UTC"}


def run_cycles(replica):
    """Run an idle cycle, which prunes and restores metadata, and then a full one."""
    replica.sync_state()
    replica.read_snapshot()


@pytest.fixture(params=["job", "shard"])
def start_old_replica(request, simulator, stack, tmp_path):
    """Return a function that starts a replica with the old config.

    The new config adds a job or a shard that is due at 02:00 and never runs.
    """
    old_job = DAILY | {"name": "j", "shards": ["a"]}
    if request.param == "job":
        simulator.configure_jobs(old_job, DAILY | {"name": "new"})
    else:
        simulator.configure_jobs(old_job | {"shards": ["a", "new"]})
    (path := tmp_path / "old.yaml").write_text(json.dumps({"jobs": [old_job]}))

    def start_replica():
        replica = stack.enter_context(closing(EngineHarness(load_config(path), persist=True)))
        run_cycles(replica)
        return replica

    return start_replica


def test_alert_persists_when_old_replica_restarts_first(simulator, start_old_replica):
    simulator.advance_clock_to("03-01 02:00")
    simulator.report_run(shard="a", seconds=0)
    assert simulator.evaluate_at("03-01 03:00") == ["down"]
    simulator.stop_exporter()
    start_old_replica()
    simulator.start_exporter()
    assert simulator.get_alert_states() == simulator.get_read_only_alert_states() == ["down"]


def test_metadata_deleted_by_old_replica_is_restored(simulator, start_old_replica):
    replica = start_old_replica()
    simulator.advance_clock_to("03-01 02:00")
    simulator.report_run(shard="a", seconds=0)
    run_cycles(replica)
    assert simulator.evaluate_at("03-01 02:04") == simulator.get_read_only_alert_states() == ["down"]
    run_cycles(replica)
    simulator.restart_exporter()
    assert simulator.get_alert_states() == ["down"]


def test_shard_removed_from_all_replicas_is_new_when_readded(simulator, start_old_replica):
    replica = start_old_replica()
    simulator.advance_clock_to("03-01 00:05")
    simulator.stop_exporter()
    simulator.advance_clock_to("03-03 00:00")
    run_cycles(replica)
    simulator.report_run(shard="a", seconds=0)
    simulator.start_exporter()
    assert (simulator.evaluate_at("03-03 02:00"), simulator.evaluate_at("03-03 02:03:01")) == ([], ["down", "down"])
