"""Parse one field of a cron expression into a set of numbers.

croniter's parser is not used, because it differs from every scheduler. For example, it expands `5-5` to the whole
field.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from jobwatch_exporter.schedule.errors import ScheduleError

_MONTH_NAMES = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_WEEKDAY_NAMES = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_ITEM_PATTERN = re.compile(r"(?:(?P<first>\w+)(?:-(?P<last>\w+))?|\*)(?:/(?P<step>[0-9]{1,9}))?")


class FieldSpec(NamedTuple):
    """The display name, the value range and the value names of a cron field."""

    title: str
    min_value: int
    max_value: int
    names: tuple[str, ...] = ()  # of `min_value` and the following values

    @property
    def size(self) -> int:
        return self.max_value - self.min_value + 1

    def build_error(self, text: str, cause: str) -> ScheduleError:
        return ScheduleError(f"bad {self.title} {text[:40]!r}: {cause}")

    def parse_value(self, token: str) -> int:
        """Return the number for `token`: digits, or three or more letters of a name. Raise ScheduleError otherwise."""
        for number, name in enumerate(self.names, self.min_value):
            if len(token) >= 3 and name.startswith(token):
                return number
        if not re.fullmatch("[0-9]{1,9}", token) or not self.min_value <= int(token) <= self.max_value:
            names_hint = f" or a name such as {self.names[1][:3]}" if self.names else ""
            raise self.build_error(token, f"expected {self.min_value} to {self.max_value}{names_hint}")
        return int(token)


SECOND = FieldSpec("second", 0, 59)
MINUTE = FieldSpec("minute", 0, 59)
HOUR = FieldSpec("hour", 0, 23)
MONTHDAY = FieldSpec("day of month", 1, 31)
MONTH = FieldSpec("month", 1, 12, tuple(_MONTH_NAMES.split()))
YEAR = FieldSpec("year", 1970, 2199)
WEEKDAY = FieldSpec("day of week", 0, 6, tuple(_WEEKDAY_NAMES.split()))
WEEKDAY_TO_7 = WEEKDAY._replace(max_value=7)  # 7 is also Sunday


class FieldItem(NamedTuple):
    """One item of a list: `5`, `1-5`, `*`, or any of them with a step."""

    field: FieldSpec
    text: str
    first_token: str | None  # None for `*`
    last_token: str | None
    first: int
    last: int  # the field's `max_value` for `5/15`
    step: int | None

    @classmethod
    def parse(cls, text: str, field: FieldSpec) -> FieldItem:
        """Parse `text` as an item of `field`. Raise ScheduleError if it is invalid."""
        match = _ITEM_PATTERN.fullmatch(text)
        if not match:
            cause = "expected a value, *, a range such as 1-5 or a step such as */5"
            raise field.build_error(text, cause)
        first, last = field.min_value, field.max_value
        if match["first"]:
            first = field.parse_value(match["first"])
            if match["last"] or not match["step"]:
                last = field.parse_value(match["last"] or match["first"])
        step = int(match["step"]) if match["step"] else None
        return cls(field, text, match["first"], match["last"], first, last, step)

    @property
    def is_open_ended(self) -> bool:
        """Whether the item has a start and a step but no end, as in `5/15`."""
        return bool(self.first_token) and not self.last_token and self.step is not None

    def build_error(self, cause: str) -> ScheduleError:
        return self.field.build_error(self.text, cause)

    def expand_ascending(self) -> Sequence[int]:
        """Return the item's numbers. Raise ScheduleError for a descending range."""
        if self.first > self.last:
            raise self.build_error("a range may not run backwards in this dialect")
        return self.expand_wrapping()

    def expand_wrapping(self) -> Sequence[int]:
        """Return the item's numbers. A descending range such as `22-2` wraps around the end of the field."""
        if self.step == 0:
            raise self.build_error("the step must be 1 or more")
        min_value, size = self.field.min_value, self.field.size
        last = self.last if self.last >= self.first else self.last + size
        return [(number - min_value) % size + min_value for number in range(self.first, last + 1, self.step or 1)]


def expand_items(
    items: Iterable[str],
    field: FieldSpec,
    item_expander: Callable[[FieldItem], Iterable[int]] = FieldItem.expand_ascending,
) -> frozenset[int]:
    """Return the numbers of all `items`. `item_expander` is the dialect's rule for one item."""
    return frozenset().union(*(_expand_item(item, field, item_expander) for item in items))


@lru_cache(maxsize=4096)  # thousands of expressions share a few distinct items
def _expand_item(item: str, field: FieldSpec, item_expander: Callable[[FieldItem], Iterable[int]]) -> frozenset[int]:
    return frozenset(item_expander(FieldItem.parse(item, field)))


def group_consecutive(numbers: Iterable[int]) -> list[list[int]]:
    """Sort `numbers`, and split them into groups of consecutive values."""
    groups = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    return [[number for _, number in group] for _, group in groups]
