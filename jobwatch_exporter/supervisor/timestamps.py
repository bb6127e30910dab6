"""Parse `created_at` and `updated_at`: ISO 8601 with or without a time zone, or an epoch in any unit."""

import math
from contextlib import suppress
from datetime import UTC, datetime

# A timestamp with no zone is read as UTC, which may make it seem this much older than it is.
MAX_TIMEZONE_SKEW = 12 * 3600
_MAX_EPOCH_SECONDS = 1e11  # in seconds, the year 5138; anything above is in a smaller unit


def parse_epoch(text: str | None) -> float:
    """Return `text` as epoch seconds, or 0 if it is not a time."""
    return _parse_timestamp(text)[0]


def get_creation_time(created_at: str | None, first_seen_at: float) -> float:
    """Return the start of a task's age: `created_at` if it is certainly earlier, or else `first_seen_at`.

    A missing time zone must not make a new task appear hours old.
    """
    created_epoch, max_skew = _parse_timestamp(created_at)
    return created_epoch if created_epoch and created_epoch + max_skew < first_seen_at else first_seen_at


def _parse_timestamp(text: str | None) -> tuple[float, float]:
    """Return epoch seconds, and the maximum seconds by which a missing time zone makes them too early."""
    if not text:
        return 0, 0
    with suppress(ValueError):
        epoch = float(text)
        while _MAX_EPOCH_SECONDS < epoch < math.inf:
            epoch /= 1000
        return epoch if 0 < epoch < math.inf else 0, 0
    with suppress(ValueError):
        parsed_datetime = datetime.fromisoformat(text)
        epoch = max(0, parsed_datetime.replace(tzinfo=parsed_datetime.tzinfo or UTC).timestamp())
        return epoch, 0 if parsed_datetime.tzinfo else MAX_TIMEZONE_SKEW
    return 0, 0
