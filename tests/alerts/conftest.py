import pytest

from tests.alerts.scenario import AlertScenario


@pytest.fixture
def scenario(tmp_path):
    return AlertScenario(tmp_path)
