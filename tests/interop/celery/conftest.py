import sys
from contextlib import ExitStack

import pytest

from jobwatch_exporter.demo.server_process import Server
from jobwatch_exporter.demo.servers import start_redis


@pytest.fixture(scope="module")
def module_exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def start_module_redis(module_exit_stack, tmp_path_factory):
    return lambda: module_exit_stack.enter_context(start_redis(tmp_path_factory.mktemp("redis")))


@pytest.fixture(scope="module")
def start_celery(module_exit_stack, tmp_path_factory):
    """A function that starts `celery -A app_name ...` in a temporary directory, importing from `app_directory`."""

    def start_process(app_directory, app_name, *arguments, **environment):
        working_directory = tmp_path_factory.mktemp("celery")
        command = [sys.executable, "-m", "celery", "--workdir", working_directory, "-A", app_name, *arguments]
        environment |= {"PYTHONPATH": str(app_directory), "JOBWATCH_EXIT_WAIT": "0"}
        log_path = working_directory / "log"
        process = Server([*command, "-l", "info"], 0, log_path, env=environment, is_ready=lambda: True)
        return module_exit_stack.enter_context(process)

    return start_process
