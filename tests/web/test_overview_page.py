"""The list of jobs, in a browser."""

import os
import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from tests.support.helpers import run_jobwatch, wait_until
from tests.support.web_harness import HTML_INJECTION, build_hourly_job, start_web_harness

JOBS = [
    *map(build_hourly_job, ("exit-3", "killed-command", "killed-wrapper", "rerun")),
    build_hourly_job("flaky", failure_threshold=3),
    build_hourly_job("aaa-healthy", labels={"team": "data"}),
    build_hourly_job("slow", timeout="1m", labels={"team": "database"}),
    build_hourly_job("big-import", shards=1000, labels={"rack": "r7"}),
    build_hourly_job("order-sync", shards="0=Beijing,1=Shanghai"),
    build_hourly_job("twenty", shards=30),
    build_hourly_job(HTML_INJECTION, shards=[HTML_INJECTION, "x" * 200]),
    build_hourly_job("zzz-off", disabled=True),
    {"name": "newcomer", "every": "1ms", "grace": 0},
    *(build_hourly_job(f"filler-{index:02}") for index in range(60)),
]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with start_web_harness(tmp_path_factory.mktemp("harness"), {"jobs": JOBS}) as harness:
        environment = os.environ | {"JOBWATCH_REDIS_URL": harness.redis_url}
        run_jobwatch("run", "exit-3", "--", "sh", "-c", "exit 3", env=environment)
        run_jobwatch("run", "killed-command", "--", "sh", "-c", "kill -9 $$", env=environment)
        harness.report_run("killed-wrapper", "success", 2000, duration=77)
        harness.simulate_killed_wrapper("killed-wrapper", 900, lifetime=60)
        harness.report_run("rerun", "failure", 600, exit_status=1)
        harness.report_run("rerun", "start", 300, duration=None)
        harness.report_run("flaky", "failure", 600)
        harness.report_run("flaky", "failure", 300)
        harness.report_run("aaa-healthy", "success", 1000, duration=900)
        harness.report_run("slow", "success", 600, duration=90)
        for shard in range(10, 30):
            harness.set_last_run(f"twenty:{shard}", 3600 + 845)
        wait_until(lambda: harness.fetch_json("/api/v1/shards?job=twenty&state=down"))
        yield harness


def open_job_row(page, name):
    page.open(f"/?q={name}")
    return page.locator("[data-state]")


def submit_search(page, search_text):
    page.get_by_label("Search").fill(search_text)
    with page.expect_navigation():
        page.get_by_role("button", name="Show").click()


def test_overview_lists_problems_first_with_reasons_and_bars(page):
    page.open("/")
    assert page.locator("h3").all_inner_texts()[:3] == ["newcomer", "twenty", "slow"]
    expect(page.locator("[data-state=down]").nth(1)).to_contain_text(re.compile("due .* min late"))
    expect(page.locator("[data-state=timeout]")).to_contain_text("took 1 min 30 s, limit 1 min")
    expect(page.locator("[data-state=timeout] .bar")).to_have_accessible_name("150% of the limit")


def test_overview_loads_no_subresources_and_escapes_names(page):
    requests, console_messages = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.open("/")
    expect(page.get_by_role("link", name=HTML_INJECTION)).to_have_count(2)
    assert (page.locator("img").count(), requests, console_messages) == (0, [page.url], [])


def test_row_shows_exit_status_or_signal(page):
    expect(open_job_row(page, "exit-3")).to_contain_text("failed: exit 3 on ")
    expect(open_job_row(page, "killed-command")).to_contain_text(re.compile(r"killed by SIGKILL.* at \d"))


def test_killed_wrapper_shows_last_activity_without_stale_duration(page):
    row = open_job_row(page, "killed-wrapper")
    expect(row).to_contain_text(re.compile(r"killed on db1, last seen at \d"))
    expect(row.locator(".duration")).to_be_empty()


def test_rerun_shows_failing_and_running_badges(page):
    expect(open_job_row(page, "rerun").locator(".badge")).to_contain_text(["Failing", "Running"])


def test_failure_count_below_threshold_is_shown(page):
    expect(open_job_row(page, "flaky").locator(".badge")).to_contain_text(["Healthy", "2 of 3 failures"])


