"""Types and helpers that the Celery and APScheduler integrations share."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import tzinfo
from functools import lru_cache
from typing import Any, NamedTuple

from jobwatch_exporter.client.run import Run
from jobwatch_exporter.client.warnings import log_warning
from jobwatch_exporter.protocol.names import validate_name
from jobwatch_exporter.schedule import resolve_timezone

NamedRunFactory = Callable[[str], Run]

_MAX_NAME_PREFIX_LENGTH = 100


class ScheduledJob(NamedTuple):
    """A job as read from a scheduler."""

    name: str
    settings: dict[str, Any]  # the schedule and time zone, as keys of config.yaml
    is_paused: bool = False
    max_start_delay: float = 0  # seconds of jitter
    unsupported_reason: str = ""  # set if the schedule cannot be converted
    ends_at: float = 0  # epoch seconds; the schedule has no later fire time


def sanitize_job_name(name: str) -> str:
    """Return `name` if it is a valid job name. Otherwise return a valid variant, made unique by a checksum."""
    try:
        return validate_name(name.strip())
    except ValueError:
        characters = (c if c.isprintable() and c not in "{}" else "_" for c in name[:_MAX_NAME_PREFIX_LENGTH])
        return append_checksum("".join(characters).strip(), name)


def append_checksum(name: str, checksum_input: str) -> str:
    return f"{name}-{zlib.crc32(checksum_input.encode(errors='replace')):08x}"


def get_timezone_name(timezone: tzinfo | None) -> str:
    """Return the name of `timezone`. None and tzlocal's placeholder names mean the system time zone."""
    return resolve_timezone().name if timezone is None or str(timezone) in ("local", "localtime") else str(timezone)


@contextmanager
def suppress_and_warn() -> Iterator[None]:
    """Suppress any exception and log it once. Wraps all jobwatch code that runs on a scheduler's threads."""
    try:
        yield
    except Exception as error:
        _warn_once(f"{type(error).__name__}: {error}")


@lru_cache(maxsize=64)
def _warn_once(cause: str) -> None:
    log_warning(f"jobwatch could not process a scheduler event; the scheduler is not affected. {cause}")
