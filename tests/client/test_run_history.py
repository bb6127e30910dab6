"""Test the content and retention limits of a shard's run history."""

import json
import random

import pytest

from jobwatch_exporter.storage.lua_scripts import load_script
from jobwatch_exporter.storage.run_history import (
    PastRun,
    PlainRun,
    read_history,
    read_stored_history,
    record_plain_runs,
)
from tests.support.helpers import ROOT, get_past_epoch_ms

RECORD_KEY = "jobwatch:{JobDownException:job}"
HISTORY_KEY, ARCHIVE_KEY = f"{RECORD_KEY}:history", f"{RECORD_KEY}:archive"
HISTORY_SCRIPTS = {
    "current": load_script("history.lua"),
    "0.2.0": (ROOT / "tests/data/history-0.2.0.lua").read_text(),
}
FIRST_START = 1_800_000_000


@pytest.fixture
def read_job_history(connection):
    return lambda **options: read_history(connection, "job", "", **options)


@pytest.fixture
def add_run(client):
    """A function that adds a run with a release's history script, which takes any start. Times are seconds."""

    def add_run(start, event="success", duration=1, *, release="current", record_key=RECORD_KEY, **fields):
        fields["event"] = event
        run = {"start": start * 1000, "duration": duration * 1000, "fields": fields, "facts": fields}
        script = f"{HISTORY_SCRIPTS[release]}\nadd_to_history(KEYS[1], cjson.decode(ARGV[1]))"
        client.register_script(script)([record_key], [json.dumps(run)])

    return add_run


@pytest.fixture
def read_run_numbers(read_job_history):
    """A function that returns the start of each stored run in hours after FIRST_START, oldest first."""
    return lambda: [(run.start_timestamp_seconds - FIRST_START) / 3600 for run in reversed(read_job_history())]


def get_start(run_number):
    return FIRST_START + 3600 * run_number


def test_run_details_are_stored_and_duplicate_is_ignored(submit_report, read_job_history, stopwatch):
    assert read_job_history() == []
    for _ in range(2):
        submit_report("failure", 1, age=5, elapsed=2.5, exit_status=28, error="A b\tc\n", host="数据库")
    [run] = read_job_history()
    assert run.start_timestamp_seconds * 1000 == stopwatch.approx_timestamp(age=7.5)
    assert run == PastRun("job", "", run.start_timestamp_seconds, "failure", 2.5, "数据库", 28, None, "A b c ")


def test_history_retains_last_200_runs_and_last_10_failures(submit_report, connection):
    for run_number in range(273):
        event = "failure" if run_number < 15 or run_number == 100 else "success"
        submit_report(event, run_number, age=999 - run_number, elapsed=run_number / 1000)
    history = read_stored_history(connection, "job", "")
    assert [round(run.duration_seconds * 1000) for run in history.finished_runs] == [*range(272, 72, -1)]
    assert [round(run.duration_seconds * 1000) for run in history.older_failures] == [*range(14, 5, -1)]


def test_history_returns_last_200_runs_unchanged_after_every_finish(add_run, connection):
    rng, expected_runs, host = random.Random(1), [], "a"
    for run_number in range(265):
        start = get_start(run_number) - rng.choice([0, 0.001, 5000])  # some finish out of order
        event = rng.choices(["success", "failure", "killed", "retry", "skipped", "unknown"], [40, 1, 1, 1, 1, 1])[0]
        host = rng.choices([host, "a", "b c", '"'], [20, 1, 1, 1])[0]
        add_run(start, event, run_number, host=host)
        expected_runs.insert(0, PastRun("job", "", start, event, run_number, host))
        history = read_stored_history(connection, "job", "")
        assert (history.finished_runs, history.is_complete) == (expected_runs[:200], run_number < 200)


