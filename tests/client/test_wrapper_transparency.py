"""Compare a wrapped command with the bare one: what it finds in `ps`, its environment and the signals it receives."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from jobwatch_exporter.client.wrapper.zipapp_builder import build_zipapp
from jobwatch_exporter.storage.run_history import read_history
from tests.support.client_processes import CAPTURE_OPTIONS, JOBWATCH_EXECUTABLE, wait_for_result
from tests.support.helpers import ROOT, wait_until

# Prints each SIGTERM, and exits on SIGRTMIN. The wrapper forwards that last, because its number is higher.
SIGNAL_PRINTER = """
import os, signal, sys
if sys.argv[1:]:
    os.setpgid(0, 0)
signals = [signal.SIGTERM, signal.SIGRTMIN]
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print(os.getpid(), flush=True)
while signal.sigwait(signals) == signal.SIGTERM:
    print("TERM", flush=True)
"""


@pytest.fixture(scope="module")
def zipapp_path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("zipapp") / "jobwatch.pyz").write_bytes(build_zipapp())
    path.chmod(0o755)
    return path


@pytest.fixture
def program(request, zipapp_path):
    """The command that starts jobwatch, for each way of starting it."""
    return {
        "installed": [JOBWATCH_EXECUTABLE],
        "installed, bash as sh": ["bash", "--posix", JOBWATCH_EXECUTABLE],
        "module": [sys.executable, "-m", "jobwatch_exporter"],
        "zipapp": [zipapp_path],
        "python zipapp": [sys.executable, zipapp_path],
    }[request.param]


@pytest.fixture
def environment(redis_url):
    """A minimal environment, as under cron."""
    names = "JOBWATCH_REDIS_URL", "JOBWATCH_EXIT_WAIT", "JOBWATCH_TEST_ROOT"
    return {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"} | {name: os.environ[name] for name in names}


def run_process(*command, **options):
    return wait_for_result(subprocess.Popen(command, **CAPTURE_OPTIONS | options))


@pytest.mark.parametrize("program", ["installed", "module", "zipapp", "python zipapp"], indirect=True)
def test_process_list_has_neither_job_name_nor_command(program, environment, tmp_path):
    name = f"nightly{os.getpid()}"
    (script := tmp_path / f"{name}.sh").write_text("#!/bin/sh\nexec ps -eww -o pid=,comm=,args=")
    script.chmod(0o755)
    exit_status, stdout, _ = run_process(*program, "run", name, "--keep-output", "--", script, env=environment)
    assert (exit_status, name in stdout, "jobwatch run\n" in stdout) == (0, False, True)


@pytest.mark.parametrize("program", ["installed", "installed, bash as sh", "zipapp"], indirect=True)
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"PYTHONHOME": "/nowhere", "PYTHON_GIL": "0", "PYTHONIOENCODING": "none", "PYTHONMALLOC": "none"},
        {"PYTHONVERBOSE": "1", "PYTHONPATH": ".", "PYTHONINSPECT": "1", "PYTHONPROFILEIMPORTTIME": "1"},
        {"PWD": "/stale", "OLDPWD": "/nowhere", "_": "x" * 40, "SHLVL": "7", "IFS": "/", "PS1": "", "OPTIND": "3"},
        {"a.b": "1", "1-x": "\udcff\n'", "BASH_FUNC_greet%%": "() {  echo hello\n}", "jobwatch_python": "x"},
        {f"LARGE_{index}": "x" * 100_000 for index in range(3)},
    ],
    ids=["minimal", "fatal Python settings", "verbose Python settings", "shell variables", "odd names", "large"],
)
def test_environment_matches_bare_command(program, variables, environment, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(9)")
    options = {"env": environment | variables, "cwd": tmp_path, "errors": "surrogateescape"}
    exit_status, stdout, stderr = run_process(*program, "run", "job", "--", "env", "-0", **options)
    assert (exit_status, stdout) == run_process("env", "-0", **options)[:2]
    # jobwatch.pyz warns once, because it cannot report to Redis.
    assert [line for line in stderr.splitlines() if "JOBWATCH_URL" not in line] == []


@pytest.mark.parametrize("restore_signals", [True, False])
def test_signal_state_matches_bare_command(environment, restore_signals):
    def block_signal():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    def read_masks(*prefix):
        options = {"env": environment, "restore_signals": restore_signals, "preexec_fn": block_signal}
        stdout = run_process(*prefix, "grep", "-E", "SigBlk|SigIgn", "/proc/self/status", **options)[1]
        return [int(mask, 16) & 0x7FFF_FFFF for mask in stdout.split()[1::2]]

    assert read_masks(JOBWATCH_EXECUTABLE, "run", "job", "--") == read_masks()


def install_launcher(directory, interpreter_path):
    """Write the two scripts into `directory` as an installer does, and return the path of `jobwatch`."""
    directory.mkdir(parents=True, exist_ok=True)
    source = (ROOT / "jobwatch_exporter/launcher.py").read_text()
    (directory / "jobwatch-python").write_text(source.replace("#!python", f"#!{interpreter_path}", 1))
    return shutil.copy(ROOT / "jobwatch_exporter/launcher.sh", directory / "jobwatch")


@pytest.fixture(params=["no interpreter", "no standard library", "no package", "no script", "zipapp"])
def broken_program(request, tmp_path, zipapp_path, environment):
    """The path of a `jobwatch` that cannot report."""
    if request.param == "zipapp":
        environment["PATH"] = str(tmp_path)
        return zipapp_path
    interpreter_path = tmp_path / "venv/bin/python"
    program_path = install_launcher(interpreter_path.parent, interpreter_path)
    if request.param == "no standard library":
        interpreter_path.write_text("#!/bin/sh\necho 'Fatal Python error: Failed to import encodings' >&2; exit 1")
        interpreter_path.chmod(0o755)
    elif request.param == "no package":
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    elif request.param == "no script":
        (tmp_path / "venv/bin/jobwatch-python").unlink()
    return program_path


def test_command_runs_once_if_python_cannot_start(broken_program, environment):
    command = "/bin/sh", "-c", 'echo "$@"; exit 3', "sh", "--", "a  b"
    exit_status, stdout, stderr = run_process(broken_program, "run", "job", "--", *command, env=environment)
    assert (exit_status, stdout, stderr.count("\n"), "unreported" in stderr) == (3, "-- a  b\n", 1, True)
    assert run_process(broken_program, "run", "--skip", "job", env=environment)[0] == 0


def test_user_installation_behind_symlink_reports(environment, read_job_record, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "my python"], check=True)
    program_path = install_launcher(tmp_path / ".local/bin", tmp_path / "my python/bin/python")
    (site_directory := tmp_path / ".local/lib/python{}.{}/site-packages".format(*sys.version_info)).mkdir(parents=True)
    (site_directory / "packages.pth").write_text("\n".join([str(ROOT), *filter(os.path.isdir, sys.path)]))
    (tmp_path / "link").symlink_to(program_path)
    assert run_process(tmp_path / "link", "run", "job", "--", "true", env=environment) == (0, "", "")
    assert read_job_record()["successes"] == 1


@pytest.fixture
def start_signal_printer(environment, stack):
    """A function that wraps SIGNAL_PRINTER in a new session, and returns the process and the command's PID."""

    def start_signal_printer(*arguments):
        command = [JOBWATCH_EXECUTABLE, "run", "job", "--", sys.executable, "-c", SIGNAL_PRINTER, *arguments]
        process = subprocess.Popen(command, env=environment, start_new_session=True, **CAPTURE_OPTIONS)
        stack.enter_context(process)
        command_process = psutil.Process(int(process.stdout.readline()))
        stack.callback(kill_process, command_process)
        return process, command_process.pid

    return start_signal_printer


