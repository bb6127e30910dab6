"""Interpret the time fields of a crontab entry as Debian's cron 3.0pl1 and cronie do."""

import re
from functools import lru_cache

from jobwatch_exporter.instrumentation.crontab.parser import CrontabEntry
from jobwatch_exporter.schedule import validate_crontab_expression
from jobwatch_exporter.schedule.field_parser import HOUR, MINUTE, MONTH, MONTHDAY, WEEKDAY_TO_7

# Each field, with the length of its unit in seconds.
_FIELDS = (
    (MINUTE, 60),
    (HOUR, 3600),
    (MONTHDAY, 86_400),
    (MONTH, 31 * 86_400),
    (WEEKDAY_TO_7, 86_400),
)
_MAX_RANDOM_DELAY_MINUTES = 24 * 60  # cronie ignores a larger RANDOM_DELAY
_SIXTH_FIELD = re.compile(r"(?:[0-9*?][0-9*,/#L-]*|[A-Z]{3}(?:[,-][A-Z]{3})+)\s")
# A large crontab repeats a few expressions many times.
_validate_expression_cached = lru_cache(maxsize=4096)(validate_crontab_expression)
_LAST_DAY_TEST = 'test "$(date -d tomorrow +%d)" = 01'


def validate_time_fields(entry: CrontabEntry) -> None:
    """Raise ValueError for syntax that cron rejects, including a sixth time field at the start of the command."""
    if entry.dialect != "unix":  # validated when it was parsed
        return
    if _SIXTH_FIELD.match(entry.command):
        raise ValueError("the entry has more than five time fields; for supercronic, pass --format supercronic")
    _validate_expression_cached(entry.time_fields)


def convert_to_date_test(time_fields: str) -> tuple[str, str] | None:
    """Return standard time fields and a shell date test that together are equivalent to `time_fields`.

    Return None unless `time_fields` has a simple use of `L` or `#`.
    """
    match time_fields.upper().split():
        case [minute, hour, "L", month, "*"]:
            return f"{minute} {hour} 28-31 {month} *", _LAST_DAY_TEST
        case [minute, hour, "*", month, day] if match := re.fullmatch(r"(\w+?)(?:L|#([1-5]))", day):
            nth_weekday_test = f'test "$((($(date +%-d) + 6) / 7))" = {match[2]}'
            last_weekday_test = 'test "$(date -d "7 days" +%m)" != "$(date +%m)"'
            return f"{minute} {hour} * {month} {match[1]}", nth_weekday_test if match[2] else last_weekday_test
    return None


def resolve_random_ranges(time_fields: str) -> tuple[str, float]:
    """Return `time_fields` with each random range replaced by its start, and the maximum delay in seconds.

    cronie picks a random value from a range such as `0~30`; Debian's cron reads it as 0. Raise ValueError for an
    invalid range.
    """
    if "~" not in time_fields or time_fields.startswith("@"):
        return time_fields, 0
    fields, delay_seconds = [], 0
    for text, (field, unit_seconds) in zip(time_fields.split(), _FIELDS, strict=True):
        items, max_range_width = text.split(","), 0
        for index, item in enumerate(items):
            if match := re.fullmatch(r"(\w*)~(\w*)", item.upper()):
                low = field.parse_value(match[1]) if match[1] else field.min_value
                high = field.parse_value(match[2]) if match[2] else field.max_value
                if low > high:
                    raise field.build_error(item, "the start of a random range must not exceed its end")
                items[index], max_range_width = str(low), max(max_range_width, high - low)
        fields.append(",".join(items))
        delay_seconds += max_range_width * unit_seconds
    return " ".join(fields), delay_seconds


def parse_random_delay(value: str) -> float:
    """Return the maximum start delay in seconds for a value of cronie's RANDOM_DELAY, which is in minutes."""
    minutes_match = re.match(r"\s*([0-9]{1,9})", value)
    return int(minutes_match[1]) * 60 if minutes_match and int(minutes_match[1]) <= _MAX_RANDOM_DELAY_MINUTES else 0
