"""Fixtures for the supervisor's tests: harnesses, databases, Redis and Kafka."""

import uuid
from contextlib import ExitStack
from functools import cache

import pytest

from jobwatch_exporter.demo.servers import start_redis
from tests.supervisor import servers
from tests.supervisor.harness import SqliteHarness
from tests.supervisor.order_scenario import OrderScenario
from tests.support.topologies import LOSSLESS_KILL_OPTIONS, create_admin_client


@pytest.fixture
def harness(tmp_path, redis_url, stack):
    return SqliteHarness(tmp_path, redis_url, stack)


@pytest.fixture(scope="session")
def database_server(tmp_path_factory):
    """Return a function from a database kind to its server and URL. Each server starts on first use."""
    with ExitStack() as stack:

        @cache
        def start_server(kind):
            if kind == "sqlite":
                return None, f"sqlite:///{tmp_path_factory.mktemp('a #directory')}/shop.db"
            return stack.enter_context(getattr(servers, f"start_{kind}")())

        yield start_server


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with start_redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_server(request, tmp_path_factory, stack):
    """Return a Redis for this test. Tests that use `scenario` inject no Redis failures, so they share one."""
    if "scenario" not in request.fixturenames:
        return stack.enter_context(start_redis(tmp_path_factory.mktemp("redis"), *LOSSLESS_KILL_OPTIONS))
    server = request.getfixturevalue("shared_redis")
    with create_admin_client(server) as client:
        client.flushall()
    return server


@pytest.fixture
def database_kind():
    """Parametrize this to run on other databases."""
    return "postgresql"


@pytest.fixture
def scenario(database_server, database_kind, tmp_path, redis_url, client, stack):
    return OrderScenario(database_server(database_kind)[1], tmp_path, redis_url, client, stack)


@pytest.fixture(scope="module")
def kafka_address():
    """Yield the address of a mock cluster. tests/interop/kafka runs the same tests on a real one."""
    with servers.start_mock_kafka() as (address, _):
        yield address


@pytest.fixture
def topic():
    return f"jobwatch-test-{uuid.uuid4().hex}"