def kill_process(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()


def send_to_group(wrapper_pid):
    os.killpg(wrapper_pid, signal.SIGTERM)


def send_to_wrapper(wrapper_pid):
    os.kill(wrapper_pid, signal.SIGTERM)


def send_to_each_process(wrapper_pid):
    """Signal every process, as systemd does to a cgroup. The order is reversed, so that the test has no race."""
    for process in *psutil.Process(wrapper_pid).children(), psutil.Process(wrapper_pid):
        process.terminate()


def send_to_processes_named_jobwatch(wrapper_pid):
    for process in *psutil.Process(wrapper_pid).children(), psutil.Process(wrapper_pid):
        if "jobwatch" in process.name():
            process.terminate()


@pytest.mark.parametrize(
    ("send_signal", "arguments"),
    [
        (send_to_group, []),
        (send_to_group, ["--own-group"]),
        (send_to_wrapper, []),
        (send_to_each_process, []),
        (send_to_processes_named_jobwatch, []),
    ],
)
def test_signal_reaches_command_once(start_signal_printer, read_job_record, send_signal, arguments):
    process, _ = start_signal_printer(*arguments)
    wait_until(read_job_record)
    send_signal(process.pid)
    assert process.stdout.readline() == "TERM\n"
    process.send_signal(signal.SIGRTMIN)
    assert (process.stdout.read(), process.wait()) == ("", 0)


def test_wrapper_receives_signals_while_earlier_one_is_delayed(environment, stack):
    """With a timeout that never expires, SIGTERM is never forwarded, but the wrapper must still receive SIGCHLD."""
    code = """
from jobwatch_exporter.client.wrapper import child_process
child_process.BROADCAST_TIMEOUT = 3600
from jobwatch_exporter import __main__
"""
    command = [sys.executable, "-c", code, "run", "job", "--", "sh", "-c", "echo ready; read _"]
    process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, **CAPTURE_OPTIONS)
    stack.enter_context(process)
    assert process.stdout.readline() == "ready\n"
    status_path = Path(f"/proc/{process.pid}/status")
    for _ in range(20):
        process.terminate()
        wait_until(lambda: "ShdPnd:\t0000000000000000" in status_path.read_text())
    assert (process.communicate("\n"), process.returncode) == (("", ""), 0)


