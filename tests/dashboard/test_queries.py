"""Every query of the dashboard, in a real Prometheus that has the shipped rules."""

import time
from contextlib import ExitStack

import pytest

from jobwatch_exporter.demo.server_process import find_free_port
from jobwatch_exporter.demo.servers import start_prometheus
from scripts.dashboard.queries import (
    INFINITY_SENTINEL,
    MAX_HISTORY_ROWS,
    MAX_TABLE_ROWS,
    STATE_RANKS,
    UNKNOWN,
    ExporterHealth,
)
from scripts.dashboard.query_client import DashboardClient
from tests.alerts.scenario import EXPORTER_HEALTHY, EXTERNAL_URL, NODE_DOWN, REDIS_DOWN
from tests.dashboard.fake_exporters import (
    BULK_SHARD_COUNT,
    LAST_RUN_TIMESTAMP,
    METRICS_BY_SHARD,
    PAUSE_CAUSE,
    start_fake_exporter,
)
from tests.support.helpers import wait_until

COUNT_PANELS = ["Healthy", "Down", "Overrunning", "Failing", "Invalid"]
PROBLEM_SHARD_RANKS = {
    "garbled": STATE_RANKS["invalid"],
    "sync 1=Shanghai (B)": STATE_RANKS["down"],
    "hung": STATE_RANKS["timeout"],
    "slow": STATE_RANKS["timeout"],
    "moving": STATE_RANKS["paused"],
    "failing": STATE_RANKS["failed"],
    "retired": STATE_RANKS["never_reported"],
    "unsure": STATE_RANKS["unconfirmed"],
}


@pytest.fixture(scope="module")
def exporter_addresses():
    """Start the fake exporters, and yield their addresses by role, for use as the `instance` variable."""
    readable_shards = {key: METRICS_BY_SHARD[key] for key in [("once", ""), ("failing", "")]}
    with ExitStack() as stack:
        yield {"dead": f"127.0.0.1:{find_free_port()}"} | {
            role: stack.enter_context(start_fake_exporter(*exporter_arguments))
            for role, exporter_arguments in {
                "first": (EXPORTER_HEALTHY, METRICS_BY_SHARD),
                "second": (EXPORTER_HEALTHY, METRICS_BY_SHARD),
                "no redis": (REDIS_DOWN, {}),
                "node down": (NODE_DOWN, readable_shards),
                "full": (EXPORTER_HEALTHY | {"jobwatch_redis_writable": 0}, {}),
            }.items()
        }


@pytest.fixture(scope="module")
def dashboard(exporter_addresses, tmp_path_factory):
    with start_prometheus(tmp_path_factory.mktemp("prometheus"), exporter_addresses.values()) as server:
        dashboard_client = DashboardClient(server.address, range_seconds=2, step_seconds=1)
        wait_until(
            lambda: len(dashboard_client.query_series("count_over_time(up[1m]) >= 5")) == len(exporter_addresses)
        )
        yield dashboard_client


@pytest.fixture
def replica_addresses(exporter_addresses):
    return [exporter_addresses["first"], exporter_addresses["second"]]


def format_shard_name(series):
    return f"{series['metric']['job_name']} {series['metric'].get('shard', '')}".strip()


def get_latest_value(series):
    return float((series.get("value") or series["values"][-1])[1])


def query_values(dashboard, titles, **selections):
    return [
        get_latest_value(series)
        for title in titles
        for results in dashboard.query_panel(title, **selections)
        for series in results
    ]


def query_values_by_shard(dashboard, title, **selections):
    (results,) = dashboard.query_panel(title, **selections)
    return {format_shard_name(series): get_latest_value(series) for series in results}


def query_table_rows(dashboard, **selections):
    rows = {}
    for cell in dashboard.query_panel("Shards, worst first", **selections)[0]:
        row = rows.setdefault(format_shard_name(cell), {"State": int(cell["metric"]["State"])})
        row[cell["metric"]["column"]] = get_latest_value(cell)
    return rows


def test_shards_are_counted_once_across_replicas(dashboard):
    values = query_values(dashboard, ["Monitor", *COUNT_PANELS])
    assert values == [ExporterHealth.HEALTHY, BULK_SHARD_COUNT + 2, 1, 2, 2, 1]


def test_problem_counts_are_zero_when_exporter_is_healthy(dashboard):
    assert query_values(dashboard, COUNT_PANELS, job_name=["bulk"]) == [BULK_SHARD_COUNT, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("role", "expected_health", "expected_counts"),
    [
        ("dead", ExporterHealth.EXPORTER_DOWN, [UNKNOWN] * 5),
        ("no redis", ExporterHealth.REDIS_DOWN, [UNKNOWN] * 5),
        ("node down", ExporterHealth.INCOMPLETE, [UNKNOWN, UNKNOWN, UNKNOWN, 1, UNKNOWN]),
        ("full", ExporterHealth.REDIS_UNWRITABLE, [0] * 5),
    ],
)
def test_degraded_exporter_is_not_shown_as_healthy(
    dashboard, exporter_addresses, role, expected_health, expected_counts
):
    values = query_values(dashboard, ["Monitor", *COUNT_PANELS], instance=[exporter_addresses[role]])
    assert values == [expected_health, *expected_counts]


def test_scrape_job_without_series_shows_exporter_down(dashboard):
    assert query_values(dashboard, ["Monitor", "Down"], job=["gone"]) == [ExporterHealth.EXPORTER_DOWN, UNKNOWN]


