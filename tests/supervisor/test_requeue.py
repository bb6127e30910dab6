"""Releasing claimed rows, `resend.sql`, a message's key and headers, and the history."""

import json

import pytest
from sqlalchemy import text

from jobwatch_exporter.cli import main
from jobwatch_exporter.sql.errors import SetupError
from jobwatch_exporter.supervisor import state_store
from tests.supervisor.harness import KEYS, sum_stage_field
from tests.supervisor.order_scenario import CLEANUP, DATABASE_KINDS, DELETE_LINES

RELEASE_STATEMENT = "UPDATE orders SET stage = 'queued' WHERE id = :id"
LOCK_CONFIG = {"lock": "SELECT 1 FROM orders WHERE id = :id FOR UPDATE"}


def simulate_worker_crash(scenario, resend, stage="running"):
    """Create an order at `stage` that is due for a resend at the next poll."""
    scenario.start_supervisor(resend)
    scenario.create_orders([1], stage, is_lost=True)
    scenario.run_until(5)
    scenario.run_until(185, step=60)


def get_order_stages(scenario):
    return scenario.execute_sql("SELECT stage FROM orders")


@pytest.fixture
def run_history_command(scenario, capsys):
    def run_history_command(*options):
        assert main(["tasks", "--history", f"--config={scenario.config_path}", *options]) == 0
        return capsys.readouterr().out

    return run_history_command


@pytest.mark.parametrize("database_kind", DATABASE_KINDS)
def test_cleanup_can_release_claimed_row(scenario):
    simulate_worker_crash(scenario, {"cleanup": {"stages": {"running": RELEASE_STATEMENT}}})
    scenario.run_until(190)
    assert get_order_stages(scenario) == ["queued"]
    assert scenario.resends == [(190, "1")]
    assert scenario.summary.resend_error == ""


@pytest.mark.parametrize("database_kind", DATABASE_KINDS)
def test_sql_requeues_row_after_cleanup_without_broker(scenario):
    scenario.add_lines(1, 3)
    simulate_worker_crash(
        scenario, LOCK_CONFIG | {"sql": RELEASE_STATEMENT, "cleanup": {"stages": {"running": DELETE_LINES}}}
    )
    scenario.run_until(190)
    assert get_order_stages(scenario) == ["queued"]
    assert scenario.count_lines() == 0
    assert sum_stage_field(scenario.summary, "resends") == 1


def test_sql_can_write_to_outbox(scenario):
    simulate_worker_crash(scenario, {"sql": "INSERT INTO order_line SELECT id FROM orders WHERE id = :id"})
    scenario.run_until(200)
    assert (scenario.count_lines(), sum_stage_field(scenario.summary, "resends")) == (1, 1)


@pytest.mark.parametrize(
    ("database_kind", "lock_config"),
    [
        ("postgresql", {}),
        ("mariadb", LOCK_CONFIG),
        ("mariadb", {"message": "SELECT stage FROM orders WHERE id = :id;"}),
    ],
)
def test_sql_skips_locked_row(scenario, lock_config):
    simulate_worker_crash(scenario, lock_config | {"sql": "INSERT INTO order_line VALUES (:id)"})
    with scenario.engine.begin() as worker:
        worker.execute(text("UPDATE orders SET stage = 'done'"))
        scenario.run_until(190)
    assert (scenario.count_lines(), scenario.summary.resend_error) == (0, "")


@pytest.mark.parametrize("database_kind", ["mariadb"])
def test_sql_on_mariadb_requires_lock_statement(scenario):
    with pytest.raises(SetupError, match=r"sql needs resend\.lock"):
        scenario.start_supervisor({"sql": RELEASE_STATEMENT})


def test_sql_changing_no_rows_fails_and_rolls_back_cleanup(scenario):
    scenario.add_lines(1)
    simulate_worker_crash(scenario, CLEANUP | {"sql": f"{RELEASE_STATEMENT} AND stage = 'runing'"}, stage="pack")
    scenario.run_until(190)
    assert (scenario.count_lines(), scenario.summary.resend_error) == (1, "resend.sql changed no row")


def test_poison_row_is_requeued_at_most_three_times(scenario):
    def claim_order():
        if get_order_stages(scenario) == ["queued"] and scenario.elapsed % 120 == 5:
            scenario.move_orders([1], "running")

    simulate_worker_crash(scenario, {"sql": RELEASE_STATEMENT})
    scenario.run_until(2400, claim_order, step=60)
    assert (sum_stage_field(scenario.summary, "resends"), sum_stage_field(scenario.summary, "exhausted")) == (3, 1)


def test_requeue_timestamp_update_is_not_worker_progress(scenario):
    simulate_worker_crash(scenario, {"sql": "UPDATE orders SET updated_at = now() WHERE id = :id"})
    scenario.run_until(200)
    assert sum_stage_field(scenario.summary, "stalled") == 1


def test_dry_run_requeues_nothing(scenario):
    simulate_worker_crash(scenario, {"sql": RELEASE_STATEMENT})
    assert sum_stage_field(scenario.poll(scenario.create_supervisor(dry_run=True), 190), "resends") == 1
    assert get_order_stages(scenario) == ["running"]


def test_headers_become_stream_entry_fields(scenario, client):
    headers = """jsonb_build_object('tenant', 'é', 'tries', 2, 'jobwatch-attempt', 'x')"""
    message = f"SELECT stage, 'out' topic, payload, {headers} headers FROM orders WHERE id = :id"
    simulate_worker_crash(scenario, {"message": message})
    scenario.run_until(190)
    [(_, fields)] = client.xrange("out")
    assert [fields[name] for name in (b"tenant", b"tries", b"jobwatch-attempt")] == ["é".encode(), b"2", b"1"]


def test_history_lists_cleanup_and_resend_of_finished_task(scenario, run_history_command):
    scenario.add_lines(1, 3)
    simulate_worker_crash(scenario, CLEANUP, stage="pack")
    scenario.run_until(200, lambda: scenario.consume_messages(1))
    assert [line.split()[3:] for line in run_history_command().splitlines()[1:]] == [
        ["orders", "1", "pack", "resend", "1"],
        ["orders", "1", "pack", "cleanup", "1", "3"],
    ]
    assert json.loads(run_history_command("--json"))[1] == {
        "timestamp_seconds": scenario.get_time() - 10,
        "pipeline": "orders",
        "id": "1",
        "stage": "pack",
        "action": "cleanup",
        "attempt": 1,
        "rows": 3,
    }


def test_history_keeps_only_newest_entries(scenario, run_history_command, client, monkeypatch):
    monkeypatch.setattr(state_store, "HISTORY_LENGTH", 2)
    assert run_history_command() == "Nothing has been resent or cleaned up.\n"
    simulate_worker_crash(scenario, {})
    scenario.run_until(1500, step=60)
    assert [entry["attempt"] for entry in json.loads(run_history_command("--json"))] == [3, 2]
    assert client.hlen(KEYS.history) == 2
