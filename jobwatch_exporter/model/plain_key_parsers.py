"""Parse the values of the two plain keys, in the formats that real programs write.

Each parser raises ValueError with a message from a small fixed set, because the message becomes a metric label.
"""

import re
from datetime import datetime, tzinfo

from jobwatch_exporter.protocol.constants import MAX_CLOCK_LEAD
from jobwatch_exporter.protocol.durations import MAX_DURATION

MAX_PLAIN_BYTES = 100
CLOCK_SKEW = 60  # seconds by which a reporter's clock may differ from Redis's
# Replaces the value of a key that has another Redis type, such as a hash or a list.
WRONG_TYPE_SENTINEL = b"\0not a string"
JAVA_SERIALIZATION_MAGIC = b"\xac\xed\x00\x05"

_MIN_EPOCH_SECONDS = 100_000_000  # 1973; smaller numbers are counters or dates, not times
_MAX_EPOCH_SECONDS = 100_000_000_000  # larger numbers are milliseconds, microseconds or nanoseconds

_NUMBER_PATTERN = re.compile(rb"[0-9]+(\.[0-9]*)?([eE]\+?[0-9]{1,2})?")
# Java adds the zone's name in brackets.
_ISO_8601_PATTERN = re.compile(rb"([0-9]{4}-[0-9]{2}-[0-9]{2}[Tt ][0-9]{2}:[ -Z]+|[0-9]{8}T[ -Z]+)(\[.*\])?")
_COMPACT_DATE_PATTERN = re.compile(rb"20[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])(([0-9]{2}){0,3}|[0-9]{9})")
# The type markers of Java's JSON serializers: Jackson's format, then fastjson's three formats.
_JAVA_TYPED_VALUE_PATTERN = re.compile(
    rb'\["java\.[\w.]+", ?(.*)\]'
    rb"|([0-9.E]+)[LDF]"
    rb"|new Date\((.*)\)"
    rb'|\{"@type":"java\.[\w.]+","val":(.*)\}'
)
_JACKSON_LOCAL_TIME_PATTERN = re.compile(rb"\[([0-9]{4}(?:, ?[0-9]{1,2}){4,5})(?:, ?[0-9]+)?\]")


def parse_start_time(value: bytes, zone: tzinfo, now: float) -> float:
    """Return the start time in `value` as epoch seconds. A time with no UTC offset is interpreted in `zone`."""
    if len(value) == 13 and value.isdigit() and abs(now - (seconds := int(value) / 1000)) < 10**7:
        return seconds  # fast path for the usual format: recent epoch milliseconds
    text = _unwrap_value(value, "start time")
    if text.isdigit() or _NUMBER_PATTERN.fullmatch(text):
        return _parse_epoch_number(text, now)
    try:
        if match := _ISO_8601_PATTERN.fullmatch(text.upper()):
            return _convert_to_timestamp(datetime.fromisoformat(match[1].decode()), zone, now)
        if match := _JACKSON_LOCAL_TIME_PATTERN.fullmatch(text):
            year, month, day, hour, minute, second = [*map(int, match[1].split(b",")), 0][:6]
            return _convert_to_timestamp(datetime(year, month, day, hour, minute, second), zone, now)
    except ValueError, OverflowError:
        pass
    raise _build_format_error()


def parse_plain_duration(value: bytes) -> float:
    """Return the duration in `value`, which is in milliseconds, as seconds."""
    text = _unwrap_value(value, "duration")
    if not (text.isdigit() or _NUMBER_PATTERN.fullmatch(text)):
        raise ValueError("the duration is not a number of milliseconds")
    if (seconds := float(text) / 1000) > MAX_DURATION:
        raise ValueError("the duration is longer than ten years")
    return seconds


def _parse_epoch_number(text: bytes, now: float) -> float:
    """Return epoch seconds, inferring the unit of `text` from its magnitude."""
    seconds = float(text)
    for _ in range(3):
        if seconds < _MAX_EPOCH_SECONDS:
            break
        seconds /= 1000
    if now - MAX_DURATION <= seconds <= now + MAX_CLOCK_LEAD:
        return seconds
    if _COMPACT_DATE_PATTERN.fullmatch(text):
        raise ValueError(
            "the start time is a date with no separators, not epoch milliseconds, epoch seconds or ISO 8601"
        )
    if not _MIN_EPOCH_SECONDS <= seconds < _MAX_EPOCH_SECONDS:
        raise _build_format_error()
    if seconds < now:
        raise ValueError("the start time is over ten years old, so it is not an epoch time")
    return seconds


def _convert_to_timestamp(date_time: datetime, zone: tzinfo, now: float) -> float:
    date_time = date_time.replace(tzinfo=date_time.tzinfo or zone)
    seconds, second_fold_seconds = date_time.timestamp(), date_time.replace(fold=1).timestamp()
    if seconds < _MIN_EPOCH_SECONDS:
        raise _build_format_error()
    # A local time in a DST overlap is ambiguous: use the later instant unless it is in the future.
    return max(seconds, second_fold_seconds) if second_fold_seconds <= now + CLOCK_SKEW else seconds


def _build_format_error() -> ValueError:
    return ValueError("the start time is not epoch milliseconds, epoch seconds or ISO 8601")


def _unwrap_value(value: bytes, subject: str) -> bytes:
    """Return `value` without whitespace, quotes or a Java type marker. `subject` names the key in error messages."""
    if len(value) < MAX_PLAIN_BYTES and value.isdigit():
        return value
    if value == WRONG_TYPE_SENTINEL:
        raise ValueError(f"the key of the {subject} is not a Redis string")
    if value.startswith(JAVA_SERIALIZATION_MAGIC):
        raise ValueError(f"the {subject} is a serialized Java object; use StringRedisTemplate")
    if len(value) > MAX_PLAIN_BYTES:
        raise ValueError(f"the {subject} is longer than {MAX_PLAIN_BYTES} bytes")
    if typed_match := _JAVA_TYPED_VALUE_PATTERN.fullmatch(value := value.strip()):
        value = typed_match[typed_match.lastindex or 0]
    return value[1:-1] if value.startswith(b'"') and value.endswith(b'"') else value
