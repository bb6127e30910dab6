"""The pages with a real supervisor and a real ZooKeeper."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing

import pytest
from playwright.sync_api import expect

from jobwatch_exporter.demo.server_process import find_free_port
from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND
from jobwatch_exporter.storage.reports import send_reports
from tests.support.elasticjob_namespace import ElasticJobNamespace
from tests.support.helpers import wait_until
from tests.support.web_harness import build_hourly_job, start_web_harness
from tests.support.zookeeper import start_zookeeper


def build_pipeline_config(name, directory, table="task", **settings):
    return {
        "name": name,
        "database": f"sqlite:///{directory}/tasks.db",
        "query": f"SELECT id, stage FROM {table}",
        "item_budget": "1ms",
        "grace": 0,
        "poll": "1s",
        **settings,
    }


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    directory = tmp_path_factory.mktemp("harness")
    database = sqlite3.connect(directory / "tasks.db", isolation_level=None)
    database.execute("CREATE TABLE task (id, stage)")
    resend = {
        "message": "SELECT stage, 'topic' AS topic, 'text' AS payload FROM task WHERE id = :id",
        "redis_stream": {"url": f"redis://127.0.0.1:{find_free_port()}"},
    }
    pipelines = [
        build_pipeline_config("orders", directory, resend=resend),
        build_pipeline_config("few", directory, table="task WHERE rowid <= 9"),
        build_pipeline_config("unread", directory, table="missing"),
    ]
    with closing(database), start_zookeeper(directory) as zookeeper:
        registry = ElasticJobNamespace(zookeeper)
        registry.put_job("silent", cron="* * * * * ?")
        registry.put_node("/silent/sharding/1/disabled")
        registry.put_job("observed", monitorExecution=True)
        registry.put_node("/observed/instances/one")
        registry.put_job("bad-cron", cron="every day")
        config = json.loads(registry.build_config()) | {"pipelines": pipelines}
        config |= {"defaults": {"grace": 0}, "jobs": [build_hourly_job("down")]}
        with closing(registry.client), start_web_harness(directory, config) as harness:
            registry.client.stop()
            harness.zookeeper, harness.source = zookeeper, registry.source_name
            harness.set_last_run("down", 9000)
            command = [*JOBWATCH_COMMAND, "supervise", f"--config={harness.config_path}"]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as supervisor:
                try:
                    # Insert after the first poll: tasks that predate it do not count towards a stalled stage.
                    wait_until(lambda: harness.fetch_path("/")[1].count(b"No open tasks") == 2, 60)
                    tasks = ",".join(f"('t{index}', 'pack')" for index in range(120))
                    database.execute(f"INSERT INTO task VALUES {tasks}")
                    yield harness
                finally:
                    supervisor.kill()


def open_page_when_ready(page, harness, path, *expected_texts):
    wait_until(lambda: all(text in harness.fetch_path(path)[1].decode() for text in expected_texts))
    page.open(path)


def get_pipeline_card(page, name):
    return page.locator(".tasks", has=page.get_by_role("heading", name=name))


def test_stalled_stage_and_failed_resend_show_badges(page, harness):
    open_page_when_ready(page, harness, "/", "Stalled", "Resend failed")
    expect(get_pipeline_card(page, "few").locator(".stages")).to_contain_text("pack ▼ Stalled")
    expect(get_pipeline_card(page, "orders")).to_contain_text("Resend failed redis_stream: ")


def test_down_job_stays_in_viewport_with_stuck_pipelines(page, harness):
    open_page_when_ready(page, harness, "/", "120 stuck tasks", "9 stuck tasks")
    page.set_viewport_size({"width": 1200, "height": 600})
    expect(page.locator("[data-state=down]")).to_be_in_viewport()
    page.get_by_role("link", name="orders, few, unread").click()
    expect(get_pipeline_card(page, "orders")).to_be_in_viewport()


def test_stuck_tasks_show_delay_and_truncation_notice(page, harness):
    open_page_when_ready(page, harness, "/?q=orders", "120 stuck tasks")
    page.get_by_text("120 stuck tasks").click()
    expect(page.locator("[data-label='Late by']:visible")).to_have_text([re.compile(r"\d")] * 100)
    expect(page.get_by_text("Only the worst 100 are listed")).to_be_visible()


def test_search_matches_stuck_task(page, harness):
    open_page_when_ready(page, harness, "/?q=few+t7", "1 stuck task")
    expect(page.locator(".tasks td.name:visible")).to_contain_text(["t7"])


def test_unpolled_pipeline_is_not_shown_as_empty(page, harness):
    open_page_when_ready(page, harness, "/?q=unread", "Poll failed")
    expect(get_pipeline_card(page, "unread")).to_contain_text("Nothing is known of its tasks")
    expect(page.locator("main")).not_to_contain_text("No open tasks")


def test_elasticjob_states_and_problems_are_shown(page, harness):
    open_page_when_ready(page, harness, "/?q=silent", 'data-state="never_reported"')
    expect(page.locator(".jobs .badge")).to_contain_text(["Never reported", "Disabled"])
    expect(page.locator("tr.job")).to_contain_text(f"Asia/Tokyo · from {harness.source}")
    expect(page.locator(".notice", has_text=f"bad-cron in {harness.source}")).to_be_visible()


def test_reporting_examples_are_shown_only_for_unobserved_jobs(harness):
    wait_until(lambda: b"need not report" in harness.fetch_path("/job?name=observed")[1])
    pages = [harness.fetch_path(f"/job?name={name}")[1] for name in ("observed", "silent")]
    assert [b"How to report to it" in page for page in pages] == [False, True]


def test_unclaimed_reporter_shows_notice(page, harness):
    send_reports(harness.connection, [], reporters_to_register=[("unclaimed", "")])
    open_page_when_ready(page, harness, "/", "unclaimed")
    expect(page.locator(".notice", has_text="Reporting, but not watched: unclaimed")).to_be_visible()


def test_unreachable_source_shows_notice_and_keeps_jobs(page, harness):
    harness.zookeeper.kill()
    open_page_when_ready(page, harness, "/?q=silent", "is unreachable")
    expect(page.locator(".notice", has_text=f"{harness.source} is unreachable")).to_be_visible()
    expect(page.locator("h3")).to_have_text(["silent"])
