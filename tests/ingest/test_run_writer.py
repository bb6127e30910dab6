"""The lanes of RunWriter, and the renewal of leases after a failover."""

import asyncio
import threading
import time
from contextlib import closing, suppress

import pytest
import redis

from jobwatch_exporter.demo.server_process import find_free_port
from jobwatch_exporter.demo.servers import start_redis
from jobwatch_exporter.ingest import run_writer
from jobwatch_exporter.ingest.lease_keepalive import LeaseKeepalive
from jobwatch_exporter.protocol.constants import CONNECTION_PREFIX
from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.connection import NewerFormatError
from jobwatch_exporter.storage.connection_manager import ConnectionManager
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.run_history import PlainRun
from tests.support.helpers import wait_until
from tests.support.topologies import create_admin_client, start_cluster, wait_for_cluster


@pytest.fixture
def writer(redis_url, stack, monkeypatch):
    monkeypatch.setattr(run_writer, "RETRY_INTERVAL", 0.01)
    connections = stack.enter_context(closing(ConnectionManager(parse_redis_url(redis_url))))
    return run_writer.RunWriter(connections, lambda name, shard: None)


def build_report(name, **fields):
    return Report(name, "", "success", "", time.monotonic(), **fields)


def run_with_writer(writer, test_function):
    """Return the result of the coroutine function `test_function`, which runs beside `writer`."""

    async def run_both():
        task = asyncio.create_task(writer.run_forever(lambda: asyncio.sleep(0, True)))
        try:
            return await test_function()
        finally:
            task.cancel()

    return asyncio.run(run_both())


def test_blocked_plain_run_does_not_delay_ping(writer, monkeypatch):
    blocked_event, release_event = threading.Event(), threading.Event()

    def block_write(connection, runs):
        blocked_event.set()
        release_event.wait(60)
        return [None] * len(runs)

    async def submit_ping():
        writer.enqueue_plain_runs([PlainRun("plain", "", time.time())])
        assert await asyncio.to_thread(blocked_event.wait, 30)
        try:
            return await asyncio.wait_for(writer.submit_reports([build_report("pinged")]), 30)
        finally:
            release_event.set()

    monkeypatch.setattr(run_writer, "record_plain_runs", block_write)
    assert run_with_writer(writer, submit_ping) == [None]


def test_rejected_observed_run_is_returned_and_not_logged(writer, client, caplog):
    client.set("jobwatch:{JobDownException:j}", '{"format": 99}')
    [error] = writer.write_observed_reports([build_report("j", via="source")])
    assert (type(error), [r for r in caplog.records if r.name == run_writer.__name__]) == (NewerFormatError, [])


def test_keepalive_finds_reporter_on_new_primary_after_cluster_failover(stack, tmp_path, tmp_path_factory):
    cluster, bus_port = start_cluster(stack, tmp_path), find_free_port()
    options = "--cluster-enabled", "yes", "--cluster-port", str(bus_port)
    replica_server = stack.enter_context(start_redis(tmp_path_factory.mktemp("replica"), *options))
    primary, replica = (stack.enter_context(create_admin_client(s)) for s in (cluster.servers[0], replica_server))
    primary.config_set("repl-diskless-sync-delay", 0)
    primary.execute_command("CLUSTER", "MEET", "127.0.0.1", replica_server.port, bus_port)

    def start_replication():
        with suppress(redis.ResponseError):  # the replica may not know the primary yet
            return replica.execute_command("CLUSTER", "REPLICATE", primary.execute_command("CLUSTER", "MYID"))

    wait_for_cluster(replica_server)
    wait_until(start_replication)
    wait_until(lambda: replica.info("replication").get("master_link_status") == "up")
    keepalive = LeaseKeepalive(ConnectionManager(parse_redis_url(cluster.url)), None, None, None)
    replica.client_setname(f"{CONNECTION_PREFIX}abcd1234")
    assert keepalive._list_redis_reporter_ids() == set()
    replica.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    assert wait_until(keepalive._list_redis_reporter_ids) == {"abcd1234"}
