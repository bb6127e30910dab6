"""Create SQLAlchemy engines, and enforce timeouts and read-only transactions in each SQL dialect."""

import math
import time
from functools import partial
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError

from jobwatch_exporter.sql.errors import SetupError

_DRIVER_HINTS = {
    "postgresql": "install psycopg[binary] and write postgresql+psycopg://",
    "mysql": "install PyMySQL and write mysql+pymysql://",
    "mariadb": "install PyMySQL and write mariadb+pymysql://",
    "sqlite": "write sqlite://",
}


def open_engine(url_text: str, timeout: float) -> Engine:
    """Return an engine that connects on first use, with `timeout` in seconds.

    Raise SetupError if the URL or its driver is unusable. The message never includes the URL.
    """
    try:
        url = make_url(url_text)
    except ArgumentError, ValueError:
        raise SetupError("the URL is malformed; percent-encode @ : / in a password") from None
    hint = _DRIVER_HINTS[url.get_backend_name()]
    try:
        if url.get_dialect().is_async:
            raise SetupError(f"an asyncio driver cannot be used; {hint}")
        if url.get_backend_name() == "sqlite":
            return _open_sqlite_engine(url, timeout)
        return _open_server_engine(url, timeout)
    except ImportError, NoSuchModuleError:
        raise SetupError(f"the database driver is not installed; {hint}") from None
    except ArgumentError, ValueError, TypeError:
        raise SetupError("the URL has an option that its driver does not accept") from None


def _open_sqlite_engine(url: URL, timeout: float) -> Engine:
    if url.database in (None, "", ":memory:"):
        raise SetupError("the URL has no database file; give one, as in sqlite:////var/lib/shop/tasks.db")
    if "uri" not in url.query:
        # By default, SQLite creates an empty database at a mistyped path.
        url = url.set(database=f"file:{quote(url.database or '')}")
        url = url.update_query_dict({"uri": "true", "mode": "rw"})
    return create_engine(url, poolclass=NullPool, connect_args={"timeout": timeout})


def _open_server_engine(url: URL, timeout: float) -> Engine:
    # These timeouts free a connection whose server disappeared without closing it.
    seconds = math.ceil(timeout) + 1
    timeouts = {"connect_timeout": seconds}
    if url.get_driver_name() in ("psycopg", "psycopg2"):
        timeouts |= {"keepalives_idle": seconds, "keepalives_interval": seconds}
        timeouts |= {"tcp_user_timeout": 3000 * seconds}
    elif url.get_driver_name() in ("pymysql", "mysqldb"):
        timeouts |= {"read_timeout": seconds, "write_timeout": seconds}
    else:
        timeouts = {}
    return create_engine(
        url,
        connect_args={name: value for name, value in timeouts.items() if name not in url.query},
        # The read that follows a lock must see everything that was committed before it.
        isolation_level="READ COMMITTED",
        pool_pre_ping=True,
        pool_size=1,
        max_overflow=2,
        pool_timeout=timeout,
    )


def begin_transaction(connection: Connection, timeout: float, *, read_only: bool) -> None:
    """Begin a transaction in which the database cancels any statement after `timeout` seconds.

    A write transaction waits only briefly for a row lock. The lock's holder is a live worker, and waiting for it while
    holding its task's row could cause a deadlock that aborts the worker's transaction.
    """
    execute = connection.exec_driver_sql
    milliseconds, seconds = math.ceil(timeout * 1000), math.ceil(timeout)
    if connection.dialect.name == "sqlite":
        driver_connection: Any = connection.connection.driver_connection
        deadline = time.monotonic() + timeout
        driver_connection.set_progress_handler(lambda: time.monotonic() > deadline, 100_000)
        # SQLite allows invalid UTF-8 in a text column, and a payload must be resent byte for byte.
        driver_connection.text_factory = partial(str, errors="surrogateescape")
        execute("PRAGMA query_only = ON" if read_only else "BEGIN IMMEDIATE")
    elif connection.dialect.name == "postgresql":
        execute("SET TRANSACTION READ ONLY" if read_only else "SET LOCAL lock_timeout = '100ms'")
        execute(f"SET LOCAL statement_timeout = {milliseconds}")
    else:
        if getattr(connection.dialect, "is_mariadb", False):
            execute(f"SET SESSION max_statement_time = {timeout}, innodb_lock_wait_timeout = 0")
        else:
            execute(f"SET SESSION max_execution_time = {milliseconds}, innodb_lock_wait_timeout = 1")
        execute(f"SET SESSION lock_wait_timeout = {seconds}")
        if read_only:
            execute("SET SESSION TRANSACTION READ ONLY")
