"""Run transactions with a timeout, and translate their errors into redacted DatabaseErrors."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from sqlalchemy import Connection, text

from jobwatch_exporter.sql import error_redaction
from jobwatch_exporter.sql.engines import begin_transaction, open_engine
from jobwatch_exporter.sql.errors import DatabaseError, RowLockedError, SetupError
from jobwatch_exporter.sql.query_result import QueryResult

# Extra seconds for the database to enforce the timeout itself, before the caller stops waiting.
TIMEOUT_MARGIN = 2.0


class Transaction:
    """A transaction that is rolled back unless `commit` is called.

    Each `config_key` names the statement in error messages.
    """

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout

    def fetch_rows(self, config_key: str, statement: str, max_rows: int = 2, **parameters: object) -> QueryResult:
        """Execute `statement` and return up to `max_rows` of its rows. Raise DatabaseError."""
        with (
            _translate_errors(config_key, self._timeout),
            self._connection.execute(text(statement), parameters) as result,
        ):
            columns = [name.lower() for name in result.keys()]  # noqa: SIM118
            # The driver's plain tuples are much faster than SQLAlchemy's rows.
            return QueryResult(columns, result.cursor.fetchmany(max_rows))

    def execute_write(self, config_key: str, statement: str, **parameters: object) -> int:
        """Execute `statement` and return the count of changed rows, or -1 if it is unknown. Raise DatabaseError."""
        with (
            _translate_errors(config_key, self._timeout),
            self._connection.execute(text(statement), parameters) as result,
        ):
            return result.rowcount

    def commit(self) -> None:
        self._connection.commit()


class DatabaseClient:
    """A connection pool for one database URL. No call blocks longer than `timeout` plus `TIMEOUT_MARGIN` seconds."""

    def __init__(self, config_key: str, url: str, timeout: float, *, read_only: bool) -> None:
        try:
            self._engine = open_engine(url, timeout)
        except SetupError as error:
            raise SetupError(f"{config_key}: {error}") from None
        self.dialect = self._engine.dialect.name
        self._timeout = timeout
        self._is_read_only = read_only

    def run_transaction[T](self, config_key: str, operation: Callable[[Transaction], T]) -> T:
        """Call `operation` in a new transaction and return its result. Raise DatabaseError.

        It runs on a separate thread, because a read from an unresponsive server cannot be interrupted.
        """
        future: Future[T] = Future()

        def run_operation() -> None:
            try:
                with _translate_errors(config_key, self._timeout), self._engine.connect() as connection:
                    begin_transaction(connection, self._timeout, read_only=self._is_read_only)
                    result = operation(Transaction(connection, self._timeout))
                future.set_result(result)
            except DatabaseError as error:
                future.set_exception(error)

        threading.Thread(target=run_operation, name="jobwatch-database", daemon=True).start()
        try:
            return future.result(self._timeout + TIMEOUT_MARGIN)
        except TimeoutError:
            raise DatabaseError(f"{config_key}: {error_redaction.format_timeout_error(self._timeout)}") from None

    def close(self) -> None:
        self._engine.dispose()


@contextmanager
def _translate_errors(config_key: str, timeout: float) -> Iterator[None]:
    """Convert any exception into a redacted DatabaseError, or a RowLockedError for a lock conflict."""
    try:
        yield
    except DatabaseError:
        raise
    except Exception as error:  # drivers raise more exception types than SQLAlchemy wraps
        error_class = RowLockedError if error_redaction.is_lock_error(error) else DatabaseError
        raise error_class(f"{config_key}: {error_redaction.format_error(error, timeout)}") from None
