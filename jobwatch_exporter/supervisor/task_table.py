"""Run a pipeline's statements against the task table."""

from functools import partial

from msgspec import Struct

from jobwatch_exporter.config.pipelines import Pipeline, SqlRequeueConfig
from jobwatch_exporter.sql.errors import DatabaseError, RowLockedError, SetupError
from jobwatch_exporter.sql.query_result import QueryResult
from jobwatch_exporter.sql.transactions import DatabaseClient, Transaction
from jobwatch_exporter.supervisor import sql_statements
from jobwatch_exporter.supervisor.brokers import Message
from jobwatch_exporter.supervisor.message_builder import build_message
from jobwatch_exporter.supervisor.row_parser import TaskRow, parse_row
from jobwatch_exporter.supervisor.task_state import Task

MAX_OPEN_TASKS = 1_000_000


class PreparedResend(Struct):
    """The results of the database statements of one resend."""

    updated_at: str | None  # after the writes, so that they are not mistaken for a worker's progress
    message: Message | None = None
    cleaned_row_count: int | None = None
    requeued_row_count: int | None = None


class TaskTable:
    """A pipeline's task table. It connects on first use, and a failed statement raises DatabaseError."""

    def __init__(self, pipeline: Pipeline) -> None:
        """Raise SetupError if a database URL is unusable, or a required lock statement is missing."""
        self._pipeline = pipeline
        self._single_task_query = sql_statements.build_single_task_query(pipeline.query)
        resend, timeout = pipeline.resend, pipeline.query_timeout
        self._read_client = self._write_client = DatabaseClient("database", pipeline.database, timeout, read_only=True)
        if resend and resend.has_database_writes:
            url = resend.cleanup.database if resend.cleanup else pipeline.database
            self._write_client = DatabaseClient("resend: cleanup: database", url, timeout, read_only=False)
            self._lock_statement = sql_statements.build_lock_statement(pipeline, self._write_client.dialect)

    def list_open_tasks(self) -> QueryResult:
        query, max_rows = self._pipeline.query, MAX_OPEN_TASKS + 1
        result = self._read_client.run_transaction(
            "query", lambda transaction: transaction.fetch_rows("query", query, max_rows)
        )
        if len(result.records) > MAX_OPEN_TASKS:
            raise DatabaseError(f"query returns more than {MAX_OPEN_TASKS:,} rows")
        return result

    def validate_cleanup(self, result: QueryResult) -> None:
        """Raise SetupError if cleanup is configured, but `result` has no column that shows a worker's progress."""
        cleanup = self._pipeline.resend and self._pipeline.resend.cleanup
        if cleanup and not cleanup.assume_dead and "updated_at" not in result.columns:
            raise SetupError(
                "resend.cleanup needs an updated_at column in query, or a slow worker cannot be "
                "distinguished from a dead one; add it, or set assume_dead: true under cleanup"
            )

    def read_message(self, task_id: str, stage: str, native_id: object) -> Message | None:
        """Return the task's message, or None if the task is no longer at `stage`."""
        operation = partial(self._read_message, task_id=task_id, stage=stage, native_id=native_id)
        return self._read_client.run_transaction("resend.message", operation)

    def prepare_resend(self, task: Task, native_id: object, *, dry_run: bool = False) -> PreparedResend | None:
        """Run the cleanup, and requeue `task` or read its message.

        Return None, and change nothing, if the task has progressed since the poll.
        """
        write_statements = self._get_write_statements(task.stage)
        if write_statements and not dry_run:
            return self._write_client.run_transaction(
                "resend", partial(self._run_write_statements, task, native_id, write_statements)
            )
        if "sql" in write_statements:
            return PreparedResend(task.updated_at)
        message = self.read_message(task.id, task.stage, native_id)
        return PreparedResend(task.updated_at, message) if message else None

    def check_row_lock(self, row: TaskRow | None) -> None:
        """Run the statements that precede a write, on `row` or on no row if it is None, and roll back."""

        def acquire_lock(transaction: Transaction) -> None:
            native_id = row and row.native_id
            self._lock_row(transaction, native_id)
            if "sql" not in self._get_write_statements(stage=""):
                self._read_message(transaction, "", "", native_id)

        try:
            self._write_client.run_transaction("resend", acquire_lock)
        except RowLockedError:
            if row:
                self.check_row_lock(None)

    def check_write_statement(self, config_key: str, statement: str, row: TaskRow | None) -> bool:
        """Validate `statement` with EXPLAIN, without running it. Return False if it cannot be explained."""
        if explain_statement := sql_statements.build_explain_statement(statement):
            values = {"id": row and row.native_id, "stage": row and row.native_stage}
            self._write_client.run_transaction(
                config_key, lambda transaction: transaction.execute_write(config_key, explain_statement, **values)
            )
        return bool(explain_statement)

    def close(self) -> None:
        self._read_client.close()
        self._write_client.close()

    def _get_write_statements(self, stage: str) -> dict[str, str]:
        """Return the write statements of a resend at `stage`, by their config keys under `resend`."""
        resend, write_statements = self._pipeline.resend, {}
        if resend and resend.cleanup and stage in resend.cleanup.stages:
            write_statements["cleanup"] = resend.cleanup.stages[stage]
        if resend and isinstance(resend.broker, SqlRequeueConfig):
            write_statements["sql"] = resend.broker.statement
        return write_statements

    def _run_write_statements(
        self, task: Task, native_id: object, write_statements: dict[str, str], transaction: Transaction
    ) -> PreparedResend | None:
        """Lock the task's row, run `write_statements` and commit. Return None if the task has progressed."""
        # While the lock is held, no worker can finish the task between this check and the writes.
        row = self._lock_row(transaction, native_id)
        if not row or (row.stage, row.updated_at) != (task.stage, task.updated_at):
            return None
        message = None
        if "sql" not in write_statements:
            message = self._read_message(transaction, task.id, task.stage, native_id)
            if not message:
                return None
        row_counts = {
            config_key: transaction.execute_write(f"resend.{config_key}", sql, id=native_id, stage=row.native_stage)
            for config_key, sql in write_statements.items()
        }
        if row_counts.get("sql") == 0:
            raise DatabaseError("resend.sql changed no row")
        row = self._read_row(transaction, native_id) or row
        transaction.commit()
        return PreparedResend(row.updated_at, message, row_counts.get("cleanup"), row_counts.get("sql"))

    def _lock_row(self, transaction: Transaction, native_id: object) -> TaskRow | None:
        """Lock and return the task's row, or None if there is none. Raise RowLockedError if a worker holds the lock."""
        if not self._lock_statement:
            return self._read_row(transaction, native_id)
        hint = f"; if the row cannot be locked this way, give {sql_statements.LOCK_HINT}"
        try:
            lock_result = transaction.fetch_rows("locking the row", self._lock_statement, id=native_id)
        except DatabaseError as error:
            raise type(error)(f"{error}{hint}") from None
        if lock_result.records and self._write_client.dialect == "postgresql":
            # FOR UPDATE silently skips a WITH query. A transaction gets an id only when it locks a row.
            txid_result = transaction.fetch_rows("locking the row", "SELECT txid_current_if_assigned()")
            if txid_result.records[0][0] is None:
                raise DatabaseError(f"locking the row: no lock was acquired{hint}")
        row = self._read_row(transaction, native_id)
        return row if lock_result.records else None

    def _read_row(self, transaction: Transaction, native_id: object) -> TaskRow | None:
        result = transaction.fetch_rows("query, for one task", self._single_task_query, id=native_id)
        try:
            self.validate_cleanup(result)
            return parse_row(result.to_mapping(result.records[0])) if result.records else None
        except SetupError as error:
            raise DatabaseError(error) from None
        except ValueError as error:
            raise DatabaseError(f"query: {error}") from None

    def _read_message(self, transaction: Transaction, task_id: str, stage: str, native_id: object) -> Message | None:
        assert self._pipeline.resend
        result = transaction.fetch_rows("resend.message", self._pipeline.resend.message, id=native_id)
        return build_message(result, task_id, stage)
