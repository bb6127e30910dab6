"""`jobwatch check` and `--dry-run` detect errors that would otherwise appear only at the first lost task."""

import pytest
from sqlalchemy import text

from jobwatch_exporter.cli import main
from jobwatch_exporter.demo.server_process import find_free_port
from jobwatch_exporter.supervisor.sql_statements import has_limit
from tests.supervisor.order_scenario import CLEANUP, DATABASE_KINDS, DELETE_LINES, MESSAGE, QUERY
from tests.support.helpers import run_jobwatch

PASSWORD = "p@ss%41/word"


@pytest.fixture
def run_check(scenario, client, capsys):
    """Create one open order and its stream. Return a function that gives the exit status and output of `check`."""
    scenario.create_orders([1])
    scenario.add_lines(1)
    client.xadd("work", {"payload": "1"})

    def run_check(resend=CLEANUP, **settings):
        scenario.write_config(resend, **settings)
        exit_code = main(["check", f"--config={scenario.config_path}"])
        lines = "".join(capsys.readouterr()).splitlines()
        return exit_code, "\n".join(line for line in lines if "pipeline 'orders'" in line)

    return run_check


@pytest.fixture
def read_only_role(scenario, monkeypatch):
    """Switch to a read-only database user, whose password is in ${DB_PASSWORD}."""
    scenario.execute_sql("DROP ROLE IF EXISTS password_user")
    scenario.execute_sql(f"CREATE ROLE password_user LOGIN PASSWORD '{PASSWORD}'")
    scenario.execute_sql("GRANT SELECT ON orders, order_line TO password_user")
    scenario.database_url = scenario.database_url.replace("jobwatch@", "password_user:${DB_PASSWORD}@")
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)


def build_cleanup_config(statement, stage="pack"):
    return {"cleanup": {"stages": {stage: statement}}}


@pytest.mark.parametrize("database_kind", DATABASE_KINDS)
def test_valid_pipeline_passes_without_side_effects(scenario, client, run_check):
    assert run_check() == (0, "")
    requeue_statement = "UPDATE orders SET stage = 'queued' WHERE id = :id AND stage = :stage"
    assert run_check(CLEANUP | {"sql": requeue_statement, "message": MESSAGE}) == (0, "")
    assert (scenario.count_lines(), scenario.execute_sql("SELECT stage FROM orders")) == (1, ["pack"])
    assert (client.keys(), client.xlen("work")) == ([b"work"], 1)


@pytest.mark.parametrize("database_kind", DATABASE_KINDS)
@pytest.mark.parametrize("has_orders", [True, False])
def test_error_names_unknown_identifier(scenario, run_check, has_orders):
    if not has_orders:
        scenario.execute_sql("DELETE FROM orders")
    resend = build_cleanup_config(DELETE_LINES.replace("order_line", "order_lines"))
    exit_code, output = run_check(resend | {"message": MESSAGE.replace("payload", "paylod")})
    assert (exit_code, "paylod" in output, "order_lines" in output) == (1, True, True)
    exit_code, output = run_check({"sql": "UPDATE orders SET stge = 1 WHERE id = :id", "message": MESSAGE})
    assert (exit_code, "resend.sql" in output, "stge" in output) == (1, True, True)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"query": QUERY.replace("items", "itms")}, 'query: column "itms" does not exist'),
        ({"query": QUERY.replace("id,", "id AS no,")}, "query returns no column named id"),
        ({"query": f"{QUERY} AND items <> 'x'"}, "invalid input syntax for type integer (Inv"),
        ({"query": QUERY.replace("orders", "orders, orders o")}, 'reference "id" is ambiguous'),
        ({"query": f"{QUERY} LIMIT 500"}, "query has a LIMIT"),
        ({"query": QUERY.replace(", updated_at", "")}, "needs an updated_at column"),
        ({"query": f"{QUERY} GROUP BY id"}, "not allowed with GROUP BY clause"),
        ({"database": "postgresql+nonesuch://h/d"}, "the database driver is not installed"),
        ({"resend": {"message": MESSAGE.replace("payload", "NULL payload")}}, "payload is NULL"),
        ({"resend": {"message": MESSAGE.replace("topic", "queue")}}, "no column named topic"),
    ],
)
def test_invalid_setup_is_error(run_check, settings, expected_error):
    exit_code, output = run_check(**settings)
    assert (exit_code, expected_error in output) == (1, True), output


@pytest.mark.parametrize("database_kind", ["postgresql", "mariadb"])
def test_error_names_unknown_database(scenario, run_check):
    exit_code, output = run_check(database=f"{scenario.database_url}-2")
    assert (exit_code, f"{scenario.engine.url.database}-2" in output) == (1, True), output


