"""Parsing of the plain keys and the run record."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobwatch_exporter import Schedule
from jobwatch_exporter.model.run_record import parse_shard_record

SHANGHAI = ZoneInfo("Asia/Shanghai")
NOW = datetime(2027, 1, 5, 1, tzinfo=UTC).timestamp()


def parse_record(start=None, run_record=None, duration=None):
    return parse_shard_record((start, run_record, duration), Schedule.every(300, "Asia/Shanghai"), NOW)


@pytest.mark.parametrize(
    "text",
    [
        "1799110800000",
        "1799110800",
        "1799110800.000",
        "1.7991108E12",
        '"1799110800000"',
        "1799110800\n",
        "2027-01-05T01:00:00Z",
        "2027-01-05 09:00:00",
        "2027-01-05T09:00",
        '"2027-01-05T09:00:00.000+0800"',
        "2027-01-05T09:00:00.000000000+08:00[Asia/Shanghai]",
        "20270105T010000Z",
        "1799110800000000\n",
        "1799110800000000000",
        '["java.util.Date",1799110800000]',
        '["java.lang.Long", 1799110800000]',
        '["java.time.Instant",1799110800.000000000]',
        '["java.time.LocalDateTime","2027-01-05T09:00:00"]',
        '["java.time.LocalDateTime",[2027,1,5,9,0]]',
        "[2027,1,5,9,0,0,123]",
        "1799110800000L",
        "new Date(1799110800000)",
        '{"@type":"java.sql.Timestamp","val":1799110800000}',
    ],
)
def test_supported_start_formats_parse_to_same_timestamp(text):
    assert parse_record(text.encode()).start == NOW


@pytest.mark.parametrize(
    ("value", "expected_cause"),
    [
        (b"", "not epoch"),
        (b"0", "not epoch"),
        (b"20270105", "not epoch"),
        (b"-1799110800", "not epoch"),
        (b"nan", "not epoch"),
        (b"2027-01-05", "not epoch"),
        (b"2027-13-05 09:00:00", "not epoch"),
        (b"Tue Jan 05 09:00:00 CST 2027", "not epoch"),
        (b"1799110800000000000000", "not epoch"),
        (b"202701042322", "a date with no separators"),
        (b"2027010423", "a date with no separators"),
        (b"20270104232200", "a date with no separators"),
        (b"20270104232200123", "a date with no separators"),
        (b"1152315401210", "over ten years old"),
        (b"[2027,13,5,9,0]", "not epoch"),
        (b"1799111101", "more than 5 minutes ahead"),
        (b"\xac\xed\x00\x05t\x00\r1799110800000", "StringRedisTemplate"),
        (b"1" * 101, "longer than 100 bytes"),
    ],
)
def test_unsupported_start_is_invalid_and_has_no_timestamp(value, expected_cause):
    record = parse_record(value)
    assert expected_cause in record.invalid_cause
    assert record.start is None


def test_start_five_minutes_ahead_is_valid():
    assert parse_record(b"1799111100").start == NOW + 300


@pytest.mark.parametrize("value", [b"-1", b"fast", b"inf", b"1799110800000"])
def test_invalid_duration_invalidates_record(value):
    assert "duration" in parse_record(b"1799110800", duration=value).invalid_cause


@pytest.mark.parametrize(
    ("value", "expected_cause"),
    [
        (b"{", "corrupt"),
        (b'{"format": 1, "open": 3}', "corrupt"),
        (b'{"format": 1, "x": ' + b"[" * 16000, "corrupt"),
        (b'{"format": 2}', "newer format"),
        (b'{"format": 2, "open": "anything"}', "newer format"),
        (b" " * 40000, "longer than 32768 bytes"),
    ],
    ids=range(6),
)
def test_invalid_run_record_reports_cause(value, expected_cause):
    assert expected_cause in parse_record(run_record=value).invalid_cause


def test_plain_duration_older_than_run_record_is_ignored():
    run_record = b'{"format": 1, "start": 1799110000000}'
    assert parse_record(b"1799110000000", run_record, b"999").plain_duration is None
    assert parse_record(b"1799110700000", run_record, b"999").plain_duration == 0.999


@given(st.datetimes(datetime(1980, 1, 1), datetime(2027, 1, 1)), st.sampled_from("T "))
def test_local_time_is_parsed_in_job_timezone(local_time, separator):
    local_time = local_time.replace(fold=0)
    expected = local_time.replace(tzinfo=SHANGHAI).timestamp()
    assert parse_record(local_time.isoformat(separator).encode()).start == expected


KEY_VALUES = st.none() | st.binary(max_size=20) | st.text('0123456789-:TZ+. "e').map(str.encode)


@given(KEY_VALUES, KEY_VALUES, KEY_VALUES)
def test_arbitrary_bytes_yield_cause_or_plausible_start(start, runs, duration):
    record = parse_record(start, runs, duration)
    assert record.invalid_cause or start is None or 1e8 <= record.start <= NOW + 300


@pytest.mark.parametrize("offset", ["+02:00", "+01:00"])
def test_ambiguous_local_time_resolves_to_latest_past_timestamp(offset):
    start = datetime.fromisoformat(f"2026-10-25T02:30:00{offset}").timestamp()
    raw_values = b"2026-10-25 02:30:00", None, None
    assert parse_shard_record(raw_values, Schedule.every(300, "Europe/Berlin"), start + 10).start == start


def test_switch_to_plain_keys_discards_stale_run_record():
    run_record = b'{"format": 1, "start": 1799110000000, "streak": 1}'
    assert parse_record(b"1799110300000", run_record).run_record.consecutive_failures == 1
    assert parse_record(b"1799110700000", run_record).run_record is None


@pytest.mark.parametrize("value", [b"1500L", b"1500.0D", b'["java.lang.Long",1500]'])
def test_duration_with_java_type_marker_is_parsed(value):
    assert parse_record(b"1799110000", duration=value).plain_duration == 1.5
