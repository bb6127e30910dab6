"""Test that a live process that cannot renew its lease does not count as killed."""

import json
import os
import signal
import subprocess

import pytest

from jobwatch_exporter import Monitor
from tests.support.client_processes import build_ping_env, spawn_python
from tests.support.helpers import get_past_epoch_ms, read_run_record, scrape_metrics, wait_until
from tests.support.topologies import create_admin_client, start_sentinel

# A call through PyDLL does not release the GIL.
HOLD_GIL_SCRIPT = """
import ctypes, os
with monitor.run("job", {shard!r}):
    child_pid = os.fork() or ctypes.PyDLL(None).sleep(120)
    print(child_pid, flush=True)
    ctypes.PyDLL(None).sleep(120)
"""
RECORD_KEY = "jobwatch:{JobDownException:job}"


def test_lease_is_renewed_for_live_process_not_for_dead_parent(client, exporter_factory, stack):
    shards = ["redis-dead", "http-dead", "redis-alive", "http-alive"]
    exporter = exporter_factory(f"ping: {{key: k}}\njobs: [{{name: job, every: 1d, shards: {shards}}}]")
    scrape_metrics(exporter)
    processes = {}
    for shard in shards:
        env = os.environ | (build_ping_env(exporter) if "http" in shard else {})
        code = HOLD_GIL_SCRIPT.format(shard=shard)
        processes[shard] = stack.enter_context(spawn_python(code, env=env, stdout=subprocess.PIPE))
        stack.callback(processes[shard].kill)
    for shard, process in processes.items():
        stack.callback(os.kill, int(process.stdout.readline()), signal.SIGKILL)
        if "dead" in shard:
            process.kill()
            process.wait()
    for shard in shards:  # simulate 70 s without a renewal
        record = read_run_record(client, f"job:{shard}")
        record["open"][0] |= {"start": get_past_epoch_ms(70), "renewed": get_past_epoch_ms(70)}
        client.set(f"jobwatch:{{JobDownException:job:{shard}}}", json.dumps(record))

    def get_renewed_shards():
        scrape_metrics(exporter)
        runs = {shard: read_run_record(client, f"job:{shard}")["open"][0] for shard in shards}
        return [shard for shard, run in runs.items() if run["renewed"] > get_past_epoch_ms(60)]

    assert wait_until(lambda: len(renewed_shards := get_renewed_shards()) > 1 and renewed_shards) == shards[2:]
    exporter.process.terminate()
    assert exporter.process.wait(30) == 0
    assert "Traceback" not in exporter.log.read_text()


@pytest.mark.parametrize(
    ("field_ages", "is_renewed"),
    [
        ({"renewed": 40}, True),
        ({"renewed": 20}, False),  # a dead host's connection may not have closed yet
        ({"renewed": 40, "heard": 3500}, True),
        ({"renewed": 40, "heard": 3700}, False),
    ],
)
def test_keepalive_renews_lease_from_35_seconds_to_one_hour_idle(
    submit_report, read_job_record, client, field_ages, is_renewed
):
    run = {"id": f"{1:016x}", "start": get_past_epoch_ms(9999)}
    run |= {key: get_past_epoch_ms(age) for key, age in field_ages.items()}
    client.set(RECORD_KEY, json.dumps({"format": 1, "start": run["start"], "open": [run]}))
    submit_report("alive", 1)
    assert (read_job_record()["open"][0]["renewed"] > run["renewed"]) == is_renewed


def test_keepalive_report_opens_no_run(submit_report, read_job_record):
    submit_report("alive", 1)
    assert read_job_record() == {}


def test_keepalive_connects_to_sentinel_primary(stack, tmp_path):
    url, [primary, *_] = start_sentinel(stack, tmp_path)
    with Monitor(url).run("job"), create_admin_client(primary) as client:
        [run] = wait_until(lambda: read_run_record(client, "job").get("open"))
        connection_name = f"jobwatch-reporter-{run['id'][:8]}"
        wait_until(lambda: connection_name in [client_info["name"] for client_info in client.client_list()])
