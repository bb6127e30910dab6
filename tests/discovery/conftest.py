from contextlib import closing

import pytest

from jobwatch_exporter.config.loader import load_config
from tests.support.elasticjob_namespace import ElasticJobNamespace
from tests.support.engine_harness import CatalogueHarness
from tests.support.helpers import wait_until
from tests.support.zookeeper import start_zookeeper


@pytest.fixture
def catalogue_factory(stack, write_config):
    def create_catalogue(config_text="jobs: []", **options):
        return stack.enter_context(closing(CatalogueHarness(load_config(write_config(config_text)), **options)))

    return create_catalogue


@pytest.fixture(scope="module")
def zookeeper(tmp_path_factory):
    with start_zookeeper(tmp_path_factory.mktemp("zookeeper")) as server:
        yield server


@pytest.fixture
def namespace(zookeeper):
    namespace = ElasticJobNamespace(zookeeper)
    namespace.put_job("sync")
    yield namespace
    namespace.client.stop()
    namespace.client.close()


@pytest.fixture
def refresh_until(connection):
    def wait_for_condition(catalogue, condition):
        return wait_until(lambda: catalogue.refresh(connection) or condition())

    return wait_for_condition
