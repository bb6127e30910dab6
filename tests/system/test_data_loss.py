"""A failure that the exporter has read keeps alerting after a real Redis rolls back to older data."""

import time
from contextlib import suppress

import redis

from jobwatch_exporter.demo.servers import start_redis
from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.connection import REDIS_ERRORS, RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.reports import send_reports
from tests.support.helpers import read_run_record, wait_until
from tests.support.topologies import SENTINEL_PASSWORD, create_admin_client, start_sentinel

JOBS_CONFIG = "jobs: [{name: j, every: 1d}]"


def send_report(server, event):
    connection = RedisConnection(parse_redis_url(f"redis://{server.address}"))
    assert send_reports(connection, [Report("j", "", event, "a" * 16, time.monotonic(), elapsed=0)]) == [None]
    connection.close()


def get_problems(engine):
    return engine.read_snapshot().shard_views[0].problems


def is_failure_restored(engine, server):
    with suppress(*REDIS_ERRORS), create_admin_client(server) as node:
        assert get_problems(engine) == ["failed"]
        return read_run_record(node, "j").get("streak") == 1


def test_failure_lost_in_sentinel_failover_is_restored(stack, engine_factory, tmp_path):
    url, (old_primary, new_primary, sentinel) = start_sentinel(stack, tmp_path)
    config = f"redis: {{url: '{url}'}}\n{JOBS_CONFIG}"
    engine, new_primary_client = engine_factory(config), stack.enter_context(create_admin_client(new_primary))
    sentinel_client = stack.enter_context(
        redis.Redis("127.0.0.1", sentinel.port, password=SENTINEL_PASSWORD, protocol=2)
    )
    send_report(old_primary, "start")
    wait_until(lambda: read_run_record(new_primary_client, "j"))
    engine.read_snapshot()
    # The old primary accepts writes until Sentinel demotes it to a replica, and then discards them.
    # Sentinel demotes it after four publish periods (8 s by default), so a long period postpones the demotion.
    sentinel_client.execute_command("SENTINEL DEBUG publish-period 600000")
    sentinel_client.execute_command("SENTINEL FAILOVER main")
    wait_until(lambda: new_primary_client.info("replication")["role"] == "master")
    send_report(old_primary, "failure")
    assert get_problems(engine) == ["failed"]
    sentinel_client.execute_command("SENTINEL DEBUG publish-period 100 info-period 100")
    wait_until(lambda: is_failure_restored(engine, new_primary), 60)
    assert get_problems(engine_factory(config, persist=False)) == ["failed"]


def test_failure_lost_in_rdb_reload_is_restored(stack, engine_factory, tmp_path):
    server = stack.enter_context(start_redis(tmp_path, "--appendonly", "no", "--save", ""))
    config = f"redis: {{url: 'redis://{server.address}'}}\n{JOBS_CONFIG}"
    engine = engine_factory(config)
    send_report(server, "start")
    engine.read_snapshot()
    with create_admin_client(server) as node:
        node.save()
    send_report(server, "failure")
    assert get_problems(engine) == ["failed"]
    server.kill()
    server.start()
    wait_until(lambda: is_failure_restored(engine, server))
    assert get_problems(engine_factory(config, persist=False)) == ["failed"]
