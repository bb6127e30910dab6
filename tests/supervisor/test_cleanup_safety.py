"""Cleanup never deletes a live worker's work, and abandoned orders are never resent."""

from contextlib import suppress

import pytest
from sqlalchemy import text

from jobwatch_exporter.sql.errors import SetupError
from tests.supervisor.harness import KEYS, call_after_method, sum_stage_field
from tests.supervisor.order_scenario import CLEANUP, DATABASE_KINDS, QUERY

YEAR_SECONDS = 365 * 86400
QUERY_WITHOUT_TIMESTAMPS = "SELECT id, stage FROM orders WHERE stage <> 'done'"
ASSUME_DEAD = {"cleanup": CLEANUP["cleanup"] | {"assume_dead": True}}


def create_lost_order(scenario, resend=CLEANUP, **settings):
    """Create order 1 with 20 lines and no message. It is due for a resend at the poll at 190."""
    scenario.start_supervisor(resend, **settings)
    scenario.create_orders([1], is_lost=True)
    scenario.add_lines(1, 20)
    scenario.run_until(5)
    scenario.run_until(185, step=60)


@pytest.mark.parametrize("database_kind", DATABASE_KINDS)
def test_dead_worker_lines_are_deleted_and_order_resent(scenario):
    create_lost_order(scenario)
    scenario.add_lines("another")
    scenario.run_until(190)
    assert (scenario.count_lines(), scenario.resends) == (1, [(190, "1")])


@pytest.mark.parametrize(
    ("database_kind", "time_type"),
    [
        *(("postgresql", time_type) for time_type in ("TIMESTAMPTZ", "TIMESTAMP", "BIGINT", "FLOAT8")),
        ("mariadb", "DATETIME(6)"),
        ("sqlite", "TEXT"),
    ],
)
def test_slow_worker_updating_timestamp_keeps_lines(scenario, time_type):
    def commit_line():
        scenario.add_lines(1)
        skewed_now = scenario.get_column_timestamp(age=8 * 3600)  # the worker's clock is 8 hours behind
        scenario.execute_sql("UPDATE orders SET updated_at = :now", now=skewed_now)

    scenario.create_tables(time_type)
    scenario.start_supervisor(CLEANUP)
    scenario.create_orders([1], is_lost=True)
    summaries = scenario.run_until(260, commit_line, step=13)
    assert (scenario.count_lines(), scenario.resends) == (20, [])
    assert not any(summary.stuck_tasks for summary in summaries.values())


def test_worker_crash_after_progress_is_detected_after_grace(scenario):
    create_lost_order(scenario)
    scenario.move_orders([1], "pack")
    scenario.run_until(400)
    assert (scenario.count_lines(), scenario.resends) == (0, [(375, "1")])


@pytest.mark.parametrize("database_kind", DATABASE_KINDS)
def test_uncommitted_worker_keeps_lines(scenario):
    create_lost_order(scenario, query_timeout="0.3s" if scenario.database_url.startswith("sqlite") else "10s")
    with scenario.engine.begin() as worker:
        worker.execute(text("UPDATE orders SET stage = 'done'"))
        scenario.run_until(190)
    scenario.run_until(200)
    assert (scenario.count_lines(), scenario.resends) == (20, [])


@pytest.mark.parametrize("database_kind", ["postgresql", "mariadb"])
def test_locked_row_is_resent_after_release_without_error(scenario):
    create_lost_order(scenario)
    with scenario.engine.connect() as worker:
        worker.execute(text("UPDATE orders SET stage = 'done'"))
        scenario.run_until(200)
    [task] = scenario.summary.stuck_tasks
    assert (scenario.summary.resend_error, task.reason) == ("", "a worker holds the lock on its row")
    scenario.run_until(240)
    assert (scenario.count_lines(), len(scenario.resends)) == (0, 1)


@pytest.mark.parametrize("database_kind", ["postgresql", "mariadb"])
def test_lock_on_other_row_does_not_block_cleanup(scenario):
    create_lost_order(scenario)
    scenario.create_orders([2])
    with scenario.engine.connect() as worker:
        worker.execute(text("UPDATE orders SET items = 2 WHERE id = '2'"))
        scenario.run_until(190)
    assert scenario.resends == [(190, "1")]


@pytest.mark.parametrize("database_kind", ["postgresql", "mariadb"])
def test_cleanup_aborts_when_worker_locks_lines(scenario):
    create_lost_order(scenario)
    with scenario.engine.begin() as worker:
        worker.execute(text("UPDATE order_line SET order_id = '1'"))
        scenario.run_until(190)
        worker.execute(text("UPDATE orders SET stage = 'done'"))
    assert (scenario.count_lines(), scenario.resends, scenario.summary.resend_error) == (20, [], "")


@pytest.mark.parametrize("database_kind", DATABASE_KINDS)
@pytest.mark.parametrize("stage", ["done", "pack"], ids=["finished", "updated"])
def test_progress_after_poll_cancels_cleanup(scenario, monkeypatch, stage):
    create_lost_order(scenario)
    elector = scenario.active_supervisor.elector
    call_after_method(monkeypatch, elector, "save_state", lambda: scenario.move_orders([1], stage))
    scenario.run_until(190)
    assert (scenario.count_lines(), scenario.resends, scenario.summary.resend_error) == (20, [], "")


