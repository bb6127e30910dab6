"""Log monitoring errors without blocking the job or changing its exit status."""

import os
import select
import sys
from contextlib import suppress

REPORT_FAILED_PREFIX = "jobwatch could not report a run; the job is not affected. "


def log_warning(message: str) -> None:
    """Log `message` on the `jobwatch` logger, or write it to stderr if logging is not configured."""
    if (logging := sys.modules.get("logging")) and logging.getLogger("jobwatch").hasHandlers():
        logging.getLogger("jobwatch").warning("%s", message)
    elif not logging or logging.getLogger("jobwatch").isEnabledFor(logging.WARNING):
        _write_to_stderr(message)


def _write_to_stderr(message: str) -> None:
    # Bypass sys.stderr, because a failed flush of it changes the exit status to 120, and write only if that will not
    # block. If the process started without stderr or has closed it, descriptor 2 may now be an unrelated file. Unlike
    # stderr and the target of a dup2, a file that Python has opened is not inheritable.
    with suppress(OSError):
        if sys.__stderr__ and os.get_inheritable(2) and select.select([], [2], [], 0)[1]:
            os.write(2, f"{message}\n".encode(errors="backslashreplace"))
