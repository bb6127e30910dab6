"""Test that `jobwatch run` forwards streams, signals and the exit status, and reports the outcome."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND
from jobwatch_exporter.storage.run_history import read_history
from tests.support.client_processes import DELIVERY_TIMEOUT
from tests.support.helpers import read_run_record, run_jobwatch


def run_wrapped_command(*command, **options):
    return run_jobwatch("run", "job", "--", *command, **options)


def start_wrapped_script(script):
    """Start the wrapper on a shell script, with a long exit wait after a stop signal too, and wait for `ready`."""
    code = f"""
from jobwatch_exporter.client.wrapper import run_reporter
run_reporter.EXIT_WAIT_WHEN_STOPPED = {DELIVERY_TIMEOUT}
from jobwatch_exporter import __main__
"""
    command = [sys.executable, "-c", code, "run", "job", "--", "sh", "-c", script]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True)
    assert process.stdout.readline() == b"ready\n"
    return process


def test_standard_streams_are_forwarded_unchanged(client):
    data = bytes(range(256))
    result = run_wrapped_command("sh", "-c", "cat; echo err >&2", input=data, text=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, data, b"err\n")
    assert read_run_record(client, "job")["successes"] == 1


@pytest.mark.parametrize(
    ("arguments", "expected_status", "expected_outcome"),
    [
        ("--skip job --shard eu --set grace=5m", 0, "skipped"),
        ("job --shard eu --keep-output --skip --", 0, "skipped"),
        ("job --shard eu --skip -- test 1 = 1", 0, "skipped"),
        ("job --shard eu --skip -- test 2 = 1", 1, "failure"),
        ("job --shard eu -- test 1 = 1", 0, "success"),
        ("job --shard eu -- true --skip", 0, "success"),
    ],
)
def test_only_skip_option_reports_skip(connection, arguments, expected_status, expected_outcome):
    result = run_jobwatch("run", *arguments.split())
    assert (result.returncode, result.stdout, result.stderr) == (expected_status, "", "")
    assert [run.outcome for run in read_history(connection, "job", "eu")] == [expected_outcome]


def test_skip_without_name_is_usage_error():
    result = run_jobwatch("run", "--skip")
    assert (result.returncode, "missing NAME" in result.stderr) == (2, True)


def test_skip_exits_zero_if_wrapper_raises():
    code = """
from jobwatch_exporter.client.wrapper import main
main.start_command = None
from jobwatch_exporter import __main__
"""
    result = subprocess.run([sys.executable, "-c", code, "run", "--skip", "job"], capture_output=True, text=True)
    assert (result.returncode, "the skip is not reported" in result.stderr) == (0, True)


def test_command_arguments_are_passed_verbatim(client):
    result = run_jobwatch("run", "job", "--shard", "eu", "--", "echo", "--", "--shard", "$(x) *")
    assert result.stdout == "-- --shard $(x) *\n"
    assert client.exists("JobDownException:job:eu")


def test_environment_and_file_descriptors_are_inherited(redis_url):
    environment = {"PATH": os.defpath, "JOBWATCH_REDIS_URL": redis_url}
    assert dict(line.split("=") for line in run_wrapped_command("env", env=environment).stdout.split()) == environment
    read_fd, write_fd = os.pipe()
    run_wrapped_command(sys.executable, "-c", f"import os; os.write({write_fd}, b'x')", pass_fds=[write_fd])
    os.close(write_fd)
    assert os.read(read_fd, 1) == b"x"


@pytest.mark.parametrize(
    ("command", "expected_status"),
    [(["sh", "-c", "exit 42"], 42), (["no-such-program"], 127), ([os.devnull], 126)],
)
def test_failure_is_reported_and_exit_status_propagates(client, command, expected_status):
    assert run_wrapped_command(*command).returncode == expected_status
    assert read_run_record(client, "job")["failures"] == 1


def test_script_without_shebang_runs_in_shell(client, tmp_path):
    script = tmp_path / "script"
    script.write_text("echo $1")
    script.chmod(0o755)
    assert run_wrapped_command(script, "a b").stdout == "a b\n"


@pytest.mark.parametrize("signal_name", ["TERM", "INT", "HUP", "USR1", "ABRT"])
def test_signal_is_forwarded_to_command(client, signal_name):
    with start_wrapped_script(f"trap 'exit 7' {signal_name}; echo ready; while :; do sleep 0.05; done") as process:
        process.send_signal(signal.Signals[f"SIG{signal_name}"])
        assert process.wait() == 7


def test_termination_by_signal_is_reported_and_propagates(client):
    with start_wrapped_script("echo ready; exec sleep 99") as process:
        process.terminate()
        assert process.wait() == -signal.SIGTERM
    assert read_run_record(client, "job")["failures"] == 1


def test_ctrl_c_is_delivered_to_command_once(client):
    code = """
import signal, sys, time
received = []
signal.signal(signal.SIGINT, lambda *_: received.append(1))
print("ready", flush=True)
while not received: time.sleep(0.01)
time.sleep(0.3)
sys.exit(10 + len(received))
"""
    master_fd, terminal_fd = pty.openpty()
    command = [*JOBWATCH_COMMAND, "run", "job", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, preexec_fn=lambda: os.login_tty(terminal_fd)) as process:
        assert b"ready" in os.read(master_fd, 100)
        os.write(master_fd, b"\x03")
        assert process.wait() == 11


def test_missing_command_prints_usage_error():
    result = run_jobwatch("run", "job")
    assert (result.returncode, result.stderr) == (2, "jobwatch run: missing COMMAND after --\n")


def test_signal_to_wrapper_with_terminal_is_forwarded(client):
    master_fd, terminal_fd = pty.openpty()
    command = [*JOBWATCH_COMMAND, "run", "job", "--", "sh", "-c", "echo ready; exec sleep 99"]
    with subprocess.Popen(command, preexec_fn=lambda: os.login_tty(terminal_fd)) as process:
        assert b"ready" in os.read(master_fd, 100)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == -signal.SIGINT


def test_exit_status_propagates_when_parent_ignores_sigchld(client):
    def ignore_sigchld():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    assert run_wrapped_command("sh", "-c", "exit 3", preexec_fn=ignore_sigchld).returncode == 3


def test_command_inherits_parent_signal_dispositions(client):
    def ignore_sighup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    result = run_wrapped_command("grep", "-E", "SigBlk|SigIgn", "/proc/self/status", preexec_fn=ignore_sighup)
    assert [int(mask, 16) & 0x7FFF_FFFF for mask in result.stdout.split()[1::2]] == [0, 1]


@pytest.mark.parametrize("options", [["job", "--shard"], ["--shard", "eu"], ["job", "--shard", "a", "b"]])
def test_malformed_options_do_not_prevent_command(client, options):
    assert run_jobwatch("run", *options, "--", "echo", "ran").stdout == "ran\n"
