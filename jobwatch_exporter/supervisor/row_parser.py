"""Parse the rows of a pipeline's query. Each is validated separately, so an invalid row affects no other."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from operator import itemgetter
from typing import Any
from uuid import UUID

from msgspec import Struct

from jobwatch_exporter.protocol.names import MAX_NAME_LENGTH
from jobwatch_exporter.sql.query_result import QueryResult

MAX_ITEMS = 1_000_000_000
OPTIONAL_COLUMNS = ("items", "created_at", "updated_at")


class TaskRow(Struct, gc=False):
    """A valid row of the query."""

    id: str
    stage: str
    items: float
    # As the driver returned them, for binding to :id and :stage.
    native_id: object
    native_stage: object
    # Text, or None if there is no such column. NULL is the empty string.
    created_at: str | None
    updated_at: str | None


class RowChanges(Struct):
    """The difference between the rows of one poll and those of the previous poll."""

    rows: dict[str, TaskRow] = {}  # new or changed, by id
    removed_ids: set[str] = set()
    invalid_ids: set[str] = set()  # tasks that are open, but whose rows are invalid
    invalid_row_count: int = 0
    first_error: str = ""


class RowParser:
    """Parses only the rows that changed, because parsing every row would take far longer than the query."""

    def __init__(self) -> None:
        self._previous_records: dict[object, Sequence[Any]] = {}  # the last poll's valid records, by native id
        self._invalid_ids: set[str] = set()

    def parse_changes(self, result: QueryResult, open_ids: Collection[str]) -> RowChanges:
        """Return how `result` differs from the previous poll, after which the tasks `open_ids` were open.

        Raise DatabaseError if a required column is missing.
        """
        result.require_columns(("id", "stage"), "query")
        result = result.select_columns(["id", "stage", *filter(result.columns.__contains__, OPTIONAL_COLUMNS)])
        records, id_index = result.records, result.columns.index("id")
        previous_records, self._previous_records = self._previous_records, {}
        with suppress(TypeError):  # an unhashable id, such as an array, whose row is invalid
            self._previous_records = dict(zip(map(itemgetter(id_index), records), records, strict=True))
        if len(self._previous_records) < len(records):  # only a full parse finds a duplicate id
            previous_records, self._previous_records = {}, {}
        if previous_records:
            pop_previous = previous_records.pop
            records = [record for record in records if pop_previous(record[id_index], None) != record]
            open_ids = {to_text(native_id, "id") for native_id in previous_records} | self._invalid_ids
        changes = self._parse_records(result, records)
        changes.removed_ids = set(open_ids).difference(changes.rows, changes.invalid_ids)
        self._invalid_ids = changes.invalid_ids
        return changes

    def _parse_records(self, result: QueryResult, records: Sequence[Sequence[Any]]) -> RowChanges:
        changes = RowChanges()
        for record in records:
            column_values, task_id = result.to_mapping(record), None
            try:
                task_id = to_text(column_values["id"], "id")
                row = parse_row(column_values)
                if changes.rows.setdefault(row.id, row) is not row:
                    raise ValueError("the query returns it more than once")
            except ValueError as error:
                if not changes.invalid_row_count:
                    location = f"task {task_id}" if task_id else f"row {_get_row_number(result, record)}"
                    changes.first_error = f"{location}: {error}"
                changes.invalid_row_count += 1
                if task_id:
                    changes.invalid_ids.add(task_id)
                if self._previous_records:
                    del self._previous_records[column_values["id"]]
        changes.invalid_ids.difference_update(changes.rows)  # a duplicate id keeps its valid row
        return changes


def parse_row(column_values: dict[str, Any]) -> TaskRow:
    """Return the row with `column_values`. Raise ValueError if one of them is invalid."""
    return TaskRow(
        id=to_text(column_values["id"], "id"),
        stage=to_text(column_values["stage"], "stage"),
        items=_parse_items(column_values.get("items")),
        native_id=column_values["id"],
        native_stage=column_values["stage"],
        created_at=_parse_timestamp(column_values, "created_at"),
        updated_at=_parse_timestamp(column_values, "updated_at"),
    )


def to_text(value: object, column: str) -> str:
    """Convert an id or a stage to text. Raise ValueError, without the value, which might be a payload."""
    if isinstance(value, str | int | float | Decimal | UUID):
        text = str(value)
    elif isinstance(value, bytes | memoryview):
        text = value.hex()
    else:
        raise ValueError(f"{column} is {'NULL' if value is None else 'neither text nor a number'}")
    if not 0 < len(text) <= MAX_NAME_LENGTH or not text.isprintable():
        raise ValueError(f"{column} must be 1 to {MAX_NAME_LENGTH} printable characters")
    return text


def _parse_items(value: Any) -> float:
    try:
        items = 1 if value is None else float(value)
    except TypeError, ValueError, OverflowError:
        raise ValueError("items is not a number") from None
    if not 0 <= items <= MAX_ITEMS:
        raise ValueError(f"items must be from 0 to {MAX_ITEMS:,}")
    return items


def _parse_timestamp(column_values: dict[str, Any], column: str) -> str | None:
    if column not in column_values:
        return None
    value = column_values[column]
    if isinstance(value, datetime) and value.tzinfo:
        with suppress(OverflowError):
            value = value.astimezone(UTC)  # the read and write sessions may have different time zones
    text = "" if value is None else str(value)
    if len(text) > MAX_NAME_LENGTH or not text.isprintable():
        raise ValueError(f"{column} is not a timestamp")
    return text


def _get_row_number(result: QueryResult, record: Sequence[Any]) -> int:
    return next(row_number for row_number, candidate in enumerate(result.records, 1) if candidate is record)
