"""Collects the errors in config files, so that all of them are reported at once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MAX_ERRORS = 1000


class ConfigError(Exception):
    """Every error in a config, as one `file:line: message` per line."""


class _ErrorLimitError(Exception):
    """Aborts validation after MAX_ERRORS errors."""


class ErrorCollector:
    """The errors of a config file and of the files that it includes."""

    def __init__(self) -> None:
        self.errors: list[tuple[Path, int, str]] = []

    def add_error(self, path: Path, line: int, message: str) -> None:
        self.errors.append((path, line, message))
        if len(self.errors) >= MAX_ERRORS:
            raise _ErrorLimitError


@contextmanager
def collect_errors() -> Iterator[ErrorCollector]:
    """Yield a collector, and on exit raise its errors as one ConfigError, sorted by file and line."""
    collector = ErrorCollector()
    is_truncated = False
    try:
        yield collector
    except _ErrorLimitError:
        is_truncated = True
    errors = sorted(dict.fromkeys(collector.errors), key=lambda error: error[:2])
    if is_truncated:
        errors.append((*errors[-1][:2], f"stopped after {MAX_ERRORS} errors"))
    if errors:
        raise ConfigError("\n".join(f"{path}:{line}: {message}" for path, line, message in errors))


def redact_key(key: str) -> str:
    """Return the part of `key` that is safe to print. Without a space, `password:secret` is parsed as one key."""
    return re.split("[:=：]", key, maxsplit=1)[0][:60]