def test_password_accepts_special_characters_and_is_redacted(read_only_role, run_check, monkeypatch):
    assert run_check({}) == (0, "")
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    exit_code, output = run_check({})
    assert (exit_code, "password authentication failed" in output, "hunter2" in output) == (1, True, False)


def test_error_names_each_missing_grant(scenario, read_only_role, run_check):
    exit_code, output = run_check()
    assert exit_code == 1
    assert "locking the row: permission denied for table orders" in output
    assert "stage 'pack': permission denied for table order_line" in output
    scenario.execute_sql("GRANT UPDATE (updated_at) ON orders TO password_user")
    scenario.execute_sql("GRANT DELETE ON order_line TO password_user")
    assert run_check() == (0, "")


def test_locked_row_is_not_error(scenario, run_check):
    with scenario.engine.connect() as worker:
        worker.execute(text("UPDATE orders SET items = 2"))
        assert run_check() == (0, "")


@pytest.mark.parametrize(
    ("settings", "expected_warning"),
    [
        ({"resend": build_cleanup_config(DELETE_LINES, "pakc")}, "at the stage 'pakc'; did you mean 'pack'?"),
        (
            {"stages": {"bill": {"waits": True}}},
            "stages: no task has been seen at the stage 'bill'",
        ),
        ({"resend": {"message": MESSAGE.replace("work", "wrok")}}, "stream 'wrok' does not exist"),
        ({"resend": build_cleanup_config("CALL undo(:id)")}, "cannot be checked without running it"),
        ({"resend": {"message": f"{MESSAGE} AND items = 9"}}, "does not find task 1"),
        (
            {"query": QUERY.replace("created_at", "'today' created_at")},
            "created_at is not a timestamp",
        ),
    ],
)
def test_suspicious_setup_is_warning(run_check, client, settings, expected_warning):
    exit_code, output = run_check(**settings)
    assert (exit_code, output.startswith("warning: "), expected_warning in output) == (0, True, True), output
    assert client.keys() == [b"work"]


def test_previously_observed_stage_needs_no_open_task(scenario, run_check):
    scenario.start_supervisor()
    scenario.move_orders([1], "bill")
    assert run_check() == (0, "")


def test_unwritable_stream_is_error(run_check, client, redis_server):
    client.execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+type", "+select")
    exit_code, output = run_check({"redis_stream": {"url": f"redis://reader:secret@{redis_server.address}"}})
    assert (exit_code, "xadd" in output.lower(), "secret" in output) == (1, True, False)
    client.set("work", "text")
    exit_code, output = run_check()
    assert (exit_code, "the key 'work' is not a stream" in output) == (1, True)


@pytest.mark.parametrize("broker", ["kafka", "redis_stream"])
def test_unreachable_broker_is_error(run_check, broker):
    unused_address = f"127.0.0.1:{find_free_port()}"
    settings = {
        "kafka": {"bootstrap.servers": unused_address, "message.timeout.ms": 200},
        "redis_stream": {"url": f"redis://{unused_address}"},
    }
    exit_code, output = run_check({broker: settings[broker]})
    assert (exit_code, f"resend.{broker}: " in output) == (1, True)


def test_missing_kafka_topic_is_warning(run_check, kafka_address, topic):
    resend = {"message": MESSAGE.replace("work", topic), "kafka": {"bootstrap.servers": kafka_address}}
    exit_code, output = run_check(resend)
    assert (exit_code, f"the topic '{topic}' does not exist" in output) == (0, True)


def test_dry_run_exits_on_invalid_message_query(scenario):
    scenario.write_config({"message": MESSAGE.replace("payload", "paylod")})
    result = run_jobwatch("supervise", "--dry-run", "--config", scenario.config_path)
    assert (result.returncode, 'column "paylod" does not exist' in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("query", "is_limited"),
    [
        ("SELECT * FROM t limit 1", True),
        ("SELECT * FROM t FETCH FIRST 10 ROWS ONLY", True),
        ("SELECT * FROM t FETCH FIRST ROW ONLY", True),
        ("SELECT * FROM t LIMIT(500)", True),
        ("SELECT limit1, (SELECT 1 FROM step FETCH FIRST ROW ONLY) FROM t", False),
        ("SELECT * FROM t OFFSET 5", True),
        ("SELECT * FROM (SELECT * FROM t LIMIT 100) t", True),
        ("SELECT id, (SELECT stage FROM step LIMIT 1) stage FROM t", False),
        ("SELECT credit_limit FROM t WHERE note <> 'LIMIT 5' -- LIMIT 9", False),
        ("SELECT * FROM t LIMIT ALL", False),
    ],
)
def test_has_limit_ignores_literals_and_scalar_subqueries(query, is_limited):
    assert has_limit(query) == is_limited
