"""The env file: its syntax, its precedence, and the programs that read it."""

import os
import stat
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobwatch_exporter.cli import main
from jobwatch_exporter.client.wrapper.zipapp_builder import build_zipapp
from jobwatch_exporter.protocol.env_file import (
    PING_URL_VARIABLE,
    REDIS_URL_VARIABLE,
    TOKEN_VARIABLE,
    EnvFileError,
    get_system_path,
    get_user_path,
    load_settings,
    read_env_file,
    write_env_file,
)
from tests.support.client_processes import (
    CAPTURE_OPTIONS,
    build_ping_env,
    spawn_python,
    spawn_wrapper,
    wait_for_result,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "env"


@pytest.fixture
def file_only_redis(redis_url, client, monkeypatch):
    """A client of a Redis whose URL is only in the user's env file."""
    write_env_file(get_user_path(), {REDIS_URL_VARIABLE: redis_url, TOKEN_VARIABLE: "hunter2"})
    monkeypatch.delenv(REDIS_URL_VARIABLE)
    return client


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"JOBWATCH_URL=a", "a"),
        (b"\xef\xbb\xbfJOBWATCH_URL=a\r\n", "a"),
        (b'# caf\xe9 "\n; comment\n\n  JOBWATCH_URL = a  \nOTHER=b\nnot an assignment\n', "a"),
        (b"export JOBWATCH_URL=a\n", "a"),
        (b"JOBWATCH_URL=old\nJOBWATCH_URL=a\n", "a"),
        (b"JOBWATCH_URL=a=$HOME#b'c'\n", "a=$HOME#b'c'"),
        (b"JOBWATCH_URL='a\\\"b'\n", 'a\\"b'),
        (b'JOBWATCH_URL="a\\"\\$\\n"\n', 'a"$\\n'),
        (b"JOBWATCH_URL=a\\\nb\\\\\n", "ab\\"),
        (b"JOBWATCH_URL=a\nOTHER='\nJOBWATCH_URL=b\n'\n", "a"),
    ],
)
def test_lines_are_read_as_in_systemd(path, content, expected):
    path.write_bytes(content)
    assert read_env_file(str(path)).values == {PING_URL_VARIABLE: expected}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\nJOBWATCH_URL='hunter2\n", "line 2: the value has no closing '"),
        (b"# comment\nredis://:hunter2@host\n", "line 2: expected NAME=value"),
        (b"JOBWATCH_REDISURL=hunter2\n", "line 1: expected NAME=value"),
        (b"JOBWATCH_URL=hunter2 # production\n", "line 1: a comment must be on a line of its own"),
        ("JOBWATCH_URL=hunter2".encode("utf-16"), "line 1: the line has a NUL byte"),
        (b"#" * 70_000, "larger than"),
        (b"", "does not set JOBWATCH_REDIS_URL or JOBWATCH_URL"),
    ],
    ids=lambda value: value[:20],
)
def test_error_names_location_and_no_value(path, content, message):
    path.write_bytes(content)
    with pytest.raises(EnvFileError, match=message) as error:
        load_settings(str(path), environment={})
    assert str(path) in str(error.value)
    assert "hunter2" not in str(error.value)


def test_first_source_with_usable_url_wins(path):
    assert load_settings(environment={}).values == {}
    write_env_file(get_system_path(), {PING_URL_VARIABLE: "system"})
    write_env_file(get_user_path(), {REDIS_URL_VARIABLE: "user", TOKEN_VARIABLE: "token"})
    write_env_file(str(path), {PING_URL_VARIABLE: "named"})
    assert load_settings(environment={}).values == {REDIS_URL_VARIABLE: "user", TOKEN_VARIABLE: "token"}
    assert load_settings(environment={TOKEN_VARIABLE: "own"}).values[TOKEN_VARIABLE] == "own"
    assert load_settings("", [PING_URL_VARIABLE], {REDIS_URL_VARIABLE: "own"}).values == {PING_URL_VARIABLE: "system"}
    assert load_settings(str(path), environment={}).values == {PING_URL_VARIABLE: "named"}
    assert load_settings(str(path), environment={PING_URL_VARIABLE: "own"}).values == {PING_URL_VARIABLE: "own"}