@pytest.mark.parametrize(
    ("search_text", "expected_names"),
    [
        ("team=data", ["aaa-healthy"]),
        ('team="data"', ["aaa-healthy"]),
        ("big-import 7", ["big-import", "7"]),
        ("order-sync:1=Shanghai", ["order-sync", "1=Shanghai"]),
    ],
)
def test_search_matches_labels_and_shards_exactly(page, search_text, expected_names):
    page.open(f"/?q={quote(search_text)}")
    expect(page.locator("main a")).to_have_text(expected_names)


def test_filter_on_job_page_keeps_job(page):
    page.open("/job?name=twenty")
    page.get_by_label("State", exact=True).select_option("down")
    submit_search(page, "12")
    expect(page.locator("h1")).to_have_text("twenty")
    expect(page.locator("a.shard")).to_have_text(["12"])


def test_back_navigation_restores_filter_inputs(page):
    page.open("/?q=slow")
    page.get_by_label("State", exact=True).select_option("failed")
    submit_search(page, "rerun")
    page.go_back()
    expect(page.locator("h3")).to_have_text(["slow"])
    expect(page.get_by_label("Search")).to_have_value("slow")
    expect(page.get_by_label("State", exact=True)).to_have_value("")


def test_state_tile_count_matches_filtered_list(page):
    page.open("/?q=killed")
    expect(page.locator(".state-counts a")).to_have_text(["2✕ Failing"])
    page.locator(".state-counts a").click()
    expect(page.locator("[aria-current]")).to_contain_text("Failing")
    expect(page.locator("h3")).to_have_count(2)


def test_all_jobs_link_restores_search(page):
    page.open("/?q=twenty&state=down")
    page.get_by_role("link", name="twenty").click()
    submit_search(page, "11")
    page.locator("a.shard").click()
    page.get_by_role("link", name="All jobs").click()
    expect(page.get_by_label("Search")).to_have_value("twenty")
    expect(page.get_by_label("State", exact=True)).to_have_value("down")


def test_never_reported_filter_includes_down_shard(page):
    page.open("/")
    page.get_by_role("link", name="1 Never reported").click()
    expect(page.locator("[data-state]")).to_have_text([re.compile("newcomer.*never reported", re.S)])


def test_hidden_shards_are_counted_by_state(page):
    page.open("/?q=twenty")
    expect(page.locator(".more .badge")).to_have_text(["12 Down", "10 Waiting"])
    page.get_by_role("link", name="12 Down").click()
    expect(page.locator("[data-state=down]")).to_have_count(20)


def test_unsharded_jobs_are_not_labeled_as_shards(page):
    page.open("/?q=exit-3")
    expect(page.locator("h1")).to_have_text("6 jobs and 20 shards need attention")
    expect(page.locator("main")).not_to_contain_text(re.compile("shard", re.I))


def test_overview_fits_mobile_viewport_with_large_tap_targets(page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.open("/")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    box = (link := page.get_by_role("link", name="Next")).bounding_box()
    assert min(box["width"], box["height"]) >= 44
    link.click()
    expect(page.locator("h3").last).to_have_text("zzz-off")


def test_invalid_page_is_clamped_and_invalid_state_ignored(page):
    page.open("/?page=999999&state=bogus")
    expect(page.locator(".pagination")).to_contain_text("Page 2 of 2")


def test_overview_respects_preferred_color_scheme(page):
    page.open("/?q=slow")
    for scheme, expected_color in ("dark", "rgb(17, 20, 24)"), ("light", "rgb(245, 246, 248)"):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", expected_color)


@pytest.mark.parametrize("query", ["job=twenty", "job=missing", "name=twenty", "job=twenty&shard=12"])
def test_overview_ignores_job_and_shard_parameters(page, harness, query):
    path = f"/?{query}&state=down"
    assert (page.open(path).status, page.url) == (200, harness.url + path)
    expect(page.locator("h3")).to_have_text(["newcomer", "twenty"])
    expect(page.get_by_role("link", name="All jobs")).to_have_count(0)
    expect(page.locator("[aria-current]")).to_have_attribute("href", "./")
