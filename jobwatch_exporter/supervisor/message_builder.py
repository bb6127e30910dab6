"""Convert the row that `resend.message` returns into a `Message`."""

import json
from typing import Any
from uuid import UUID

from jobwatch_exporter.sql.errors import DatabaseError
from jobwatch_exporter.sql.query_result import QueryResult
from jobwatch_exporter.supervisor.brokers import Message
from jobwatch_exporter.supervisor.row_parser import to_text


def build_message(result: QueryResult, task_id: str, stage: str) -> Message | None:
    """Return the message in `result`, or None if the task is no longer at `stage`.

    Raise DatabaseError if `result` is not a valid message.
    """
    result.require_columns(("stage", "topic", "payload"), "resend.message")
    if len(result.records) > 1:
        raise DatabaseError("resend.message returns more than one row for a task")
    if not result.records:
        return None
    column_values = result.to_mapping(result.records[0])
    try:
        if to_text(column_values["stage"], "stage") != stage:
            return None
        return Message(
            task_id=task_id,
            topic=_to_topic(column_values["topic"]),
            payload=_to_bytes(column_values["payload"], "payload"),
            key=_to_key(column_values.get("key", task_id)),
            headers=_to_headers(column_values.get("headers")),
        )
    except ValueError as error:
        raise DatabaseError(f"resend.message: {error}") from None


def _to_topic(value: object) -> str:
    topic = _to_bytes(value, "topic").decode(errors="surrogateescape")
    if not topic or not topic.isprintable():
        raise ValueError("topic is empty, or not printable text")
    return topic


def _to_key(value: object) -> bytes | None:
    if value is None:
        return None
    return _to_bytes(str(value) if isinstance(value, int | UUID) else value, "key")


def _to_headers(value: Any) -> dict[str, bytes]:
    if value is None:
        return {}
    try:
        headers = value if isinstance(value, dict) else json.loads(value)
        if all(name and name.isprintable() for name in headers.keys()):  # noqa: SIM118
            return {
                name: (header_value if isinstance(header_value, str) else json.dumps(header_value)).encode()
                for name, header_value in headers.items()
            }
    except ValueError, TypeError, AttributeError, RecursionError:
        pass
    raise ValueError('headers is not a JSON object, such as {"tenant": "a"}')


def _to_bytes(value: object, column: str) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="surrogateescape")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    # A driver parses a JSON column, and serializing it again would not reproduce the original bytes.
    reason = "NULL" if value is None else "neither text nor bytes; CAST it to text"
    raise ValueError(f"{column} is {reason}")