def test_write_keeps_other_lines_and_symlink_and_sets_mode(path, tmp_path):
    path.write_text("# comment\nJOBWATCH_URL=a\\\nb\nOTHER='x\ny'\nJOBWATCH_URL=c")
    (link := tmp_path / "link").symlink_to(path)
    write_env_file(str(link), {PING_URL_VARIABLE: "new", TOKEN_VARIABLE: "t"})
    assert path.read_text() == "# comment\nJOBWATCH_URL=new\nOTHER='x\ny'\nJOBWATCH_TOKEN=t\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert sorted(tmp_path.iterdir()) == [path, link]


@given(st.text("a'\"\\$`#;&?=é", min_size=1))
def test_written_value_is_read_back_by_jobwatch_and_shell(value):
    write_env_file(get_user_path(), {PING_URL_VARIABLE: value})
    assert read_env_file(get_user_path()).values == {PING_URL_VARIABLE: value}
    shell_command = ["sh", "-c", '. "$0"; printf %s "$JOBWATCH_URL"', get_user_path()]
    assert subprocess.check_output(shell_command, encoding="utf-8") == value


def test_wrapper_reports_and_hides_values_from_job(file_only_redis, redis_url):
    exit_status, stdout, stderr = wait_for_result(spawn_wrapper("backup", "--", "env"))
    assert (exit_status, stderr) == (0, "")
    assert redis_url not in stdout
    assert "hunter2" not in stdout
    assert file_only_redis.keys("*backup*")


def test_library_reports_and_leaves_environment_unchanged(file_only_redis):
    code = "import os\nwith monitor.run('backup'): print(os.getenv('JOBWATCH_REDIS_URL'), os.getenv('JOBWATCH_TOKEN'))"
    assert wait_for_result(spawn_python(code, **CAPTURE_OPTIONS)) == (0, "None None\n", "")
    assert file_only_redis.keys("*backup*")


def test_zipapp_reads_ping_url_despite_redis_url_in_environment(client, exporter_factory, tmp_path):
    exporter = exporter_factory("ping: {key: k}\njobs: [{name: backup, every: 1h}]")
    write_env_file(get_system_path(), {PING_URL_VARIABLE: build_ping_env(exporter)[PING_URL_VARIABLE]})
    (archive := tmp_path / "jobwatch.pyz").write_bytes(build_zipapp())
    process = subprocess.Popen([sys.executable, "-IS", archive, "run", "backup", "--", "true"], **CAPTURE_OPTIONS)
    assert wait_for_result(process) == (0, "", "")
    assert client.keys("*backup*")


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda path: None, "No such file"),
        (os.mkdir, "Is a directory"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.write_text("\nJOBWATCH_REDIS_URL=redis://:hunter2/@host"), "line 2: the Redis URL is not"),
        (lambda path: path.write_text("JOBWATCH_URL=hunter2"), "line 1: JOBWATCH_URL must be"),
    ],
)
def test_invalid_file_does_not_stop_job(path, create_file, message):
    create_file(path)
    process = spawn_wrapper(
        "job", "--env-file", path, "--", "sh", "-c", "echo ran; exit 3", env={REDIS_URL_VARIABLE: ""}
    )
    exit_status, stdout, stderr = wait_for_result(process)
    assert (exit_status, stdout) == (3, "ran\n")
    assert message in stderr
    assert "hunter2" not in stderr


def test_commands_read_file_unless_config_sets_url(file_only_redis, redis_url, write_config, path, capsys):
    assert main(["sources"]) == 0
    assert main(["status", f"--config={write_config('jobs: []')}"]) == 0
    path.write_text("JOBWATCH_REDIS_URL=hunter2")
    assert main(["status", f"--config={write_config('jobs: []')}", f"--env-file={path}"]) == 2
    assert f"{path}, line 1: JOBWATCH_REDIS_URL: the Redis URL is not" in capsys.readouterr().err
    assert main(["status", f"--config={write_config(f'redis: {{url: {redis_url!r}}}')}", f"--env-file={path}"]) == 0