def test_table_is_limited_and_includes_every_problem(dashboard):
    rows = query_table_rows(dashboard)
    assert len(rows) == MAX_TABLE_ROWS
    assert {shard: row["State"] for shard, row in rows.items() if row["State"]} == PROBLEM_SHARD_RANKS


def test_table_row_has_last_run_next_due_and_duration(dashboard):
    assert query_table_rows(dashboard, shard=["0=Beijing"]) == {
        "sync 0=Beijing": {
            "State": STATE_RANKS["ok"],
            "Last run": 1000 * LAST_RUN_TIMESTAMP,
            # 60 s interval - 10 s since the last start - 4 s start delay, minus about 1 s since the scrape.
            "Next due": pytest.approx(1000 * (time.time() + 46 - 1), abs=2500),
            "Last duration": 15,
            "Limit": 30,
            "Limit used": 0.5,
        }
    }


def test_table_handles_open_unbounded_unreported_and_invalid_shards(dashboard):
    rows = query_table_rows(dashboard, job_name=["hung", "slow", "once", "retired", "garbled"])
    assert (rows["hung"]["Running for"], rows["hung"]["Limit used"]) == (120, 2)
    assert (rows["slow"]["Running for"], rows["slow"]["Limit used"]) == (6, 0.1)
    assert rows["once"] == {"State": STATE_RANKS["ok"], "Next due": INFINITY_SENTINEL, "Limit": INFINITY_SENTINEL}
    assert rows["retired"]["Last run"] == 0
    assert rows["retired"]["Next due"] == pytest.approx(1000 * (time.time() - 300), abs=5000)
    assert rows["garbled"] == {"State": STATE_RANKS["invalid"], "Last run": UNKNOWN}


def test_table_row_has_cause_and_external_url(dashboard):
    [cells] = dashboard.query_panel("Shards, worst first", job_name=["sync"])
    assert {(cell["metric"].get("cause"), cell["metric"]["external_url"]) for cell in cells} == {
        (None, EXTERNAL_URL),
        ("due 02:00", EXTERNAL_URL),
    }


def test_problem_shard_outside_top_shards_appears_in_table(dashboard):
    rows = query_table_rows(dashboard, listed_job=["once"])
    assert {shard: row["State"] for shard, row in rows.items()} == PROBLEM_SHARD_RANKS | {"once": STATE_RANKS["ok"]}


def test_paused_shard_is_listed_once_with_cause(dashboard):
    [[row]] = dashboard.query_panel("Paused or acknowledged")
    assert (format_shard_name(row), row["metric"]["cause"]) == ("moving", PAUSE_CAUSE)


def test_timeline_is_limited_and_matches_table(dashboard):
    states = query_values_by_shard(dashboard, "State")
    assert len(states) == MAX_HISTORY_ROWS
    assert {shard: state for shard, state in states.items() if state} == PROBLEM_SHARD_RANKS


def test_history_selects_limited_shards_including_problems(dashboard):
    charted_shards = dashboard.get_variable_options("charted_shard")
    assert len(charted_shards) <= MAX_HISTORY_ROWS
    assert "1=Shanghai (B)" in charted_shards


def test_lateness_is_ratio_of_grace(dashboard):
    assert query_values_by_shard(dashboard, "Lateness against grace", job_name=["sync", "once"]) == {
        "sync 0=Beijing": 0,
        "sync 1=Shanghai (B)": 300 / 180,
        "once": 0,
    }


def test_duration_ratio_is_max_of_open_and_last_run(dashboard):
    ratios = query_values_by_shard(dashboard, "Duration against limit")
    assert ratios == {"sync 0=Beijing": 0.5, "hung": 2, "slow": 1.5}


def test_tasks_are_counted_once_across_replicas(dashboard):
    assert query_values(dashboard, ["Open tasks", "Stuck tasks", "Time since last poll"]) == [40, 3, 1, 2]
    assert query_values(dashboard, ["Resends"]) == [pytest.approx(60, rel=0.5)]


def test_health_panel_shows_worst_instance(dashboard, replica_addresses):
    assert query_values(dashboard, ["Health"], instance=replica_addresses) == [1] * 7
    assert query_values(dashboard, ["Health"]) == [0, 0, 0, 0, 0, 1, 1]


def test_resource_usage_is_shown_per_instance(dashboard, replica_addresses):
    resource_usage = query_values(dashboard, ["Scrape duration", "Memory"], instance=replica_addresses)
    assert resource_usage == [0.25, 0.25, 5e7, 5e7]


def test_variable_options_match_scraped_labels(dashboard, exporter_addresses):
    assert dashboard.get_variable_options("job") == ["jobwatch"]
    reachable_addresses = set(exporter_addresses.values()) - {exporter_addresses["dead"]}
    assert set(dashboard.get_variable_options("instance")) == reachable_addresses
    assert set(dashboard.get_variable_options("job_name")) == {name for name, _ in METRICS_BY_SHARD}
    assert dashboard.get_variable_options("shard", job_name=["sync"]) == ["0=Beijing", "1=Shanghai (B)"]


def test_shard_name_with_regex_characters_is_selectable(dashboard):
    assert list(query_table_rows(dashboard, shard=["1=Shanghai (B)"])) == ["sync 1=Shanghai (B)"]
