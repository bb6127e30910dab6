"""Every later release reads all the data that an earlier release stored in Redis. Never edit the sample."""

import json

import pytest

from jobwatch_exporter import Monitor
from jobwatch_exporter.storage.reports import read_reporters
from tests.support.helpers import ROOT, get_status_json, read_run_record, run_jobwatch, wait_until

FORMAT_1_SAMPLE = json.loads((ROOT / "tests/data/format-1.json").read_text())


@pytest.fixture
def config(client, write_config):
    client.mset(FORMAT_1_SAMPLE["string"])
    for key, fields in FORMAT_1_SAMPLE["hash"].items():
        client.hset(key, mapping=fields)
    for key, members in FORMAT_1_SAMPLE["zset"].items():
        client.zadd(key, members)
    return write_config(FORMAT_1_SAMPLE["config"])


def test_format_1_yields_original_states(config):
    rows = get_status_json(config, "--at", FORMAT_1_SAMPLE["at"])
    assert {shard: row["state"] for shard, row in rows.items()} == {
        ("plain", ""): "timeout",
        ("library", "ok"): "ok",
        ("library", "failing"): "failed",
        ("library", "killed"): "failed",
        ("pinged", "hung"): "timeout",
        ("pinged", "finish-only"): "ok",
        ("never", ""): "down",
        ("in-outage", ""): "unconfirmed",
        ("rotate", ""): "waiting",
    }
    assert rows["pinged", "finish-only"]["grace_seconds"] == 190


def test_format_1_preserves_tasks_and_unclaimed_reporters(config, connection):
    [task] = json.loads(run_jobwatch("tasks", "--json", "--config", config).stdout)
    assert (task["id"], task["stage"]) == ("7", "2")
    assert ("typo", "") in read_reporters(connection, FORMAT_1_SAMPLE["at"])


def test_new_report_updates_format_1_record(config, client):
    with pytest.raises(KeyError), Monitor().run("library", "failing"):
        raise KeyError
    assert wait_until(lambda: read_run_record(client, "library:failing")["failures"] == 2)


@pytest.mark.parametrize("command", ["status", "sources", "tasks", "supervise --once"])
def test_newer_format_is_rejected_with_clear_error(config, client, command):
    client.set("jobwatch:format", 2)
    result = run_jobwatch(*command.split(), "--config", config)
    assert result.returncode == 2
    assert "has format 2, but this jobwatch reads only up to format 1" in result.stderr
