"""Find out how the cron daemon of this machine reads a crontab."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple


class CronFeatures(NamedTuple):
    has_cron_tz: bool | None = None  # whether it honours CRON_TZ; None if unknown
    has_variables: bool = True  # whether it passes the crontab's variables to the jobs


def detect_cron_features() -> CronFeatures:
    """Return the features of the installed daemon. It has no option that tells them, so this reads its executable."""
    search_path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    daemon_path = shutil.which("crond", path=search_path) or shutil.which("cron", path=search_path)
    try:
        executable = Path(daemon_path or "").read_bytes()
    except OSError:
        return CronFeatures()
    return CronFeatures(has_cron_tz=b"CRON_TZ" in executable, has_variables=b"BusyBox" not in executable)
