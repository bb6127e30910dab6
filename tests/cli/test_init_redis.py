"""The Redis password, data directory and env files that `jobwatch init` creates."""

import os
import re
import shutil
from pathlib import Path

import pytest
import redis

from jobwatch_exporter import resources
from jobwatch_exporter.cli import main
from jobwatch_exporter.demo.server_process import Server, find_free_port, find_program
from jobwatch_exporter.protocol.env_file import get_system_path, get_user_path, read_env_file, write_env_file
from tests.support.helpers import run_jobwatch

OTHER_SETTINGS = {"JOBWATCH_REDIS_URL": "redis://:other@redis.invalid/0"}


@pytest.fixture(autouse=True)
def new_account(monkeypatch, isolated_redis_url):
    """Simulate an account with no URL in its environment, and a umask that hides nothing."""
    monkeypatch.delenv("JOBWATCH_REDIS_URL")
    original_umask = os.umask(0)
    yield
    os.umask(original_umask)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / '监控 "#1" \\n $HOME'


@pytest.fixture
def run_init(output_directory, capsys):
    """Return a function that runs `init` and returns its stdout and stderr."""

    def run_command(directory=output_directory):
        assert main(["init", str(directory)]) == 0
        return "".join(capsys.readouterr())

    return run_command


def read_url(path):
    return read_env_file(str(path)).values["JOBWATCH_REDIS_URL"]


def read_password(directory):
    return re.search(r"(?m)^requirepass (\w+)$", (directory / "redis.conf").read_text())[1]


def set_user_url_port(port):
    """Point the user's env file at `port`, since no test may use Redis's default port."""
    url = read_url(get_user_path()).replace(":6379/", f":{port}/")
    write_env_file(get_user_path(), {"JOBWATCH_REDIS_URL": url})


def report_and_list_runs(directory):
    run_jobwatch("run", "example", "--keep-output", "--", "echo", "token=hunter2", check=True)
    return run_jobwatch("runs", "example", "--config", directory / "config.yaml", check=True).stdout


def test_quick_start_reports_to_redis_with_password_and_private_data(run_init, output_directory, tmp_path):
    run_init()
    set_user_url_port(port := find_free_port())
    command = [find_program("redis-server", "valkey-server"), output_directory / "redis.conf", "--port", port]
    with Server(command, port, tmp_path / "log"):
        assert "token=hunter2" in report_and_list_runs(output_directory)
        with redis.Redis("127.0.0.1", port) as client, pytest.raises(redis.AuthenticationError):
            client.ping()
        with redis.Redis.from_url(read_url(get_user_path())) as client:
            settings = client.config_get("*")
    assert (settings["appendonly"], settings["bind"]) == ("yes", "127.0.0.1")
    assert settings["dir"] == str(output_directory / "data/redis")
    assert Path(settings["dir"]).stat().st_mode & 0o777 == 0o700


def test_password_is_only_in_private_files(run_init, output_directory):
    output = run_init()
    password = read_password(output_directory)
    paths = [Path(get_user_path()), *(path for path in output_directory.rglob("*") if path.is_file())]
    modes = {path.name: path.stat().st_mode & 0o777 for path in paths if password.encode() in path.read_bytes()}
    assert modes == {"env": 0o600, "redis.env": 0o600, "redis.conf": 0o600}
    assert (password in output, "Note:" in output) == (False, False)


def test_generated_url_works_with_existing_redis_without_password(run_init, output_directory, redis_server):
    run_init()
    set_user_url_port(redis_server.port)
    assert "token=hunter2" in report_and_list_runs(output_directory)


@pytest.mark.parametrize("get_path", [get_user_path, get_system_path])
def test_existing_env_file_is_neither_changed_nor_shadowed(run_init, output_directory, get_path):
    write_env_file(get_path(), OTHER_SETTINGS)
    assert f"{get_path()} exists, and was not changed" in run_init()
    assert read_env_file(get_path()).values == OTHER_SETTINGS
    assert [path for path in (get_user_path(), get_system_path()) if os.path.exists(path)] == [get_path()]
    assert read_password(output_directory) in read_url(output_directory / "redis.env")


@pytest.mark.parametrize("variable", ["JOBWATCH_REDIS_URL", "JOBWATCH_URL", "JOBWATCH_ENV_FILE"])
def test_default_env_file_is_not_written_if_environment_has_settings(run_init, monkeypatch, variable):
    monkeypatch.setenv(variable, "hunter2")
    output = run_init()
    assert (f"${variable} is set" in output, "hunter2" in output) == (True, False)
    assert not os.path.exists(get_user_path())


def test_system_directory_gets_system_env_file(run_init):
    run_init(directory := Path(get_system_path()).parent)
    assert read_password(directory) in read_url(get_system_path())
    assert not os.path.exists(get_user_path())


@pytest.mark.parametrize("deleted_names", [[], ["redis.conf"], ["redis.conf", "redis.env"]], ids=str)
def test_second_run_keeps_password(run_init, output_directory, deleted_names):
    run_init()
    password, url = read_password(output_directory), read_url(get_user_path())
    for name in deleted_names:
        (output_directory / name).unlink()
    assert "Note:" not in run_init()
    assert (read_password(output_directory), read_url(get_user_path())) == (password, url)
    assert read_url(output_directory / "redis.env") == url


def test_new_installation_gets_new_password(run_init, output_directory):
    run_init()
    password = read_password(output_directory)
    shutil.rmtree(output_directory)
    os.unlink(get_user_path())
    run_init()
    assert read_password(output_directory) != password


def test_config_is_not_written_with_password_that_differs_from_redis_env(run_init, output_directory):
    write_env_file(str(output_directory / "redis.env"), OTHER_SETTINGS)
    assert "redis.env has no password from `init`" in run_init()
    assert not (output_directory / "redis.conf").exists()


def test_installation_without_password_changes_only_by_documented_steps(run_init, output_directory):
    (output_directory / "appendonlydir").mkdir(parents=True)
    shutil.copy(resources.SAMPLE_CONFIG, output_directory)
    config_path = Path(shutil.copy(resources.REDIS_CONFIG, output_directory))
    assert "redis.conf sets no password" in run_init()
    assert config_path.read_text() == resources.REDIS_CONFIG.read_text()

    config_path.unlink()
    assert "Redis would start without the data in appendonlydir" in run_init()
    assert not config_path.exists()

    (data_directory := output_directory / "data/redis").mkdir(parents=True)
    (output_directory / "appendonlydir").move_into(data_directory)
    assert f"copy the line in {output_directory}/redis.env to {get_user_path()}" in run_init()
    assert read_password(output_directory) in read_url(output_directory / "redis.env")
    assert data_directory.stat().st_mode & 0o777 == 0o700
    assert not os.path.exists(get_user_path())


def test_unwritable_home_directory_is_notice(run_init, output_directory):
    (config_directory := Path(get_user_path()).parent).parent.mkdir(parents=True)
    config_directory.write_text("")
    assert f"cannot write {get_user_path()}" in run_init()
    assert (output_directory / "jobwatch.pyz").exists()
