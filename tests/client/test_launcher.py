"""Test that a wrapped job runs as it would unwrapped, whatever its environment and even if jobwatch is broken."""

import os
import site
import subprocess
import sys
from contextlib import suppress

import pytest

from jobwatch_exporter import launcher
from jobwatch_exporter.demo.server_process import Server, find_free_port
from jobwatch_exporter.storage.run_history import read_history
from tests.support.client_processes import (
    CAPTURE_OPTIONS,
    JOBWATCH_EXECUTABLE,
    spawn_python,
    spawn_wrapper,
    wait_for_result,
)
from tests.support.helpers import ROOT, fetch_url, read_run_record, wait_until

NO_EXIT_WAIT_ENV = {"JOBWATCH_EXIT_WAIT": "0"}


def test_job_pythonpath_is_not_imported_but_is_inherited(read_job_record, tmp_path):
    for module_name in "redis", "enum", "queue", "typing", "re", "cryptography", "jobwatch_exporter":
        (tmp_path / f"{module_name}.py").write_text("print('imported'); raise SystemExit(9)")
    # Under --coverage, coverage.py would import these modules at interpreter start-up.
    environment = {"PYTHONPATH": ".", "COVERAGE_PROCESS_CONFIG": ""}
    process = spawn_wrapper("job", "--", "printenv", "PYTHONPATH", env=environment, cwd=tmp_path)
    assert (wait_for_result(process), read_job_record()["successes"]) == ((0, ".\n", ""), 1)


def test_only_interpreter_directories_remain_from_job_pythonpath(monkeypatch):
    stdlib_directory = os.path.dirname(os.__file__)
    original_paths = [f"{stdlib_directory}/site-packages/vendor", stdlib_directory, *site.getsitepackages()]
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", ":".join(original_paths))
        patch.setattr(sys, "path", remaining_paths := original_paths.copy())
        launcher.remove_job_import_paths()
    assert remaining_paths == original_paths[1:]


@pytest.mark.parametrize(
    "fault_injection",
    [
        "sys.modules['jobwatch_exporter.client.outbox'] = None",
        "sys.modules['redis'] = None",
        "del os.fork",
    ],
)
def test_command_runs_when_wrapper_fails_to_start(fault_injection):
    code = f"import os, sys; {fault_injection}; from jobwatch_exporter import __main__"
    script = "kill -0 $$; trap 'echo ran; exit 3' TERM; kill $$; exit 4"
    command = [sys.executable, "-c", code, "run", "job", "--keep-output", "--", "sh", "-c", script]
    exit_status, stdout, stderr = wait_for_result(subprocess.Popen(command, **CAPTURE_OPTIONS))
    assert (exit_status, stdout, "unreported" in stderr) == (3, "ran\n", True)


@pytest.fixture(params=["full disk", "broken pipe", "full pipe", "closed"])
def unwritable_stderr(request, stack, monkeypatch):
    """The Popen options that give a process a stderr to which it cannot write."""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    monkeypatch.setenv("JOBWATCH_EXIT_WAIT", "0.1")
    if request.param == "closed":
        return {"preexec_fn": lambda: os.close(2)}
    if request.param == "full disk":
        return {"stderr": stack.enter_context(open("/dev/full", "wb"))}
    read_fd, write_fd = os.pipe()
    stack.callback(os.close, write_fd)
    if request.param == "broken pipe":
        os.close(read_fd)
    else:
        stack.callback(os.close, read_fd)
        os.set_blocking(write_fd, False)
        with suppress(BlockingIOError):
            while os.write(write_fd, b"x" * 4096):
                pass
        os.set_blocking(write_fd, True)
    return {"stderr": write_fd}


def test_unwritable_stderr_does_not_change_exit_status(unwritable_stderr):
    wrapper_process = spawn_wrapper("job", "--unknown-option", "--", "true", **unwritable_stderr)
    library_process = spawn_python("with monitor.run('job'): pass", **unwritable_stderr)
    assert (wait_for_result(wrapper_process)[0], library_process.wait(60)) == (0, 0)


@pytest.mark.parametrize("trap_command", ["trap '' PIPE", ":"])
def test_sigpipe_disposition_matches_parent_shell(trap_command):
    show_mask_command = "grep SigIgn /proc/self/status"
    script = f"{trap_command}; {show_mask_command}; '{JOBWATCH_EXECUTABLE}' run job -- {show_mask_command}; exit"
    stdout = subprocess.run(["sh", "-c", script], env=os.environ | NO_EXIT_WAIT_ENV, **CAPTURE_OPTIONS).stdout
    direct_mask, wrapped_mask = (int(mask, 16) & 0x7FFF_FFFF for mask in stdout.split()[1::2])
    assert direct_mask == wrapped_mask


def test_history_records_exit_status_signal_and_ok_exit_codes(connection):
    for script, exit_status in ("exit 24", 24), ("exit 28", 28), ("kill -9 $$", -9):
        options = "--ok-exit-codes", "1,24", "--set", "grace=1h"
        assert wait_for_result(spawn_wrapper("job", *options, "--", "sh", "-c", script)) == (exit_status, "", "")
    runs = read_history(connection, "job", "")
    assert [(run.outcome, run.exit_status, run.signal, run.output) for run in runs] == [
        ("killed", None, "SIGKILL", None),
        ("failure", 28, None, None),
        ("success", 24, None, None),
    ]
    assert {run.host for run in runs} == {os.uname().nodename}


def test_help_lists_all_options():
    exit_status, help_text, _ = wait_for_result(spawn_wrapper("--help"))
    options = "--shard", "--set", "--ok-exit-codes", "--keep-output", "--skip"
    assert (exit_status, [option for option in options if option not in help_text]) == (0, [])


def test_preloaded_gunicorn_gevent_worker_does_not_hang(client, tmp_path):
    (tmp_path / "site_.py").write_text("""
from jobwatch_exporter import Monitor
from jobwatch_exporter.client import outbox
outbox.RENEW_INTERVAL = 3600  # how long a delivery thread that blocks every greenlet would do so
monitor = Monitor()
def app(environ, start_response):
    with monitor.run("job"):
        start_response("200 OK", [])
    return [b"done"]
""")
    port = find_free_port()
    options = f"-k gevent --preload --bind 127.0.0.1:{port} --chdir {tmp_path} site_:app"
    command = [sys.executable, "-m", "gunicorn", *options.split()]
    with Server(command, port, tmp_path / "log", env={"HOME": str(tmp_path)}) as server:
        responses = [fetch_url(f"http://{server.address}/") for _ in range(3)]
        assert responses == [(200, b"done")] * 3
        assert wait_until(lambda: read_run_record(client, "job").get("successes") == 3)


def test_launcher_file_is_executable():
    assert os.access(ROOT / "jobwatch_exporter/launcher.py", os.X_OK)
