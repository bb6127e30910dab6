"""Runs derived from ElasticJob's znodes in a real ZooKeeper. tests/interop/elasticjob runs the real scheduler."""

import threading
import time
from queue import SimpleQueue

import pytest

from jobwatch_exporter.sources.elasticjob.source import ElasticJobSource

INSTANCE, OTHER_INSTANCE = "10.0.0.1@-@7", "10.0.0.2@-@7"
SHARD_PATH = "/sync/sharding/1"
RUNNING_PATH = f"{SHARD_PATH}/running"


class FakeSink:
    def __init__(self):
        self.stop_event = threading.Event()
        self.update_event = threading.Event()
        self.now = time.time
        self._runs = SimpleQueue()

    def publish_update(self, definition_set, runs=()):
        for run in runs:
            self._runs.put(run)
        self.update_event.set()

    def wait_for_run(self):
        return self._runs.get(timeout=30)


@pytest.fixture
def session_factory(namespace, stack):
    namespace.put_job("sync", monitorExecution=True, shardingItemParameters="1=eu")
    for instance in (INSTANCE, OTHER_INSTANCE):
        namespace.put_node(f"/sync/instances/{instance}")
    namespace.put_node(f"{SHARD_PATH}/instance", INSTANCE.encode())

    def start_session():
        sink = FakeSink()
        source = ElasticJobSource(servers=namespace.server.address, namespace=namespace.name, timezone="UTC")
        thread = threading.Thread(target=source.run_session, args=[sink])
        thread.start()
        stack.callback(sink.stop_event.set)
        assert sink.update_event.wait(30)
        return sink

    return start_session


def apply_transaction(namespace, *operations):
    """Atomically apply `operations`, each `+path` (create) or `-path` (delete), so that no read falls between them."""
    with namespace.client.transaction() as transaction:
        for operation in operations:
            (transaction.create if operation[0] == "+" else transaction.delete)(operation[1:])


def test_run_spans_running_node_lifetime_with_unknown_outcome(session_factory, namespace):
    sink = session_factory()
    namespace.put_node(RUNNING_PATH, ephemeral=True)
    started_run = sink.wait_for_run()
    assert (started_run.job_name, started_run.shard, started_run.outcome) == ("sync", "1=eu", "running")
    deleted_at = time.time()
    namespace.client.delete(RUNNING_PATH)
    finished_run = sink.wait_for_run()
    assert finished_run == started_run._replace(outcome="unknown", finish=finished_run.finish)
    assert started_run.start <= deleted_at <= finished_run.finish


def test_run_between_two_reads_is_counted(session_factory, namespace):
    sink = session_factory()
    apply_transaction(namespace, f"+{RUNNING_PATH}", f"-{RUNNING_PATH}")
    run = sink.wait_for_run()
    assert (run.outcome, run.finish) == ("unknown", run.start)


def test_short_run_directly_after_long_run_is_counted(session_factory, namespace):
    namespace.put_node(RUNNING_PATH, ephemeral=True)
    sink = session_factory()
    apply_transaction(namespace, f"-{RUNNING_PATH}", f"+{RUNNING_PATH}", f"-{RUNNING_PATH}")
    started_run, finished_run, short_run = (sink.wait_for_run() for _ in range(3))
    assert started_run.run_key == finished_run.run_key != short_run.run_key


def test_first_run_of_new_shard_is_counted(session_factory, namespace):
    sink = session_factory()
    shard = "/sync/sharding/0"
    apply_transaction(namespace, f"+{shard}", f"+{shard}/instance", f"+{shard}/running", f"-{shard}/running")
    assert sink.wait_for_run().shard == "0"


@pytest.mark.parametrize(
    "operations", [["-instance", "+instance"], ["+misfire"], ["+disabled"], ["-instance"]], ids=" ".join
)
def test_unrelated_shard_changes_emit_no_run(session_factory, namespace, operations):
    apply_transaction(namespace, f"+{RUNNING_PATH}", f"-{RUNNING_PATH}")  # before the session starts
    sink = session_factory()
    sink.update_event.clear()
    apply_transaction(namespace, *(f"{operation[0]}{SHARD_PATH}/{operation[1:]}" for operation in operations))
    assert sink.update_event.wait(30)
    namespace.put_node(RUNNING_PATH, ephemeral=True)
    assert sink.wait_for_run().outcome == "running"


def test_open_run_keeps_identity_and_start_across_sessions(session_factory, namespace):
    namespace.put_node(RUNNING_PATH, ephemeral=True)
    first_run, second_run = session_factory().wait_for_run(), session_factory().wait_for_run()
    assert (first_run, first_run.start) == (second_run, namespace.client.exists(RUNNING_PATH).created)


@pytest.mark.parametrize(
    ("owner", "departed_instance", "has_exact_finish"),
    [("", OTHER_INSTANCE, False), (INSTANCE, INSTANCE, False), (INSTANCE, OTHER_INSTANCE, True)],
)
def test_run_of_possibly_dead_instance_has_no_duration(
    session_factory, namespace, owner, departed_instance, has_exact_finish
):
    namespace.put_node(RUNNING_PATH, owner.encode(), ephemeral=True)
    sink = session_factory()
    apply_transaction(namespace, f"-{RUNNING_PATH}", f"-/sync/instances/{departed_instance}")
    assert [sink.wait_for_run().has_exact_finish for _ in range(2)] == [True, has_exact_finish]


def test_failover_node_of_dead_instance_is_not_open_run(session_factory, namespace):
    namespace.put_node(RUNNING_PATH, INSTANCE.encode())
    sink = session_factory()
    namespace.client.delete(f"/sync/instances/{INSTANCE}")
    _, finished_run = sink.wait_for_run(), sink.wait_for_run()
    assert (finished_run.outcome, finished_run.has_exact_finish) == ("unknown", False)
    namespace.put_node(f"{SHARD_PATH}/failover")
    namespace.put_node(RUNNING_PATH, OTHER_INSTANCE.encode())
    namespace.put_node(f"{SHARD_PATH}/failovering")
    assert sink.wait_for_run().run_key != finished_run.run_key


def test_persistent_node_without_instance_is_open_run(session_factory, namespace):
    namespace.put_node(RUNNING_PATH)
    assert session_factory().wait_for_run().outcome == "running"


def test_job_deletion_closes_open_run(session_factory, namespace):
    namespace.put_node(RUNNING_PATH, ephemeral=True)
    sink = session_factory()
    namespace.client.delete("/sync", recursive=True)
    assert [sink.wait_for_run().outcome for _ in range(2)] == ["running", "unknown"]
