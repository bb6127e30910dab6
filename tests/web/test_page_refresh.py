"""The automatic refresh of an open page."""

import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.faults import exhaust_redis_memory
from tests.support.helpers import wait_until
from tests.support.web_harness import build_hourly_job, start_web_harness

JOBS = [
    build_hourly_job("fine"),
    build_hourly_job("failing"),
    build_hourly_job("wide", shards=20),
    build_hourly_job("other"),
]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with start_web_harness(tmp_path_factory.mktemp("harness"), {"jobs": JOBS}) as harness:
        harness.report_run("fine", "success", 60)
        harness.report_run("failing", "failure", 60, exit_status=3, output="disk full")
        for shard in range(20):
            harness.set_last_run(f"wide:{shard}", 9000)
        yield harness


def refresh_until_text(page, locator, text):
    wait_until(lambda: page.evaluate("refreshPage()") or text in " ".join(locator.all_inner_texts()))


def test_page_refreshes_automatically(browser_tab, harness):
    with browser_tab.context.browser.new_context() as context:
        page = context.new_page()
        page.clock.install()
        page.goto(f"{harness.url}/job?name=fine")
        harness.report_run("fine", "success", 30, host="db2")
        wait_until(lambda: b"db2" in harness.fetch_path("/job?name=fine")[1])
        page.clock.run_for(15_000)
        expect(page.locator(".runs")).to_contain_text("on db2")


def test_refresh_preserves_selection_focus_and_search_input(page, harness):
    page.open("/")
    page.get_by_label("Search").fill("half a wo")
    page.get_by_role("link", name="All 20 shards").focus()  # the job's heading links to the same URL
    reason = page.locator("[data-state=failed] .reason")
    reason.evaluate("cell => getSelection().selectAllChildren(cell)")
    harness.set_last_run("other", 9000)  # moves that job from below these rows to above them
    refresh_until_text(page, page.locator("h1"), "2 jobs")
    assert page.locator("h3").all_inner_texts() == ["other", "wide", "failing", "fine"]
    assert page.evaluate("getSelection().toString()") == reason.inner_text()
    expect(page.get_by_role("link", name="All 20 shards")).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("half a wo")


def test_recovered_shard_is_announced_and_removed_from_list(page, harness):
    page.open("/?state=down")
    expect(page.get_by_role("link", name="3", exact=True)).to_have_count(1)
    harness.set_last_run("wide:3", 0)
    refresh_until_text(page, page.locator("#changes"), "wide, shard 3, is now healthy.")
    expect(page.locator("#changes p")).to_have_count(1)
    expect(page.get_by_role("link", name="3", exact=True)).to_have_count(0)


def test_refresh_adds_runs_and_keeps_output_collapsed(page, harness, login_url):
    page.goto(f"{login_url}/job?name=failing")
    page.get_by_text("Output", exact=True).click()
    harness.report_run("failing", "failure", 5, exit_status=4)
    refresh_until_text(page, page.locator(".runs"), "exit 4")
    expect(page.locator(".runs .reason")).to_have_text(["exit 4", "exit 3"])
    expect(page.get_by_text("disk full")).to_be_hidden()


@pytest.mark.parametrize("path", ["/?q=fine", "/job?name=fine"])
def test_state_is_unknown_while_redis_rejects_writes(page, harness, path):
    page.open(path)
    with exhaust_redis_memory(harness.redis, harness.client):
        refresh_until_text(page, page.locator(".state-badge"), "Unknown")
        expect(page).to_have_title(re.compile("^Nothing is known"))
        expect(page.locator(".state-ok")).to_have_count(0)
        assert harness.fetch_json("/api/v1/shards?job=fine")[0]["state"] == "unknown"
    refresh_until_text(page, page.locator(".state-badge"), "Healthy")


def test_failed_reload_shows_notice(page, harness):
    page.open("/")
    valid_config = harness.config_path.read_text()
    harness.config_path.write_text("jobs: nonsense")
    harness.exporter.process.send_signal(signal.SIGHUP)
    refresh_until_text(page, page.locator(".notice"), "The last reload failed")
    harness.config_path.write_text(valid_config)


def test_redis_auth_error_is_shown_as_cause(page, harness):
    page.open("/")
    harness.client.config_set("requirepass", "secret")
    try:
        harness.client.client_kill_filter(_type="normal", skipme=True)
        refresh_until_text(page, page.locator(".notice"), "Authentication required")
        expect(page.locator("h1")).to_have_text("Nothing is known: Redis cannot be read")
        expect(page.locator(".state-badge")).to_have_count(0)
        assert harness.fetch_path("/api/v1/shards")[0] == 503
    finally:
        harness.client.config_set("requirepass", "")
    refresh_until_text(page, page.locator("h3"), "fine")


def test_state_is_unknown_while_exporter_is_down(page, harness):
    page.open("/?q=fine")
    healthy_elements = page.locator(".state-ok:visible")
    expect(healthy_elements).to_have_count(2)
    harness.exporter.kill()
    refresh_until_text(page, page.locator("h1"), "Nothing is known: the exporter does not respond")
    expect(page).to_have_title(re.compile("^Nothing is known"))
    expect(healthy_elements).to_have_count(0)
    harness.exporter.start()
    refresh_until_text(page, page.locator("h1"), "attention")
    expect(healthy_elements).to_have_count(2)
