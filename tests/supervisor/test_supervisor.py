"""A supervisor with a real table, Redis and stream, on a simulated clock."""

import logging
import threading
import time

import pytest

from jobwatch_exporter.demo.servers import start_redis
from jobwatch_exporter.storage.pipeline_summary import read_summary
from jobwatch_exporter.supervisor.brokers.redis_stream import RedisStreamBroker
from jobwatch_exporter.supervisor.state_store import PipelineStore
from jobwatch_exporter.supervisor.task_table import TaskTable
from tests.supervisor.harness import KEYS, MESSAGE, call_after_method, read_sent_messages, sum_stage_field

CLEANUP = {"cleanup": {"assume_dead": True, "stages": {1: "DELETE FROM line WHERE task_id = :id"}}}


def test_resend_preserves_payload_and_adds_headers(harness, client):
    harness.poll(harness.simulate_lost_tasks([7], payload=b"\x00\xff caf\xe9"), 1000)
    [(_, fields)] = client.xrange("work")
    assert fields == {
        b"payload": b"\x00\xff caf\xe9",
        b"jobwatch-task-id": b"7",
        b"jobwatch-attempt": b"1",
        b"jobwatch-idempotency-key": b"orders:7:1",
    }


def test_idempotency_key_is_stable_across_attempts(harness, client):
    supervisor = harness.simulate_lost_tasks([7])
    harness.poll(supervisor, 1000)
    harness.poll_until(supervisor, 1400)
    assert read_sent_messages(client) == [(7, 1), (7, 2)]
    assert len({fields[b"jobwatch-idempotency-key"] for _, fields in client.xrange("work")}) == 1


def test_payload_field_is_configurable(harness, client):
    harness.write_config({"redis_stream": {"field": "body"}})
    harness.poll(harness.simulate_lost_tasks([7]), 1000)
    assert client.xrange("work")[0][1][b"body"] == b"{}"


def test_read_summary_returns_saved_summary(harness, connection):
    assert read_summary(connection, "orders") is None
    summary = harness.poll(harness.simulate_lost_tasks([1, 2]), 1000)
    assert read_summary(connection, "orders") == summary
    assert (sum_stage_field(summary, "open"), sum_stage_field(summary, "resends")) == (2, 2)


@pytest.mark.parametrize("value", [b"", b"[]", b'{"polled_at": "\xff"}'])
def test_read_summary_returns_none_for_invalid_value(client, connection, value):
    client.set(KEYS.summary, value)
    assert read_summary(connection, "orders") is None


def test_pipeline_without_resend_only_monitors(harness, client):
    harness.write_config(resend=None)
    assert sum_stage_field(harness.poll(harness.simulate_lost_tasks([1, 2]), 1000), "overdue") == 2
    assert read_sent_messages(client) == []


def test_failed_poll_finishes_and_resends_nothing(harness, client):
    supervisor = harness.simulate_lost_tasks([1])
    harness.sqlite_connection.execute("ALTER TABLE task RENAME TO renamed_table")
    summary = harness.poll(supervisor, 1000)
    assert summary.poll_error == "query: no such table: task (OperationalError)"
    assert sum_stage_field(summary, "open") == 1
    assert sum_stage_field(summary, "overdue") == 0
    assert read_sent_messages(client) == []


def test_failed_first_poll_does_not_initialize_state(harness, client):
    supervisor = harness.create_supervisor()
    harness.add_tasks([1])
    harness.sqlite_connection.execute("ALTER TABLE task RENAME TO renamed_table")
    harness.poll(supervisor, 0)
    harness.sqlite_connection.execute("ALTER TABLE renamed_table RENAME TO task")
    harness.poll(supervisor, 5)
    assert (sum_stage_field(harness.poll_until(supervisor, 400), "overdue"), read_sent_messages(client)) == (1, [])


def test_invalid_row_is_counted_and_other_tasks_resent(harness, client):
    supervisor = harness.simulate_lost_tasks([1, 2])
    harness.sqlite_connection.execute("UPDATE task SET items = 'many' WHERE id = 1")
    assert (harness.poll(supervisor, 1000).invalid_row_count, read_sent_messages(client)) == (1, [(2, 1)])


def test_task_finished_after_poll_is_not_resent(harness, client, monkeypatch):
    supervisor = harness.simulate_lost_tasks([1])
    call_after_method(monkeypatch, TaskTable, "list_open_tasks", lambda: harness.finish_task(1))
    assert (harness.poll(supervisor, 1000).resend_error, read_sent_messages(client)) == ("", [])


def test_message_query_mismatch_is_reported(harness):
    harness.write_config({"message": f"{MESSAGE} AND stage = 9"})
    supervisor = harness.simulate_lost_tasks([1])
    harness.poll(supervisor, 1000)
    assert "does not find the task" in harness.poll(supervisor, 1010).resend_error


def test_null_payload_is_reported_and_other_tasks_resent(harness, client):
    supervisor = harness.simulate_lost_tasks([1, 2])
    harness.sqlite_connection.execute("UPDATE task SET payload = NULL WHERE id = 1")
    assert harness.poll(supervisor, 1000).resend_error == "resend.message: payload is NULL"
    assert read_sent_messages(client) == [(2, 1)]