@pytest.mark.parametrize(("interval", "duration"), [(3600, 3000), (86_400, 80_000), (7 * 86_400, 9000)])
def test_history_with_longest_names_and_details_has_200_runs_in_8_kb(add_run, connection, client, interval, duration):
    name, shard = "j" * 200, "s" * 200
    record_key = f"jobwatch:{{JobDownException:{name}:{shard}}}"
    for run_number in range(260):
        details = dict.fromkeys(["signal", "error", "host"], f"{run_number:064}"[-1 - run_number % 64 :])
        add_run(FIRST_START + interval * run_number, "failure", duration, record_key=record_key, **details)
        assert sum(map(client.memory_usage, client.keys(f"{record_key}:*"))) < 8192
    assert len(read_history(connection, name, shard)) == 200
    assert all(client.ttl(key) > 366 * 86_400 for key in client.keys(f"{record_key}:*"))


def test_archive_drops_oldest_runs_whose_times_do_not_fit(add_run, read_job_history, client):
    starts = [FIRST_START + 30 * 86_400 * run_number for run_number in range(210)]
    for start in starts:
        add_run(start, duration=10 * 86_400)
    listed_starts = [run.start_timestamp_seconds for run in reversed(read_job_history())]
    assert 180 < len(listed_starts) < 200
    assert (listed_starts, client.strlen(ARCHIVE_KEY) < 3578) == (starts[-len(listed_starts) :], True)


@pytest.mark.parametrize("old_run_count", [7, 50, 73, 80])
def test_history_of_0_2_0_opens_whole_and_grows_to_200(add_run, read_run_numbers, old_run_count):
    for run_number in range(old_run_count):
        add_run(get_start(run_number), release="0.2.0", host="db1")
    assert read_run_numbers() == [*range(old_run_count)][-50:]
    for run_number in range(old_run_count, old_run_count + 200):
        add_run(get_start(run_number), host="db1")
    assert read_run_numbers() == [*range(old_run_count, old_run_count + 200)]


def test_reporter_of_0_2_0_keeps_runs_and_details_of_full_history(add_run, read_job_history, read_run_numbers):
    for run_number in range(240):
        release = "0.2.0" if 205 <= run_number < 215 else "current"  # which includes the finish that is to copy a batch
        add_run(get_start(run_number), release=release, host="db1")
        if run_number >= 200:
            assert read_run_numbers() == [*range(run_number - 199, run_number + 1)]
    assert {run.host for run in read_job_history()} == {"db1"}


def test_archive_is_not_joined_across_runs_that_0_2_0_removed(add_run, read_run_numbers):
    for run_number in range(130):
        add_run(get_start(run_number), release="current" if run_number < 100 else "0.2.0")
    assert read_run_numbers() == [*range(80, 130)]
    for run_number in range(130, 160):
        add_run(get_start(run_number))
    assert read_run_numbers() == [*range(90, 160)]


@pytest.mark.parametrize("corrupt_value", ["nonsense", "1 30 0\n\xff", "1 999 0\n"])
def test_corrupt_archive_leaves_latest_runs(add_run, read_run_numbers, client, corrupt_value):
    for run_number in range(65):
        add_run(get_start(run_number))
    client.set(ARCHIVE_KEY, corrupt_value)
    assert read_run_numbers() == [*range(15, 65)]
    for run_number in range(65, 270):
        add_run(get_start(run_number))
    run_numbers = read_run_numbers()
    assert (run_numbers, len(run_numbers) >= 170) == ([*range(270)][-len(run_numbers) :], True)


def test_expired_lease_has_last_renewal_and_no_duration(add_run, read_job_history):
    add_run(100, "killed", 5, release="0.2.0", host="db1")
    add_run(200, "killed", 5, release="0.2.0", signal="SIGKILL")
    add_run(300, "killed", 5, is_lease_expired=True)
    add_run(400, "killed", 5, output="text")
    runs = read_job_history()[::-1]
    times = [(run.duration_seconds, run.last_renewal_timestamp_seconds) for run in runs]
    assert times == [(None, 105), (5, None), (None, 305), (5, None)]
    assert ({run.outcome for run in runs}, runs[-1].output) == ({"killed"}, "text")


