"""Fault injection for Redis. Each fault lasts for the duration of a `with` block."""

from contextlib import contextmanager, suppress

import redis

from jobwatch_exporter.demo.server_process import find_free_port
from tests.support.helpers import resume_process, suspend_process, wait_until


def restart_redis(server, client):
    def is_ready():
        with suppress(redis.ConnectionError):
            return client.ping()

    server.start()
    wait_until(is_ready)


@contextmanager
def kill_redis(server, client):
    server.kill()
    yield
    restart_redis(server, client)


@contextmanager
def wipe_redis(server, client):
    with kill_redis(server, client):
        for file in server.log.parent.glob("appendonlydir/*"):
            file.unlink()
        yield


@contextmanager
def suspend_redis(server, client):
    suspend_process(server)
    yield
    resume_process(server)


@contextmanager
def exhaust_redis_memory(server, client):
    client.config_set("maxmemory", 1)
    yield
    client.config_set("maxmemory", 0)


@contextmanager
def demote_redis(server, client):
    client.replicaof("127.0.0.1", find_free_port())
    yield
    client.replicaof("NO", "ONE")


FAULT_INJECTORS = {
    "kill": kill_redis,
    "wipe": wipe_redis,
    "suspend": suspend_redis,
    "exhaust_memory": exhaust_redis_memory,
    "demote": demote_redis,
}
