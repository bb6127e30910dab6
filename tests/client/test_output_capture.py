"""Test that capturing a job's output stores its tail and does not affect the job."""

import os
import pty
import resource
import subprocess

import pytest

from jobwatch_exporter import Monitor
from jobwatch_exporter.storage.run_history import read_history
from tests.support.client_processes import JOBWATCH_EXECUTABLE, spawn_wrapper, wait_for_result
from tests.support.helpers import wait_until


def spawn_with_output_capture(script, **options):
    return spawn_wrapper("job", "--keep-output", "--", "sh", "-c", script, **options)


@pytest.fixture
def read_last_run(connection):
    return lambda: read_history(connection, "job", "")[0]


def test_output_is_forwarded_unchanged_and_tail_is_stored(read_last_run, tmp_path):
    (data_path := tmp_path / "data").write_bytes(data := bytes(range(256)) * 4000 + b"end")
    process = spawn_with_output_capture(f"cat {data_path}; sleep 0.1; echo disk full >&2; exit 28", text=False)
    assert wait_for_result(process) == (28, data, b"disk full\n")
    output = read_last_run().output
    assert ("disk full\n" in output, 8000 < len(output.encode()) <= 8192) == (True, True)


def test_streams_sharing_file_preserve_order(read_last_run):
    script = "for n in $(seq 300); do echo $n; echo e$n >&2; done"
    expected_output = "".join(f"{line_number}\ne{line_number}\n" for line_number in range(1, 301))
    assert wait_for_result(spawn_with_output_capture(script, stderr=subprocess.STDOUT)) == (0, expected_output, None)
    assert read_last_run().output == expected_output


def test_background_child_keeps_output_without_blocking_wrapper(read_last_run):
    process = spawn_with_output_capture("exec 3<&0; (read _ <&3; echo late) & echo early", stdin=subprocess.PIPE)
    assert (process.wait(60), read_last_run().output) == (0, "early\n")
    assert process.communicate("\n") == ("early\nlate\n", "")


def test_job_can_write_after_wrapper_is_killed(redis_url):
    process = spawn_with_output_capture("echo ready; read _; echo on", stdin=subprocess.PIPE)
    assert process.stdout.readline() == "ready\n"
    process.kill()
    process.wait()
    assert process.communicate("\n") == ("on\n", "")


def test_job_receives_sigpipe_when_reader_closes(read_last_run):
    with spawn_with_output_capture("exec yes") as process:
        process.stdout.close()
        assert (process.wait(60), read_last_run().signal) == (-13, "SIGPIPE")


@pytest.mark.parametrize(
    ("script", "is_success"),
    [
        ("$RUN seq 200000 > /dev/full", False),
        ("$RUN seq 1 > /dev/full", False),
        ("$RUN sh -c 'seq 1 >&2' 2> /dev/full", False),
        ("$RUN sh -c 'seq 1 && touch deleted' > /dev/full", False),
        ("$RUN sh -c 'seq 1; touch done' > /dev/full", True),
        ("$RUN seq 3 1< /dev/zero", False),
        ("ulimit -f 1; $RUN seq 1000 > dump", False),
        ("mkfifo fifo; exec 3<> fifo 4> fifo 3<&-; $RUN seq 1 >&4", False),
    ],
)
def test_write_error_has_same_result_as_without_wrapper(read_last_run, tmp_path, script, is_success):
    def run_script(directory_name, prefix):
        (directory := tmp_path / directory_name).mkdir()
        command = ["sh", "-c", script.replace("$RUN", f"exec {prefix}")]
        result = subprocess.run(command, cwd=directory, capture_output=True)
        file_sizes = {path.name: path.stat().st_size for path in directory.iterdir()}
        return result.returncode, result.stdout, result.stderr, file_sizes

    assert run_script("monitored", f"{JOBWATCH_EXECUTABLE} run job --keep-output --") == run_script("bare", "")
    assert (read_last_run().outcome == "success") == is_success


