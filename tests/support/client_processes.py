"""Start processes that report runs, through the library or the wrapper."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.helpers import wait_until

JOBWATCH_EXECUTABLE = Path(sys.executable).with_name("jobwatch")
CAPTURE_OPTIONS = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
# Seconds. Replaces the client's timeouts in tests that assert on a delivered report. With the defaults, the client
# gives up on a busy machine, by design. A test that passes never waits this long.
DELIVERY_TIMEOUT = 60
_MONITOR_PRELUDE = f"""\
from jobwatch_exporter import Monitor
from jobwatch_exporter.client import outbox
outbox.SEND_WAIT_TIMEOUT = {DELIVERY_TIMEOUT}
monitor = Monitor()
"""


def spawn_python(code, **popen_options):
    """Start a Python process that runs `code` with a `monitor` whose send wait is DELIVERY_TIMEOUT."""
    return subprocess.Popen([sys.executable, "-c", _MONITOR_PRELUDE + code], **popen_options)


def spawn_wrapper(*arguments, env=None, **popen_options):
    """Start the installed `jobwatch run`, with `env` added to the environment."""
    command = [JOBWATCH_EXECUTABLE, "run", *arguments]
    return subprocess.Popen(command, env=os.environ | (env or {}), **CAPTURE_OPTIONS | popen_options)


def wait_for_result(process):
    """Wait for `process` to exit, and return (exit status, stdout, stderr)."""
    streams = process.communicate(timeout=90)
    return process.returncode, *streams


def wait_until_command_exits(wrapper_process):
    """Wait until the wrapper has reaped its command. Call this only after the command has produced output."""
    wait_until(lambda: not psutil.Process(wrapper_process.pid).children())


def build_ping_env(exporter, key="k"):
    """Return the environment variables that make a client report to `exporter` over HTTP, and not to Redis."""
    return {"JOBWATCH_REDIS_URL": "", "JOBWATCH_URL": f"http://{exporter.address}/ping/{key}"}
