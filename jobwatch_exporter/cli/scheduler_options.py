"""The crontab and systemd options that `register` and `wrap` share."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from jobwatch_exporter.instrumentation.crontab.parser import MAX_CRONTAB_BYTES, CrontabFormat
from jobwatch_exporter.model.scan_result import SourceError


def add_scheduler_options(parser: argparse.ArgumentParser) -> None:
    """Add `--format` and `--user`."""
    parser.add_argument(
        "--format",
        choices=get_args(CrontabFormat),
        help="a system crontab has a user field after the time fields (default: user or system, as the file shows)",
    )
    parser.add_argument("--user", action="store_true", help="with --systemd: query the user's service manager")


def get_crontab_format(arguments: argparse.Namespace) -> CrontabFormat | None:
    """Return `--format`, else "system" for /etc/crontab or a file in cron.d, else None (infer from the content)."""
    path = Path(arguments.crontab).absolute()
    is_system = path == Path("/etc/crontab") or path.parent.name == "cron.d"
    explicit_format: CrontabFormat | None = arguments.format
    return explicit_format or ("system" if is_system else None)


def read_crontab_file(filename: str) -> bytes:
    """Return the content of `filename`, or of stdin for `-`. Raise SourceError if it cannot be read.

    At most MAX_CRONTAB_BYTES + 1 bytes are read, which is enough for the parser to detect an oversized file.
    """
    try:
        with sys.stdin.buffer if filename == "-" else open(filename, "rb") as file:
            return file.read(MAX_CRONTAB_BYTES + 1)
    except OSError as error:
        raise SourceError(f"{filename}: {error.strerror}") from None
