"""How the job page, `runs`, `status` and the API present outcomes, durations, output and cut lists."""

import json
import time

import pytest
from playwright.sync_api import expect

from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.storage.action_log import add_actions
from tests.support.web_harness import build_hourly_job, start_web_harness

HOUR = 3600
JOBS = [
    *map(build_hourly_job, ["week", "mixed", "silent", "lost"]),
    build_hourly_job("slow", timeout="1h"),
    build_hourly_job("acked", shards=2),
]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with start_web_harness(tmp_path_factory.mktemp("harness"), {"jobs": JOBS}) as harness:
        for index in range(230):
            harness.report_run("week", "failure" if index in (3, 9) else "success", (229 - index) * HOUR + 60)
        for hours, event in (3, "success"), (2, "skipped"), (1.01, "retry"), (1, "success"):
            harness.report_run("mixed", event, hours * HOUR - 600, duration=10 if event == "success" else 1)
        harness.report_run("silent", "success", HOUR, output="all is well")
        harness.report_run("silent", "failure", 60, exit_status=1)
        harness.report_run("lost", "success", HOUR, duration=10)
        harness.simulate_killed_wrapper("lost", 900, lifetime=500)
        harness.report_run("slow", "success", 3650, duration=3640)
        acks = [OperatorAction("ack", time.time() - age, "ana", "acked") for age in range(100, 152)]
        add_actions(harness.connection, acks)
        yield harness


def test_page_shows_200_fire_times_and_sets_older_failures_apart(page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.open("/job?name=week")
    expect(page.locator(".timeline a.success")).to_have_count(200)
    expect(page.locator(".statistics dd").first).to_have_text("100% 200 of 200 fire times")
    expected_rows = ["Succeeded", "Older runs are not kept", "Failed", "Any runs in between are not kept", "Failed"]
    expect(page.locator(".runs tbody:nth-of-type(n + 200)")).to_contain_text(expected_rows)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_api_and_runs_command_mark_dropped_runs(harness):
    runs = harness.fetch_json("/api/v1/runs?job=week")
    assert [run["omitted_before"] for run in runs] == [None] * 199 + ["runs"] * 3
    assert json.loads(harness.run_cli("runs", "week", "--json").stdout) == runs
    assert "older runs are not kept" in harness.run_cli("runs", "week").stdout.splitlines()[201]
    assert "not kept" not in harness.run_cli("runs", "week", "--since", "1d").stdout


def test_skip_and_retry_have_own_labels(page, harness):
    page.open("/job?name=mixed")
    expect(page.locator(".runs .badge")).to_contain_text(["Succeeded", "To be retried", "Skipped", "Succeeded"])
    expect(page.locator(".statistics dd")).to_have_text(["100% 2 of 2 fire times", "10 s", "10 s"])
    outcomes = [run["outcome"] for run in harness.fetch_json("/api/v1/runs?job=mixed")]
    assert outcomes == ["success", "retry", "skipped", "success"]


def test_failure_without_output_says_so_and_leaves_older_output_closed(page, harness, login_url):
    page.goto(f"{login_url}/job?name=silent")
    expect(page.locator(".runs tbody").first).to_contain_text(
        "No output was kept. To keep it, use jobwatch run --keep-output"
    )
    expect(page.get_by_text("all is well")).to_be_hidden()
    text = harness.run_cli("runs", "silent").stdout
    assert text.index("No output was kept for the run") < text.index("--keep-output") < text.index("all is well")


def test_expired_lease_has_no_duration(page, harness):
    page.open("/job?name=lost")
    expect(page.locator(".statistics dd")).to_have_text(["50% 1 of 2 fire times", "10 s", "10 s"])
    expect(page.locator(".chart rect")).to_have_count(1)
    run = harness.fetch_json("/api/v1/runs?job=lost")[0]
    assert (run["outcome"], run["duration_seconds"]) == ("killed", None)
    assert run["last_renewal_timestamp_seconds"] == pytest.approx(run["start_timestamp_seconds"] + 500, abs=0.01)


def test_duration_just_over_limit_reads_differently(page, harness):
    page.open("/job?name=slow")
    expect(page.locator(".runs td.duration")).to_have_text("1 h 40 s")
    expect(page.locator(".current-state")).to_contain_text("took 1 h 40 s, limit 1 h")
    page.open("/?q=slow")
    expect(page.locator("td.duration")).to_have_text("1 h 40 s of 1 h")
    for command in "runs", "status":
        assert "  1 h 40 s  " in harness.run_cli(command, "slow").stdout


def test_cut_of_actions_is_marked(page, harness):
    for query, omitted_count in ("", 42), ("&shard=0", 2):
        page.open(f"/job?name=acked{query}")
        expect(page.locator(".omission")).to_contain_text(f"pauses are not listed ({omitted_count} more)")
    assert "pauses are not listed (2 more)" in harness.run_cli("runs", "acked").stdout.splitlines()[-1]
