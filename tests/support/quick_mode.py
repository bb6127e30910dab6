"""The pytest plugin behind `scripts/test --quick`, which runs only the tests that stay inside the pytest process.

A test is skipped as soon as it or one of its fixtures tries to start a process, look up a program or listen on a
socket. The selection follows from what each test does, so there is no marker or list to maintain.
"""

import shutil
import socket
import sys

import pytest
from playwright.sync_api import PlaywrightContextManager

# `subprocess.Popen` covers asyncio's subprocesses too.
_PROCESS_AUDIT_EVENTS = frozenset({"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"})
_SKIP_REASON = "needs a subprocess or a server, which --quick excludes"

_is_test_running = False


def _skip_test(*_arguments, **_options):
    # Skipped derives from BaseException, so `except Exception` in the code under test does not catch it.
    pytest.skip(_SKIP_REASON)


def _skip_on_process_start(event, _arguments):
    if event in _PROCESS_AUDIT_EVENTS and _is_test_running:
        _skip_test()


def pytest_configure():
    sys.addaudithook(_skip_on_process_start)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Intercept processes and servers during a test's setup, call and teardown."""
    global _is_test_running
    with pytest.MonkeyPatch.context() as monkeypatch:
        # Neither function raises an audit event.
        monkeypatch.setattr(shutil, "which", _skip_test)
        monkeypatch.setattr(socket.socket, "listen", _skip_test)
        # Playwright starts its driver in a greenlet, and an exception there leaves its event loop running.
        monkeypatch.setattr(PlaywrightContextManager, "__enter__", _skip_test)
        _is_test_running = True
        try:
            return (yield)
        finally:
            _is_test_running = False
