"""Code that reads no config file does not import pydantic or YAML."""

import subprocess
import sys

import pytest

CRONTAB = "0 3 * * * jobwatch run j --set grace=5m -- true\n"


def get_imported_packages(*arguments):
    """Run Python with `arguments`, and return the top-level packages that it imported."""
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, input=CRONTAB, capture_output=True, text=True, check=True)
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "jobwatch_exporter" in packages
    return packages


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "from jobwatch_exporter import Monitor; Monitor().job('j', every='1h', grace=5)(print)()"],
        ["-c", "import jobwatch_exporter.client.integrations.apscheduler.listener"],
        ["-m", "jobwatch_exporter", "run", "j", "--set", "grace=5m", "--", "true"],
        ["-m", "jobwatch_exporter", "wrap", "--crontab=-"],
        ["-m", "jobwatch_exporter", "register", "--source=s", "--crontab=-"],
    ],
    ids=["monitor", "apscheduler", "run", "wrap", "register"],
)
def test_entry_point_imports_neither_pydantic_nor_yaml(client, arguments):
    assert get_imported_packages(*arguments) & {"pydantic", "pydantic_core", "yaml"} == set()


def test_celery_integration_imports_neither_pydantic_nor_yaml():
    """Celery imports these libraries itself if they are installed, so hide them and check that the import succeeds."""
    hide_packages = "import sys; sys.modules.update(pydantic=None, pydantic_core=None, yaml=None)"
    get_imported_packages("-c", f"{hide_packages}; import jobwatch_exporter.client.integrations.celery.signals")
