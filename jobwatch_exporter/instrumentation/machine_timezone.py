"""The time zone in which cron and systemd run jobs, which need not be that of the user's shell."""

import os
import time
from contextlib import suppress
from pathlib import Path


def use_machine_timezone() -> str:
    """Give this process the TZ of process 1, which daemons inherit. Return a warning if that changes the local time.

    Process 1 has a TZ only in a container. Without one, the zone is that of /etc/localtime.
    """
    shell_offsets = time.timezone, time.altzone
    shell_value = os.environ.pop("TZ", None)
    with suppress(OSError):
        for entry in Path("/proc/1/environ").read_bytes().split(b"\0"):
            if entry.startswith(b"TZ="):
                os.environb[b"TZ"] = entry.removeprefix(b"TZ=")
    time.tzset()
    if (time.timezone, time.altzone) == shell_offsets:
        return ""
    return f"using the machine's time zone, and not this shell's TZ={shell_value or ''}; to change it, pass --timezone"