def test_rejected_message_does_not_block_other_tasks(harness, client):
    supervisor = harness.simulate_lost_tasks([1, 2])
    client.set("string_key", "not a stream")
    harness.sqlite_connection.execute("UPDATE task SET topic = 'string_key' WHERE id = 1")
    assert "not a stream" in harness.poll(supervisor, 1000).resend_error
    assert read_sent_messages(client) == [(2, 1)]


def test_resend_runs_cleanup(harness, client):
    harness.write_config(CLEANUP)
    harness.sqlite_connection.execute("INSERT INTO line VALUES (1), (2)")
    harness.poll(harness.simulate_lost_tasks([1]), 1000)
    assert harness.sqlite_connection.execute("SELECT * FROM line").fetchall() == [(2,)]
    assert read_sent_messages(client) == [(1, 1)]


def test_failed_cleanup_prevents_resend(harness, client):
    harness.write_config(CLEANUP)
    harness.sqlite_connection.execute("DROP TABLE line")
    assert "resend.cleanup: no such table: line" in harness.poll(harness.simulate_lost_tasks([1]), 1000).resend_error
    assert read_sent_messages(client) == []


def test_broker_outage_consumes_no_attempts(harness, stack, tmp_path):
    broker = stack.enter_context(start_redis(tmp_path))
    harness.write_config({"redis_stream": {"url": f"redis://{broker.address}"}})
    supervisor = harness.simulate_lost_tasks([1, 2, 3])
    broker.kill()
    summary = harness.poll_until(supervisor, 3000)
    assert summary.resend_error == "redis_stream: ConnectionError"
    assert [(task.attempts, task.exhausted) for task in summary.stuck_tasks] == [(0, False)] * 3
    broker.start()
    summary = harness.poll(supervisor, 3060)
    assert (summary.resend_error, sum_stage_field(summary, "resends")) == ("", 3)


def test_resend_time_includes_duration_of_send(harness, connection, monkeypatch):
    supervisor = harness.simulate_lost_tasks([1])
    call_after_method(monkeypatch, RedisStreamBroker, "send_messages", lambda: setattr(harness, "elapsed", 1008))
    harness.poll(supervisor, 1000)
    [event] = PipelineStore(connection, "orders").read_history()
    assert event.timestamp == harness.get_time()


def test_resends_are_rate_limited(harness, client):
    harness.write_config({"per_second": 10})
    supervisor = harness.simulate_lost_tasks(range(5))
    started_at = time.monotonic()
    harness.poll(supervisor, 1000)
    assert len(read_sent_messages(client)) == 5
    assert time.monotonic() - started_at >= 4 / 10  # the first batch of two is sent immediately


def test_rate_limit_does_not_delay_next_poll(harness, client):
    harness.write_config({"per_second": 0.01})
    supervisor = harness.simulate_lost_tasks([1, 2, 3])
    harness.elapsed = 1000
    for _ in range(3):
        supervisor.poll(threading.Event(), resend_timeout=5)
    assert read_sent_messages(client) == [(1, 1)]


def test_finished_task_records_are_deleted(harness, client):
    supervisor = harness.create_supervisor()
    harness.add_tasks(range(2500))
    harness.poll(supervisor, 0)
    assert client.hlen(KEYS.tasks) == 2500
    harness.sqlite_connection.execute("DELETE FROM task")
    harness.poll(supervisor, 5)
    assert not client.exists(KEYS.tasks)
    harness.poll(supervisor, 5 + 7 * 86400 + 1)
    assert not client.exists(KEYS.tombstones)


def test_dry_run_logs_resends_without_side_effects(harness, client, caplog):
    caplog.set_level(logging.INFO)
    harness.write_config(CLEANUP)
    harness.sqlite_connection.execute("INSERT INTO line VALUES (1)")
    harness.simulate_lost_tasks([1]).close()
    client.delete(KEYS.lease)
    initial_data = {key: client.dump(key) for key in client.scan_iter()}
    dry_run_supervisor = harness.create_supervisor(dry_run=True)
    for elapsed in (1000, 1005):
        harness.poll(dry_run_supervisor, elapsed)
    assert caplog.text.count("pipeline orders: would resend task 1 at stage 1, attempt 1") == 1
    assert {key: client.dump(key) for key in client.scan_iter()} == initial_data
    assert harness.sqlite_connection.execute("SELECT * FROM line").fetchall() == [(1,)]


def test_persistent_failure_is_logged_once(harness, caplog):
    supervisor = harness.create_supervisor()
    harness.sqlite_connection.execute("DROP TABLE task")
    for elapsed in range(3):
        harness.poll(supervisor, elapsed)
    assert caplog.text.count("the poll failed") == 1


def test_resend_failure_is_logged_again_only_after_change_or_recovery(harness, caplog):
    supervisor = harness.simulate_lost_tasks([1])
    for assignment, end_time in [
        ("payload = NULL", 1200),
        ("payload = 7", 1400),
        ("payload = '{}'", 1460),
        ("payload = 7", 2000),
    ]:
        harness.sqlite_connection.execute(f"UPDATE task SET {assignment}")
        harness.poll_until(supervisor, end_time)
    prefix = "pipeline orders: task 1 was not resent: resend.message: payload is "
    causes = [message.removeprefix(prefix) for message in caplog.messages if message.startswith(prefix)]
    assert causes == ["NULL", *["neither text nor bytes; CAST it to text"] * 2]
