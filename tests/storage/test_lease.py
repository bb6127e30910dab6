"""Leader election through `Lease`."""

from contextlib import closing

import pytest
from redis import OutOfMemoryError

from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.lease import FENCING_SCRIPT_PREFIX, Lease
from jobwatch_exporter.storage.redis_url import parse_redis_url
from tests.support.helpers import get_acl_denials, get_acl_rules, wait_until
from tests.support.topologies import start_cluster

KEY = "jobwatch:{test}:lease"
DATA_KEY = "jobwatch:{test}:data"
DURATION_SECONDS = 600
HOUR_MS = 3_600_000
# How a supervisor that stores only its token acquires the lease.
BARE_TOKEN_SCRIPT = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return false end
return redis.call('SET', KEYS[1], ARGV[1], 'PX', 600000)
"""


@pytest.fixture
def lease():
    return Lease(KEY, DURATION_SECONDS)


@pytest.fixture
def other_lease():
    return Lease(KEY, DURATION_SECONDS)


def set_clock_back(client, offset_ms):
    """Shift the renewal time and the expiry forward, which is equivalent to setting Redis's clock back."""
    token, renewed_at_ms = client.get(KEY).decode().split(":")
    client.set(KEY, f"{token}:{int(renewed_at_ms) + offset_ms}", px=client.pttl(KEY) + offset_ms)


def write_fenced(connection, lease, value):
    script = FENCING_SCRIPT_PREFIX + "return redis.call('SET', KEYS[2], ARGV[3])"
    return connection.client.eval(script, 2, lease.key, DATA_KEY, *lease.script_arguments, value)


def assert_handover_works(connection, key=KEY):
    lease, other_lease = Lease(key, DURATION_SECONDS), Lease(key, DURATION_SECONDS)
    assert lease.acquire(connection) is True
    assert other_lease.acquire(connection) is False
    lease.release(connection)
    assert other_lease.acquire(connection) is True
    assert lease.acquire(connection) is False


def test_lease_has_one_holder_until_released(connection):
    assert_handover_works(connection)


def test_holder_renews_lease(connection, client, lease):
    lease.acquire(connection)
    client.pexpire(KEY, 60_000)
    assert lease.acquire(connection)
    assert 60_000 < client.pttl(KEY) <= DURATION_SECONDS * 1000


def test_lease_expires_without_renewal(connection, other_lease):
    assert Lease(KEY, 0.05).acquire(connection)
    assert wait_until(lambda: other_lease.acquire(connection))


def test_release_by_non_holder_changes_nothing(connection, client, lease, other_lease):
    other_lease.release(connection)
    assert client.keys() == []
    lease.acquire(connection)
    other_lease.release(connection)
    assert not other_lease.acquire(connection)


def test_dead_holder_is_replaced_after_clock_is_set_back(connection, client, lease, other_lease):
    lease.acquire(connection)
    set_clock_back(client, HOUR_MS)
    assert other_lease.acquire(connection)
    assert not lease.acquire(connection)


def test_live_holder_keeps_lease_by_renewing_after_clock_is_set_back(connection, client, lease, other_lease):
    lease.acquire(connection)
    set_clock_back(client, HOUR_MS)
    assert lease.acquire(connection)
    assert not other_lease.acquire(connection)
    assert client.pttl(KEY) <= DURATION_SECONDS * 1000


def test_small_clock_adjustment_does_not_expire_lease(connection, client, lease, other_lease):
    lease.acquire(connection)
    set_clock_back(client, 900)
    assert not other_lease.acquire(connection)


@pytest.mark.parametrize("token", ["0123456789abcdef", "9999999999999999"])
def test_bare_token_holder_and_lease_exclude_each_other(connection, client, lease, token):
    assert client.eval(BARE_TOKEN_SCRIPT, 1, KEY, token)
    lease.release(connection)
    assert not lease.acquire(connection)
    client.delete(KEY)
    assert lease.acquire(connection)
    assert not client.eval(BARE_TOKEN_SCRIPT, 1, KEY, token)
    lease.release(connection)
    assert wait_until(lambda: client.eval(BARE_TOKEN_SCRIPT, 1, KEY, token))


def test_fenced_script_writes_only_for_holder(connection, client, lease, other_lease):
    assert write_fenced(connection, lease, "holder")
    assert write_fenced(connection, other_lease, "standby") is None
    assert client.get(DATA_KEY) == b"holder"


def test_fenced_script_is_rejected_when_redis_is_out_of_memory(connection, client, lease):
    lease.acquire(connection)
    client.config_set("maxmemory", 1)
    with pytest.raises(OutOfMemoryError):
        write_fenced(connection, lease, "holder")
    assert not client.exists(DATA_KEY)


@pytest.mark.parametrize("roles", [["reader", "exporter adds"], ["supervisor"]])
def test_documented_acl_is_sufficient(client, redis_server, stack, roles):
    client.execute_command("ACL", "SETUSER", "candidate", "on", ">secret", *get_acl_rules(*roles))
    endpoint = parse_redis_url(f"redis://candidate:secret@{redis_server.address}")
    assert_handover_works(stack.enter_context(closing(RedisConnection(endpoint))))
    assert get_acl_denials(client) == []


def test_lease_works_on_every_cluster_node(tmp_path, stack):
    url, _ = start_cluster(stack, tmp_path)
    connection = stack.enter_context(closing(RedisConnection(parse_redis_url(url))))
    keys = [f"jobwatch:{{{tag}}}:lease" for tag in "abc"]
    assert len({connection.client.get_node_from_key(key).name for key in keys}) == 3
    for key in keys:
        assert_handover_works(connection, key)
