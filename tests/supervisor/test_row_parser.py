"""Parsing and validation of a query's rows and timestamps."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobwatch_exporter.sql.errors import DatabaseError
from jobwatch_exporter.sql.query_result import QueryResult
from jobwatch_exporter.supervisor.row_parser import RowParser
from jobwatch_exporter.supervisor.timestamps import get_creation_time, parse_epoch

COLUMNS = ["id", "stage", "items"]


def parse_rows(columns, records):
    return RowParser().parse_changes(QueryResult(columns, records), ())


def test_columns_match_by_name_and_items_default_to_one():
    [(task_id, row)] = parse_rows(["note", "stage", "id"], [("x", 2, 7)]).rows.items()
    assert (task_id, row.stage, row.items) == ("7", "2", 1)


@pytest.mark.parametrize(("items", "expected_items"), [(None, 1), (0, 0), (Decimal("2.5"), 2.5), ("3", 3)])
def test_items_accepts_any_numeric_type(items, expected_items):
    assert parse_rows(COLUMNS, [(1, 1, items)]).rows["1"].items == expected_items


@pytest.mark.parametrize(
    ("native_id", "text"),
    [("订单-1", "订单-1"), (Decimal(5), "5"), (b"\xff\0", "ff00"), (UUID(int=1), str(UUID(int=1)))],
)
def test_id_is_converted_to_text_and_keeps_native_value(native_id, text):
    assert parse_rows(COLUMNS, [(native_id, 1, 1)]).rows[text].native_id == native_id


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [
        ((None, 1, 1), "row 2: id is NULL"),
        (("a\nb", 1, 1), "row 2: id must be 1 to 200 printable characters"),
        (("x" * 201, 1, 1), "row 2: id must be 1 to 200 printable characters"),
        ((2, None, 1), "task 2: stage is NULL"),
        ((2, {"a": 1}, 1), "task 2: stage is neither text nor a number"),
        ((2, 1, "secret"), "task 2: items is not a number"),
        ((2, 1, -1), "task 2: items must be from 0 to 1,000,000,000"),
        ((2, 1, float("nan")), "task 2: items must be from 0 to 1,000,000,000"),
        ((1, 2, 1), "task 1: the query returns it more than once"),
    ],
)
def test_invalid_row_is_reported_without_affecting_other_rows(row, expected_error):
    changes = parse_rows(COLUMNS, [(1, 1, 1), row, (3, 1, 1)])
    assert (list(changes.rows), changes.invalid_row_count, changes.first_error) == (["1", "3"], 1, expected_error)


def test_missing_column_fails_poll_without_rows():
    with pytest.raises(DatabaseError, match="query returns no column named stage"):
        parse_rows(["id", "state"], [])


VALUE_STRATEGY = st.one_of(st.none(), st.integers(), st.floats(), st.decimals(), st.text(), st.binary(), st.just([]))


@given(st.lists(st.tuples(VALUE_STRATEGY, VALUE_STRATEGY, VALUE_STRATEGY)))
def test_every_row_is_parsed_or_reported(records):
    changes = parse_rows(COLUMNS, records)
    assert len(changes.rows) + changes.invalid_row_count == len(records)


SMALL_ROW_STRATEGY = st.tuples(
    st.sampled_from([1, 2, 3, 4, None, (), "a\nb"]),
    st.sampled_from([1, 2, None]),
    st.sampled_from([1, 2, "many"]),
)


@given(st.lists(st.lists(SMALL_ROW_STRATEGY, max_size=4), max_size=6))
def test_incremental_parse_matches_full_parse(polls):
    parser, tracked_rows = RowParser(), {}
    for records in polls:
        changes = parser.parse_changes(QueryResult(COLUMNS, records), tracked_rows)
        full_parse = parse_rows(COLUMNS, records)
        for task_id in changes.removed_ids:
            del tracked_rows[task_id]
        tracked_rows |= changes.rows | dict.fromkeys(changes.invalid_ids)
        assert tracked_rows == full_parse.rows | dict.fromkeys(full_parse.invalid_ids)
        assert changes.invalid_row_count == full_parse.invalid_row_count
        assert changes.first_error == full_parse.first_error


NOON = datetime(2026, 1, 1, 12, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "value",
    [
        datetime(2026, 1, 1, 12),
        datetime(2026, 1, 1, 20, tzinfo=timezone(timedelta(hours=8))),
        "2026-01-01T12:00:00Z",
        "2026-01-01 13:00:00.000+01",
        *(NOON, int(NOON), Decimal(NOON), int(NOON) * 1000, int(NOON) * 10**9),
    ],
    ids=str,
)
def test_time_accepts_timestamp_or_epoch_in_any_unit(value):
    row = parse_rows(["id", "stage", "created_at"], [(1, 1, value)]).rows["1"]
    assert parse_epoch(row.created_at) == NOON


@pytest.mark.parametrize("text", [None, "", "0000-00-00 00:00:00", "soon", "nan", "inf", "-1"])
def test_invalid_created_at_falls_back_to_first_seen(text):
    assert get_creation_time(text, NOON) == NOON


@pytest.mark.parametrize(
    ("created_at", "hours"),
    [
        ("2026-01-01 04:00", 0),
        ("2026-01-01 04:00Z", 8),
        ("2025-12-30 12:00", 48),
        ("2027-01-01", 0),
    ],
)
def test_missing_timezone_or_clock_skew_does_not_inflate_age(created_at, hours):
    assert NOON - get_creation_time(created_at, NOON) == hours * 3600
