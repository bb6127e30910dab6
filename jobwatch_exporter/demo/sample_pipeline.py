"""A small order pipeline, on SQLite and Redis Streams, that loses one message."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from jobwatch_exporter.storage.connection import REDIS_ERRORS, RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url

STAGES = ("charge", "pack", "ship")
ORDER_INTERVAL = 1.0
LOST_ORDER_ID, LOST_STAGE = 3, "pack"


def create_pipeline_config(directory: Path) -> dict[str, Any]:
    """Create the task table in `directory`, and return the `pipelines` entry that monitors it."""
    with closing(sqlite3.connect(_get_database_path(directory))) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(
            "CREATE TABLE IF NOT EXISTS task"
            " (id INTEGER PRIMARY KEY AUTOINCREMENT, stage TEXT, topic TEXT, payload TEXT)"
        )
    return {
        "name": "orders",
        "database": f"sqlite:///{_get_database_path(directory)}",
        "query": "SELECT id, stage FROM task ORDER BY id",
        "item_budget": "2s",
        "grace": "5s",
        "poll": "1s",
        "resend": {
            "message": "SELECT stage, topic, payload FROM task WHERE id = :id",
            "redis_stream": {},
            "existing": True,  # the first orders may be created before the supervisor's first poll
        },
    }


def run_pipeline(
    directory: Path, redis_url: str, stop_event: threading.Event, print_message: Callable[[str], None]
) -> None:
    """Create and process orders until `stop_event` is set."""
    with (
        closing(sqlite3.connect(_get_database_path(directory), isolation_level=None)) as database,
        closing(RedisConnection(parse_redis_url(redis_url))) as connection,
    ):
        order_service = _OrderService(database, connection, print_message)
        next_order_at = time.monotonic()
        while not stop_event.wait(0.5):  # the duration of each stage
            try:
                order_service.process_messages()
                if time.monotonic() >= next_order_at:
                    next_order_at = time.monotonic() + ORDER_INTERVAL
                    order_service.create_order()
            except REDIS_ERRORS:
                continue  # the supervisor resends any lost message


def _get_database_path(directory: Path) -> Path:
    return directory.resolve() / "orders.db"


def _get_stream_key(stage: str) -> str:
    return f"orders:{stage}"


class _OrderService:
    """The application that produces and consumes the pipeline's messages. It is not instrumented for jobwatch."""

    def __init__(
        self, database: sqlite3.Connection, connection: RedisConnection, print_message: Callable[[str], None]
    ) -> None:
        self._database = database
        self._connection = connection
        self._print_message = print_message
        self._last_entry_ids = {_get_stream_key(stage): b"0" for stage in STAGES}

    def create_order(self) -> None:
        [(order_id,)] = self._database.execute(
            "INSERT INTO task (stage, topic) VALUES (?, ?) RETURNING id",
            (STAGES[0], _get_stream_key(STAGES[0])),
        )
        self._advance_order(order_id, STAGES[0])

    def process_messages(self) -> None:
        for stream, entries in self._connection.client.xread(self._last_entry_ids):
            for entry_id, fields in entries:
                self._last_entry_ids[stream.decode()] = entry_id
                message = json.loads(fields[b"payload"])
                self._finish_stage(message["order"], message["stage"])

    def _finish_stage(self, order_id: int, stage: str) -> None:
        stage_query = "SELECT 1 FROM task WHERE id = ? AND stage = ?"
        if not self._database.execute(stage_query, (order_id, stage)).fetchall():
            return  # a duplicate message
        if stage != STAGES[-1]:
            self._advance_order(order_id, STAGES[STAGES.index(stage) + 1])
            return
        self._database.execute("DELETE FROM task WHERE id = ?", (order_id,))
        if order_id == LOST_ORDER_ID:
            self._print_message(f"Order {order_id} has recovered: its message was resent, and it has shipped.")

    def _advance_order(self, order_id: int, stage: str) -> None:
        """Move the order to `stage` and publish its message, except for the one message that the demo drops."""
        payload = json.dumps({"order": order_id, "stage": stage})
        self._database.execute(
            "UPDATE task SET stage = ?, topic = ?, payload = ? WHERE id = ?",
            (stage, _get_stream_key(stage), payload, order_id),
        )
        if (order_id, stage) == (LOST_ORDER_ID, LOST_STAGE):
            self._print_message(f"The message that moves order {order_id} to stage {stage!r} was lost.")
        else:
            self._connection.client.xadd(_get_stream_key(stage), {"payload": payload}, maxlen=1000)