def test_command_that_handles_epipe_keeps_its_status(read_last_run):
    with spawn_with_output_capture("trap '' PIPE; seq 1000000; exit 0") as process:
        assert process.stdout.readline() == "1\n"
        process.stdout.close()
        assert (process.wait(60), read_last_run().outcome) == (0, "success")


@pytest.mark.parametrize("line_count", [1000, 200_000])
def test_write_error_in_shared_file_is_failure(read_last_run, tmp_path, line_count):
    script = f"ulimit -f 1; exec {JOBWATCH_EXECUTABLE} run job --keep-output -- seq {line_count} >> log"
    result = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, read_last_run().outcome, "File too large" in result.stderr) == (1, "failure", True)


@pytest.mark.parametrize("mode", ["a", "w"])
def test_output_that_another_process_appends_is_not_stored(read_last_run, tmp_path, mode):
    with (log_path := tmp_path / "log").open(mode) as log_file:
        process = spawn_with_output_capture("echo own; read _", stdin=subprocess.PIPE, stdout=log_file)
    wait_until(log_path.read_text)
    with log_path.open("a") as log_file:
        log_file.write("secret\n")
    process.communicate("\n")
    assert (read_last_run().output, log_path.read_text()) == ("own\n", "own\nsecret\n")


def test_reader_that_closes_after_last_output_is_no_failure(read_last_run):
    with spawn_with_output_capture("echo out; read _", stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "out\n"
        process.stdout.close()
        process.stdin.write("\n")
        process.stdin.close()
        assert (process.wait(60), read_last_run().output) == (0, "out\n")


@pytest.mark.parametrize(
    ("mode", "script", "expected_output"),
    [
        ("a", "echo out", "out\n"),
        ("w", "echo out", "out\n"),
        ("a", ": > /dev/stdout; echo out", "out\n"),
        ("a", "head -c 9000 /dev/zero | tr '\\0' x", "x" * 8192),
    ],
    ids=["append", "overwrite", "truncate", "long"],
)
def test_tail_of_file_has_only_output_of_this_run(read_last_run, tmp_path, mode, script, expected_output):
    with (tmp_path / "log").open(mode) as log_file:
        print("earlier output", file=log_file, flush=True)
        assert wait_for_result(spawn_with_output_capture(script, stdout=log_file))[0] == 0
    assert read_last_run().output == expected_output


def test_new_file_is_not_replaced_by_pipe(read_last_run, tmp_path):
    with (tmp_path / "dump").open("w") as dump_file:
        wait_for_result(spawn_with_output_capture("test -f /dev/stdout && echo out; echo error >&2", stdout=dump_file))
    assert read_last_run().output == "out\nerror\n"


def test_output_is_kept_with_over_1024_open_descriptors(read_last_run, stack):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    script = 'for fd in {3..1200}; do eval "exec $fd< /dev/null"; done; exec "$@"'
    command = ["bash", "-c", script, "bash", JOBWATCH_EXECUTABLE, "run", "job", "--keep-output", "--", "echo", "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr, read_last_run().output) == (0, "out\n", "", "out\n")


def test_terminal_stream_is_not_replaced_by_pipe(read_last_run, stack):
    for pty_fd in (pty_fds := pty.openpty()):
        stack.callback(os.close, pty_fd)
    assert wait_for_result(spawn_with_output_capture("test -t 1 && echo e >&2", stdout=pty_fds[1])) == (0, None, "e\n")


@pytest.mark.parametrize("keep_output", [True, False])
def test_library_stores_exception_type_and_optional_traceback(read_last_run, read_job_record, keep_output):
    with pytest.raises(KeyError):
        Monitor().job("job", keep_output=keep_output)(lambda: {}["secret"])()
    wait_until(lambda: read_job_record().get("failures"))
    run = read_last_run()
    assert (run.error, "KeyError: 'secret'" in (run.output or "")) == ("KeyError", keep_output)


def test_output_pipe_is_writable_by_other_users(redis_url):
    process = spawn_wrapper("job", "--keep-output", "--", "stat", "-Lc", "%A", "/dev/stdout")
    assert wait_for_result(process)[1] == "prw--w--w-\n"
