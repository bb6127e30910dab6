"""The exit wait: for how long, and in which process, reports are retried after the job has ended."""

import os
import signal
from collections.abc import Callable

from jobwatch_exporter.client.outbox import Outbox
from jobwatch_exporter.protocol.constants import DEFAULT_EXIT_WAIT
from jobwatch_exporter.protocol.durations import parse_duration


def read_exit_wait(on_warning: Callable[[str], object]) -> float:
    """Return $JOBWATCH_EXIT_WAIT in seconds. If it is invalid, call `on_warning` and return the default."""
    try:
        return parse_duration(os.environ.get("JOBWATCH_EXIT_WAIT") or str(DEFAULT_EXIT_WAIT))
    except ValueError as error:
        on_warning(f"jobwatch is ignoring JOBWATCH_EXIT_WAIT: {error}")
        return DEFAULT_EXIT_WAIT


def is_detach_enabled() -> bool:
    """Return False if $JOBWATCH_DETACH forbids a detached process."""
    return os.environ.get("JOBWATCH_DETACH", "").strip().lower() not in ("0", "false", "no", "off")


def deliver_before_exit(outbox: Outbox, should_abort: Callable[[], bool], deadline: float = float("inf")) -> str:
    """Deliver the unsent reports of `outbox`, or hand them to a detached process if the server is not responsive.

    If that process cannot start or would be killed, retry here until `should_abort()` is true or `deadline`, as in
    `Outbox.wait_for_delivery`. Return the cause if a report is known to be lost, or else an empty string.
    """
    outbox.wait_for_delivery(lambda: not outbox.is_responsive or should_abort(), deadline)
    if outbox.exit_wait and is_detach_enabled() and outbox.get_unsent_reports():
        # Imported here, because most runs of the wrapper do not need these modules.
        from jobwatch_exporter.client.detached.handoff import handoff
        from jobwatch_exporter.client.detached.survival import can_outlive_job

        if can_outlive_job() and handoff.add_reports(outbox, outbox.get_unsent_reports()):
            handoff.remove_sent_reports(outbox)  # the delivery thread kept running while the process started
            return outbox.get_rejection_error()
    return outbox.flush(should_abort, deadline)


def get_stop_signals() -> set[signal.Signals]:
    """Return the termination signals that this process does not ignore. For example, nohup ignores SIGHUP."""
    signal_names = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM"
    return {
        stop_signal
        for stop_signal in signal.Signals
        if stop_signal.name in signal_names and signal.getsignal(stop_signal) != signal.SIG_IGN
    }