@pytest.mark.parametrize(
    ("variable", "unused_modules"),
    [("JOBWATCH_REDIS_URL", {"asyncio", "redis.asyncio"}), ("JOBWATCH_URL", {"ssl", "urllib.parse"})],
)
def test_wrapper_does_not_import_unused_modules(environment, variable, unused_modules):
    code = """
import sys
from jobwatch_exporter.client.wrapper import main, run_reporter
run_reporter.RunReporter.report_start = lambda *_: print(*sys.modules, flush=True)
main.start_command(["job", "--", "true"])()
"""
    url = environment.pop("JOBWATCH_REDIS_URL")
    # An invalid ping URL selects HTTP without opening a connection.
    environment[variable] = url if variable == "JOBWATCH_REDIS_URL" else "invalid"
    module_names = set(run_process(sys.executable, "-c", code, env=environment)[1].split())
    assert ("json" in module_names, module_names & unused_modules) == (True, set())


def test_signal_is_forwarded_after_probe_is_killed(start_signal_printer):
    process, command_pid = start_signal_printer()
    [probe_process] = [child for child in psutil.Process(process.pid).children() if child.pid != command_pid]
    probe_process.kill()
    process.send_signal(signal.SIGRTMIN)
    assert process.wait() == 0


def test_sigkill_of_group_leaves_no_process(start_signal_printer):
    process, _ = start_signal_printer()
    children = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGKILL)
    assert wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_duration_excludes_transport_import(connection):
    """The import waits until the command has been reaped, and then advances the clock by an hour."""
    code = """
import os, sys, time
class SlowImporter:
    def find_spec(name, *_):
        if name == "redis":
            while open(f"/proc/self/task/{os.getpid()}/children").read():
                time.sleep(0.01)
            time.monotonic = lambda monotonic=time.monotonic: monotonic() + 3600
sys.meta_path.insert(0, SlowImporter)
from jobwatch_exporter import __main__
"""
    assert run_process(sys.executable, "-c", code, "run", "job", "--", "true") == (0, "", "")
    [run] = read_history(connection, "job", "")
    assert (run.outcome, run.duration_seconds < 3600) == ("success", True)
