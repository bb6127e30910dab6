"""The same statements against real SQLite, PostgreSQL and MariaDB."""

import time
from contextlib import closing, contextmanager
from dataclasses import replace

import psutil
import pytest
from sqlalchemy import NullPool, create_engine

from jobwatch_exporter.config.pipelines import CleanupConfig, Pipeline, RedisStreamConfig, ResendConfig
from jobwatch_exporter.demo.server_process import find_free_port
from jobwatch_exporter.sql import transactions
from jobwatch_exporter.sql.errors import DatabaseError, SetupError
from jobwatch_exporter.supervisor.task_state import Task
from jobwatch_exporter.supervisor.task_table import TaskTable
from tests.supervisor.harness import MESSAGE, QUERY
from tests.support.helpers import suspend_process

DELETE_LINES = "DELETE FROM line WHERE task_id = :id AND :stage = 2"
SLOW_QUERIES = {
    "sqlite": "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n)"
    " SELECT max(id) AS id, 1 AS stage FROM n",
    "postgresql": "SELECT 1 AS id, 1 AS stage FROM pg_sleep(60)",
    "mysql": "SELECT max(a.seq + b.seq) AS id, 1 AS stage FROM seq_1_to_999999 a, seq_1_to_99999 b",
}


class TableHarness:
    def __init__(self, server, url, stack):
        self.server, self.url, self._stack = server, url, stack
        self.engine = create_engine(url, poolclass=NullPool)
        self.dialect = self.engine.dialect.name
        binary_type = "BYTEA" if self.dialect == "postgresql" else "BLOB"
        self.execute_sql(
            "DROP TABLE IF EXISTS task",
            "DROP TABLE IF EXISTS line",
            f"CREATE TABLE task (id INT, stage INT, items INT, topic TEXT, payload TEXT, raw {binary_type})",
            "CREATE TABLE line (task_id INT)",
            "INSERT INTO task VALUES (2, 1, 5, 'b', '', NULL)",
            "INSERT INTO task VALUES (1, 2, NULL, 'a', '{\"é\":  1} ', NULL)",
            "INSERT INTO line VALUES (1), (1), (2)",
        )

    def execute_sql(self, *statements):
        with self.engine.begin() as connection:
            results = [connection.exec_driver_sql(statement) for statement in statements]
            return results[-1].scalars().all() if results[-1].returns_rows else None

    def open_task_table(self, message=MESSAGE, cleanup=DELETE_LINES, **settings):
        cleanup = CleanupConfig(self.url, {"2": cleanup}, assume_dead=True)
        resend = ResendConfig(message, RedisStreamConfig(), cleanup=cleanup)
        pipeline = replace(Pipeline("orders", self.url, QUERY, resend=resend), **settings)
        return self._stack.enter_context(closing(TaskTable(pipeline)))

    def read_message(self, task_id=1, stage="2", **settings):
        return self.open_task_table(**settings).read_message(str(task_id), stage, task_id)

    def run_cleanup(self, task_id=1, stage="2", **settings):
        return self.open_task_table(**settings).prepare_resend(Task(str(task_id), stage, 2, 0, 0), task_id)

    def get_line_task_ids(self):
        return self.execute_sql("SELECT task_id FROM line ORDER BY task_id")


@pytest.fixture
def table(database_server, database_kind, stack):
    return TableHarness(*database_server(database_kind), stack)


@pytest.fixture(params=["sqlite", "postgresql", "mariadb"])
def database_kind(request):
    return request.param


def test_poll_lists_open_tasks(table):
    assert list(table.open_task_table().list_open_tasks().records) == [(1, 2, None), (2, 1, 5)]


def test_poll_sees_newly_committed_changes(table):
    task_table = table.open_task_table()
    task_table.list_open_tasks()
    table.execute_sql("UPDATE task SET stage = 4 WHERE id = 1")
    assert list(task_table.list_open_tasks().records) == [(2, 1, 5)]


def test_query_accepts_percent_sign(table):
    query = "SELECT id AS ID, stage AS Stage FROM task WHERE topic LIKE 'a%'"
    result = table.open_task_table(query=query).list_open_tasks()
    assert (result.columns, list(result.records)) == (["id", "stage"], [(1, 2)])


def test_query_is_read_only(table):
    with pytest.raises(DatabaseError, match=r"(?i)query: read.?only"):
        table.open_task_table(query="DELETE FROM line RETURNING task_id").list_open_tasks()
    assert table.get_line_task_ids() == [1, 1, 2]


def test_slow_query_is_cancelled_by_database(table, monkeypatch):
    monkeypatch.setattr(transactions, "TIMEOUT_MARGIN", 30)
    started_at = time.monotonic()
    with pytest.raises(DatabaseError, match=r"no response within the query_timeout of 0\.2 s"):
        table.open_task_table(query=SLOW_QUERIES[table.dialect], query_timeout=0.2).list_open_tasks()
    assert time.monotonic() - started_at < 10


def test_error_names_unknown_column(table):
    with pytest.raises(DatabaseError, match=r"query: .*column.*stagg"):
        table.open_task_table(query="SELECT id, stagg FROM task").list_open_tasks()


def test_poll_fails_above_max_open_tasks(table, monkeypatch):
    monkeypatch.setattr("jobwatch_exporter.supervisor.task_table.MAX_OPEN_TASKS", 1)
    with pytest.raises(DatabaseError, match="query returns more than 1 rows"):
        table.open_task_table().list_open_tasks()


def test_text_payload_is_preserved(table):
    message = table.read_message()
    assert (message.topic, message.payload) == ("a", '{"é":  1} '.encode())