def test_unlockable_query_skips_cleanup_until_lock_configured(scenario):
    query = f"WITH open_orders AS ({QUERY}) SELECT * FROM open_orders; -- all of them"
    create_lost_order(scenario, query=query)
    scenario.run_until(190)
    assert (scenario.count_lines(), "no lock was acquired" in scenario.summary.resend_error) == (20, True)
    scenario.start_supervisor(CLEANUP | {"lock": "SELECT 1 FROM orders WHERE id = :id FOR UPDATE"}, query=query)
    scenario.run_until(200)
    assert scenario.count_lines() == 0


def test_cleanup_without_updated_at_is_rejected_at_startup(scenario):
    with pytest.raises(SetupError, match=r"needs an updated_at column.*assume_dead"):
        scenario.start_supervisor(CLEANUP, query=QUERY_WITHOUT_TIMESTAMPS)


def test_cleanup_without_updated_at_is_rejected_at_resend(scenario):
    scenario.execute_sql("ALTER TABLE orders RENAME TO renamed_table")
    scenario.start_supervisor(CLEANUP | {"existing": True}, query=QUERY_WITHOUT_TIMESTAMPS)
    scenario.execute_sql("ALTER TABLE renamed_table RENAME TO orders")
    scenario.create_orders([1], is_lost=True)
    scenario.add_lines(1)
    scenario.run_until(300, step=60)
    assert (scenario.count_lines(), scenario.resends) == (1, [])
    assert "needs an updated_at column" in scenario.summary.resend_error


def test_assume_dead_allows_cleanup_without_updated_at(scenario):
    create_lost_order(scenario, ASSUME_DEAD, query=QUERY_WITHOUT_TIMESTAMPS)
    scenario.run_until(190)
    assert (scenario.count_lines(), scenario.resends) == (0, [(190, "1")])


@pytest.mark.parametrize(("resend", "query"), [(CLEANUP, QUERY), (ASSUME_DEAD, QUERY_WITHOUT_TIMESTAMPS)])
def test_stage_reentry_during_poll_gap_restarts_grace(scenario, resend, query):
    create_lost_order(scenario, resend, query=query)
    scenario.elapsed += 240
    scenario.move_orders([1], "bill")
    scenario.move_orders([1], "pack")
    scenario.start_supervisor(resend, query=query)
    summaries = scenario.run_until(605, step=60)
    assert (scenario.count_lines(), scenario.resends, summaries[605].stuck_tasks) == (20, [], [])
    scenario.run_until(610)
    assert scenario.resends == [(610, "1")]


def test_retry_skips_order_with_recent_progress(scenario, client):
    scenario.create_orders([1], is_lost=True)
    scenario.add_lines(1, 20)
    scenario.start_supervisor(CLEANUP)
    assert sum_stage_field(scenario.run_until(240, step=60)[240], "overdue") == 1
    client.hset(KEYS.retries, "1", "pack")
    scenario.move_orders([1], "pack")
    scenario.run_until(245)
    assert (scenario.count_lines(), scenario.resends) == (20, [])


@pytest.fixture
def set_rows_hidden(scenario, stack):
    """Return a function that hides every row from the supervisor's database user, or shows the rows again."""
    with suppress(Exception):  # an earlier test may have created the role
        scenario.execute_sql("CREATE ROLE restricted_user LOGIN")
    scenario.execute_sql("GRANT ALL ON orders, order_line TO restricted_user")
    scenario.database_url = scenario.database_url.replace("jobwatch@", "restricted_user@")
    return lambda is_hidden: scenario.execute_sql(
        f"ALTER TABLE orders {'EN' if is_hidden else 'DIS'}ABLE ROW LEVEL SECURITY"
    )


def create_abandoned_orders(scenario):
    scenario.create_orders(range(30), is_lost=True, age=YEAR_SECONDS)
    scenario.add_lines(0, 20)


@pytest.mark.parametrize("should_restart", [False, True])
def test_existing_orders_missing_from_one_poll_are_not_resent(scenario, set_rows_hidden, should_restart):
    create_abandoned_orders(scenario)
    scenario.start_supervisor(ASSUME_DEAD, query=QUERY_WITHOUT_TIMESTAMPS)
    set_rows_hidden(True)
    assert sum_stage_field(scenario.run_until(5)[5], "open") == 0
    set_rows_hidden(False)
    if should_restart:
        scenario.start_supervisor(ASSUME_DEAD, query=QUERY_WITHOUT_TIMESTAMPS)
    scenario.run_until(900, step=60)
    assert (scenario.count_lines(), scenario.resends, sum_stage_field(scenario.summary, "overdue")) == (20, [], 30)


@pytest.mark.parametrize("query", [QUERY, QUERY.replace("created_at, ", "")])
def test_orders_hidden_in_first_poll_are_existing_by_age(scenario, set_rows_hidden, query):
    create_abandoned_orders(scenario)
    set_rows_hidden(True)
    scenario.start_supervisor(CLEANUP, query=query)
    set_rows_hidden(False)
    scenario.run_until(300, step=60)
    assert (scenario.count_lines(), scenario.resends, sum_stage_field(scenario.summary, "overdue")) == (20, [], 30)


def test_rows_added_by_query_change_are_existing(scenario):
    create_abandoned_orders(scenario)
    scenario.start_supervisor(ASSUME_DEAD, query=f"{QUERY_WITHOUT_TIMESTAMPS} AND stage <> 'pack'")
    scenario.start_supervisor(ASSUME_DEAD, query=QUERY_WITHOUT_TIMESTAMPS)
    scenario.create_orders(["new"], is_lost=True)
    scenario.run_until(300, step=60)
    assert (scenario.count_lines(), scenario.resends) == (20, [(300, "new")])