def test_host_is_stored_per_run(submit_report, read_job_history):
    hosts = ["a", "a", "b", "", "", "a b", "b", '"', "b"]
    for run_number, host in enumerate(hosts):
        submit_report("success", run_number, age=99 - run_number, host=host)
    assert [run.host or "" for run in read_job_history()] == hosts[::-1]


def test_history_drops_old_details_above_4_kb_and_has_ttl(submit_report, read_job_history, client):
    for run_number in range(70):
        long_details = dict.fromkeys(["signal", "error", "host"], f"{run_number}-" + "x" * 300)
        submit_report("killed", run_number, age=99 - run_number, elapsed=0, **long_details)
    runs = read_job_history()
    assert (len(runs), runs[0].host, runs[-1].host) == (70, "69-" + "x" * 61, None)
    assert client.memory_usage(HISTORY_KEY) <= 4096
    assert client.ttl(HISTORY_KEY) > 366 * 86_400


def test_open_run_is_running_until_lease_expires(submit_report, read_job_history, stopwatch):
    submit_report("start", 1, elapsed=30, host="db1")
    assert [(run.outcome, run.host) for run in read_job_history()] == [("running", "db1")]
    [run] = read_job_history(now=get_past_epoch_ms(-61) / 1000)
    assert (run.outcome, run.duration_seconds) == ("killed", None)
    assert (run.last_renewal_timestamp_seconds - run.start_timestamp_seconds) * 1000 == stopwatch.approx_duration(30)


def test_abandoned_run_has_unknown_outcome(submit_report, read_job_history):
    submit_report("start", 1, age=100, abandon_after=50)
    submit_report("success", 2)
    assert [run.outcome for run in read_job_history()] == ["success", "unknown"]


def test_output_is_retained_for_recent_failures_and_last_run(submit_report, read_job_history, client):
    for run_number in range(15):
        outcome = "failure" if run_number < 12 else "success"
        submit_report(outcome, run_number, age=99 - run_number, output=f"\0{run_number}\n")
    expected_outputs = [f"\0{n}\n" if n == 14 or 2 <= n < 12 else None for n in range(15)]
    assert [run.output for run in read_job_history()] == expected_outputs[::-1]
    assert all(client.ttl(key) > 0 for key in client.keys("*:output*"))


def test_output_is_truncated_to_last_8_kb(submit_report, read_job_history):
    submit_report("failure", 1, output="é" * 9000 + "\udc80")
    assert read_job_history()[0].output == "é" * 4095 + "?"


def test_heartbeat_is_stored_when_history_write_is_denied(submit_report, read_job_record, client):
    key_patterns = "~JobDownException:*", "~jobwatch:{*}", "~jobwatch:{*}:finished"
    client.execute_command("ACL", "SETUSER", "default", "resetkeys", *key_patterns)
    submit_report("success", 1, elapsed=1, output="x")
    client.execute_command("ACL", "SETUSER", "default", "allkeys")
    assert (read_job_record()["successes"], client.exists(HISTORY_KEY)) == (1, 0)


@pytest.mark.parametrize("corrupt_value", ["nonsense", "99 99 5000\n\xff", "50 10 0\n"])
def test_corrupt_history_is_replaced(submit_report, read_job_history, client, corrupt_value):
    client.set(HISTORY_KEY, corrupt_value)
    assert read_job_history() == []
    submit_report("failure", 1)
    assert [run.outcome for run in read_job_history()] == ["failure"]


def test_plain_run_is_recorded_once_with_latest_duration(connection, read_job_history):
    first_run, second_run = PlainRun("job", "", 1_800_000_000), PlainRun("job", "", 1_800_000_060.5)
    observed_runs = [
        first_run,
        first_run,
        first_run._replace(duration=12),
        first_run,
        second_run,
        first_run._replace(duration=7),
    ]
    assert record_plain_runs(connection, observed_runs) == [None] * 6
    runs = [(run.start_timestamp_seconds, run.duration_seconds) for run in read_job_history()]
    assert runs == [(second_run.start, None), (first_run.start, 7)]