def test_binary_payload_is_preserved(table):
    literal = r"'\x00ff0a'" if table.dialect == "postgresql" else "x'00ff0a'"
    table.execute_sql(f"UPDATE task SET raw = {literal}")
    message = table.read_message(message=MESSAGE.replace("payload", "raw AS payload"))
    assert message.payload == b"\x00\xff\n"


@pytest.mark.parametrize("database_kind", ["sqlite"])
def test_non_utf8_payload_is_preserved(table):
    table.execute_sql("UPDATE task SET payload = CAST(x'ff41' AS TEXT)")
    assert table.read_message().payload == b"\xffA"


@pytest.mark.parametrize("database_kind", ["postgresql"])
def test_parsed_json_payload_is_rejected(table):
    with pytest.raises(DatabaseError, match="payload is neither text nor bytes; CAST it to text"):
        table.read_message(message=MESSAGE.replace("payload", "CAST(payload AS json) AS payload"))


@pytest.mark.parametrize("database_kind", ["postgresql"])
def test_payload_is_redacted_from_driver_error(table):
    with pytest.raises(DatabaseError) as exc_info:
        table.read_message(message=MESSAGE.replace("payload", "CAST(payload AS int) AS payload"))
    assert str(exc_info.value) == (
        "resend.message: invalid input syntax for type integer (InvalidTextRepresentation 22P02)"
    )


@pytest.mark.parametrize("task", [(1, "1"), (77, "2")], ids=["moved", "deleted"])
def test_departed_task_has_no_message(table, task):
    assert table.read_message(*task) is None


def test_message_query_with_multiple_rows_is_rejected(table):
    with pytest.raises(DatabaseError, match="more than one row"):
        table.read_message(message=MESSAGE.replace("= :id", ">= :id"))


def test_cleanup_deletes_only_matching_task_lines(table):
    assert table.run_cleanup()
    assert table.get_line_task_ids() == [2]


def test_stage_without_cleanup_is_unchanged(table):
    assert table.run_cleanup(2, "1")
    assert table.get_line_task_ids() == [1, 1, 2]


def test_task_id_is_bound_as_parameter(table):
    table.execute_sql("UPDATE task SET topic = 'x'' OR ''a'' = ''a' WHERE id = 1")
    assert table.run_cleanup(
        "x' OR 'a' = 'a",
        query="SELECT topic AS id, stage FROM task",
        message=MESSAGE.replace("id = :id", "topic = :id"),
        cleanup="DELETE FROM task WHERE topic = :id",
    )
    assert table.execute_sql("SELECT id FROM task") == [2]


def test_message_reads_key_and_headers(table):
    columns = """payload, id + 6 AS "key", '{"tenant": "a"}' AS headers"""
    message = table.read_message(message=MESSAGE.replace("payload", columns))
    assert (message.key, message.headers) == (b"7", {"tenant": b"a"})


@pytest.mark.parametrize("database_kind", ["sqlite"])
def test_null_key_and_headers_are_omitted(table):
    message = table.read_message(message=MESSAGE.replace("payload", "payload, raw key, raw headers"))
    assert (message.key, message.headers) == (None, {})


@pytest.mark.parametrize("database_kind", ["sqlite"])
@pytest.mark.parametrize("headers", ["'secret'", "'[1]'", "7", """'{"": 1}'"""])
def test_invalid_headers_are_rejected_without_value(table, headers):
    with pytest.raises(DatabaseError, match=r"^resend.message: headers is not a JSON object"):
        table.read_message(message=MESSAGE.replace("payload", f"payload, {headers} AS headers"))


@contextmanager
def suspend_server(server):
    suspend_process(server)
    parent = psutil.Process(server.process.pid)
    processes = [parent, *parent.children()]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in reversed(processes):
            process.resume()


@pytest.mark.parametrize("database_kind", ["postgresql", "mariadb"])
def test_suspended_server_times_out_and_polling_resumes(table, monkeypatch):
    task_table = table.open_task_table(query_timeout=60)
    task_table.list_open_tasks()
    with suspend_server(table.server), monkeypatch.context() as patch:
        patch.setattr(transactions, "TIMEOUT_MARGIN", 0.5 - 60)  # only this query times out after 0.5 s
        with pytest.raises(DatabaseError, match="no response within"):
            task_table.list_open_tasks()
    assert len(task_table.list_open_tasks().records) == 2


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "mysql+pymysql"])
def test_connection_error_omits_url(scheme):
    url = f"{scheme}://jobwatch:hunter2@127.0.0.1:{find_free_port()}/shop"
    with pytest.raises(DatabaseError, match=r"^query: Connection refused \([\w ]+\)$"):
        TaskTable(Pipeline("orders", url, QUERY)).list_open_tasks()


def test_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(DatabaseError, match="unable to open database file"):
        TaskTable(Pipeline("orders", f"sqlite:///{tmp_path}/typo.db", QUERY)).list_open_tasks()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mysql+mysqldb://u:hunter2@h/d", "not installed; install PyMySQL and write mysql+pymysql"),
        ("postgresql+nonesuch://u:hunter2@h/d", "not installed; install psycopg"),
        ("postgresql+asyncpg://u:hunter2@h/d", "an asyncio driver cannot be used"),
        ("postgresql+psycopg://u:hunter2/d", "the URL is malformed"),
        ("sqlite://", "the URL has no database file"),
    ],
)
def test_invalid_url_is_rejected_at_startup(url, message):
    with pytest.raises(SetupError) as exc_info:
        TaskTable(Pipeline("orders", url, QUERY))
    assert message in str(exc_info.value)
    assert "hunter2" not in str(exc_info.value)
