"""Helpers that many tests share."""

import json
import os
import re
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND

ROOT = Path(__file__).parents[2]
_NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition still returned {result!r} after {timeout} s"
        time.sleep(0.05)
    return result


def suspend_process(server):
    stop_child(server.process)


def stop_child(process):
    """Stop the child `process`, and wait until all its threads have stopped, since SIGSTOP is asynchronous."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)


def resume_process(server):
    server.process.send_signal(signal.SIGCONT)


def run_jobwatch(*arguments, **options):
    """Run `jobwatch` in a subprocess, and return the CompletedProcess."""
    command = [*JOBWATCH_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, **{"text": True, "timeout": 90} | options)


def fetch_url(url, *, method="GET", data=None, headers=None, timeout=20):
    """Return (status, body), even for an error status."""
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        response = _NO_PROXY_OPENER.open(request, timeout=timeout)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


class ParsedMetrics:
    """The samples of one scrape, parsed by prometheus_client."""

    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def get_samples(self, name, **labels):
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def __call__(self, name, job_name=None, **labels):
        """Return the value of the only matching series, or None if there is none."""
        samples = self.get_samples(name, **labels, **({"job_name": job_name} if job_name else {}))
        assert len(samples) <= 1, samples
        return samples[0].value if samples else None

    def is_down(self, job_name, **labels):
        """Return whether the shard's gauges show that it is later than its grace period."""
        names = "seconds_since_last_run", "interval_seconds", "last_start_delay_seconds", "grace_seconds"
        seconds_since_run, interval, delay, grace = (self(f"job_{name}", job_name, **labels) for name in names)
        return seconds_since_run - interval + delay > grace


def scrape_metrics(exporter):
    status, body = fetch_url(f"http://{exporter.address}/metrics")
    assert status == 200
    return ParsedMetrics(body.decode())


def get_past_epoch_ms(seconds):
    """Return the time `seconds` ago in epoch milliseconds, the format of the plain start key."""
    return round((time.time() - seconds) * 1000)


def read_run_record(client, suffix):
    return json.loads(client.get(f"jobwatch:{{JobDownException:{suffix}}}") or "{}")


def get_acl_denials(client):
    """Return the ACL log's entries, except for CLIENT SETINFO, whose failure redis-py ignores."""
    return [entry for entry in client.acl_log() if entry["object"] != "client|setinfo"]


def get_status_json(config, *options):
    """Return the rows of `jobwatch status --json`, keyed by (job name, shard)."""
    result = run_jobwatch("status", "--config", config, "--json", *options)
    assert result.stdout, result.stderr
    return {(row["job_name"], row["shard"]): row for row in json.loads(result.stdout)}


def read_doc_page(page):
    return (ROOT / "docs" / f"{page}.md").read_text()


def get_acl_rules(*roles):
    """Return the combined minimal ACL rules of `roles`, as the manual documents them."""
    rules_by_role = dict(re.findall(r"(?m)^\| ([\w ]+) \| `([~+%].*)` \|$", read_doc_page("operations")))
    rules_by_role["supervisor"] = re.search(r"supervise` \| `(.*?)`", read_doc_page("tasks"))[1]
    return [rule for role in roles for rule in rules_by_role[role].replace("\\|", "|").split()]


def get_doc_code_block(page, heading):
    """Return the first code block after `heading` in the manual's `page`."""
    return re.search(rf"(?sm)^#+ {heading}\n.*?^```\w*\n(.*?)^```", read_doc_page(page))[1]
