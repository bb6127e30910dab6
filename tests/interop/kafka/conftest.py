"""Fixtures that run the supervisor's Kafka tests on a real cluster."""

import uuid
from contextlib import ExitStack

import pytest

from tests.interop.kafka.cluster import KafkaCluster
from tests.supervisor.conftest import harness  # noqa: F401


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield KafkaCluster(tmp_path_factory.mktemp("kafka"), stack)


@pytest.fixture
def kafka_address(cluster):
    return cluster.address


@pytest.fixture
def topic(cluster):
    cluster.create_topics(name := f"jobwatch-test-{uuid.uuid4().hex}")
    return name
