import signal
import threading
import time
from contextlib import closing

import pytest

from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.reports import send_reports
from tests.client.timing import Stopwatch
from tests.support.client_processes import DELIVERY_TIMEOUT
from tests.support.helpers import read_run_record


@pytest.fixture(autouse=True, scope="session")
def default_child_signal_dispositions():
    """Start every child process with default signal dispositions, whichever signals pytest inherited as ignored.

    A script that runs `pytest &` ignores SIGINT and SIGQUIT, and nohup ignores SIGHUP. An ignored signal stays
    ignored across exec, but a handled one is reset, so replace SIG_IGN by a handler that does nothing.
    """
    # Python itself ignores these two, and subprocess restores them.
    for signal_number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: None)


@pytest.fixture(autouse=True)
def long_exit_wait(monkeypatch):
    """Make a process deliver its reports before it exits, however slow the machine is."""
    monkeypatch.setenv("JOBWATCH_EXIT_WAIT", str(DELIVERY_TIMEOUT))


@pytest.fixture(autouse=True)
def isolated_caplog(caplog):
    """Keep out of `caplog` the warnings of delivery threads that outlived an earlier test and its Redis."""
    earlier_threads = set(threading.enumerate()) - {threading.current_thread()}

    def is_from_current_test(_record):
        return threading.current_thread() not in earlier_threads

    caplog.handler.addFilter(is_from_current_test)
    yield
    caplog.handler.removeFilter(is_from_current_test)


@pytest.fixture
def connection(redis_url):
    """A connection without the short socket timeout, which a busy machine can exceed."""
    with closing(RedisConnection(parse_redis_url(redis_url), DELIVERY_TIMEOUT)) as connection:
        yield connection


@pytest.fixture
def stopwatch(redis_url):
    """A stopwatch that starts once Redis is up."""
    return Stopwatch()


@pytest.fixture
def submit_report(connection):
    """A function that stores a report of the job `job`, whose event occurred `age` seconds ago."""

    def submit_report(event, run_number=None, *, age=0, **fields):
        run_id = "" if run_number is None else f"{run_number:016x}"
        report = Report("job", "", event, run_id, time.monotonic() - age, **fields)
        assert send_reports(connection, [report]) == [None]

    return submit_report


@pytest.fixture
def read_job_record(client):
    return lambda: read_run_record(client, "job")
