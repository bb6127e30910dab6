"""Run a command transparently: its environment, signals and exit status are the same as without the wrapper."""

import _thread
import errno
import os
import resource
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from jobwatch_exporter.client.wrapper.inherited_state import read_file_or_empty
from jobwatch_exporter.client.wrapper.signal_probe import BROADCAST_TIMEOUT, SignalProbe

TYPE_CHECKING = False  # importing `typing` would delay the command
if TYPE_CHECKING:
    from typing import NoReturn

SignalSet = set[int | signal.Signals]

_TERMINAL_SIGNALS = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
# Not forwarded: job control signals reach the whole process group, and the others concern only the wrapper.
_UNHANDLED_SIGNAL_NAMES = ("KILL", "STOP", "TSTP", "TTIN", "TTOU", "CONT", "PIPE", "XFSZ")
HANDLED_SIGNALS = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _UNHANDLED_SIGNAL_NAMES}


def block_signals() -> SignalSet:
    """Block HANDLED_SIGNALS so that `ChildProcess` receives them, and return the previous signal mask.

    Call this before any thread starts, so that every thread inherits the mask.
    """
    signal.signal(signal.SIGCHLD, lambda *_: None)  # an inherited SIG_IGN would discard the child's exit status
    return signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)


class ChildProcess:
    """The running command. A thread forwards signals to it and times its exit, while the caller loads the transport."""

    def __init__(
        self,
        command: list[str],
        environment: dict[bytes, bytes],
        signal_mask: SignalSet,
        default_signals: list[signal.Signals],
        redirections: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Start `command` with `signal_mask`, and with the default action for `default_signals`.

        Each of `redirections` is a file descriptor and the number that it has in the child. Raises SpawnError if the
        command cannot be executed.
        """
        self.received_signals: SignalSet = set()
        self._result: tuple[int, float] | None = None
        # The deadline, number and sender's PID of each signal that may still prove to be a broadcast, oldest first.
        self._delayed_signals: list[tuple[float, int, int | None]] = []
        self._wait_lock = _thread.allocate_lock()
        self._signal_probe = SignalProbe()
        self._pre_spawn_signals = signal.sigpending()
        self.started_at = time.monotonic()
        try:
            self._pid = _spawn_command(command, environment, signal_mask, default_signals, redirections)
        except OSError as error:
            self._signal_probe.terminate()
            raise SpawnError(error) from error
        # Not `threading`, whose import would delay the measurement. At the thread limit, the caller's `wait` suffices.
        with suppress(RuntimeError):
            _thread.start_new_thread(self.wait, ())

    def wait(self) -> tuple[int, float]:
        """Forward signals to the child until it exits. Return its exit status and the monotonic time of its exit.

        A negative status is the number of the signal that terminated the child.
        """
        with self._wait_lock:
            while self._result is None:
                timeout = self._delayed_signals[0][0] - time.monotonic() if self._delayed_signals else None
                if timeout is not None and timeout <= 0:
                    _, signal_number, sender_pid = self._delayed_signals.pop(0)
                    is_broadcast = self._consume_broadcast(signal_number, sender_pid)
                    if not (is_broadcast and self._is_broadcast_complete(sender_pid)):
                        self._forward_signal(signal_number)
                elif received_signal := _wait_for_signal(timeout):
                    self._handle_signal(*received_signal)
            return self._result

    def has_exited(self) -> bool:
        """Return whether the child has exited, without waiting."""
        return self._result is not None

    def _handle_signal(self, signal_number: int, sender_pid: int | None) -> None:
        """Forward a signal unless the child has received it too. Many programs treat a second one as a forced quit."""
        self.received_signals.add(signal_number)
        if signal_number == signal.SIGCHLD:
            exited_pid, wait_status = os.waitpid(self._pid, os.WNOHANG)
            if exited_pid:
                self._result = os.waitstatus_to_exitcode(wait_status), time.monotonic()
                self._signal_probe.terminate()
            return
        is_broadcast = self._consume_broadcast(signal_number, sender_pid)
        if signal_number in self._pre_spawn_signals:
            self._pre_spawn_signals.remove(signal_number)
            self._forward_signal(signal_number)
        elif not is_broadcast and sender_pid is not None:
            self._delayed_signals.append((time.monotonic() + BROADCAST_TIMEOUT, signal_number, sender_pid))
        elif not (is_broadcast and self._is_broadcast_complete(sender_pid)):
            self._forward_signal(signal_number)

    def _forward_signal(self, signal_number: int) -> None:
        with suppress(PermissionError):  # the child has changed its user, as sudo does
            os.kill(self._pid, signal_number)

    def _consume_broadcast(self, signal_number: int, sender_pid: int | None) -> bool:
        """Return whether the signal has reached the probe too. If so, discard the wrapper's other copies of it."""
        if sys.platform == "darwin":  # the sender is unknown, so assume the terminal if there is one
            return signal_number in _TERMINAL_SIGNALS and os.isatty(0)
        if self._signal_probe.consume_signal(signal_number) != sender_pid:
            return False
        # `timeout` signals the wrapper and then its group. Merge the two, as the kernel would for the bare command.
        self._delayed_signals = [entry for entry in self._delayed_signals if entry[1:] != (signal_number, sender_pid)]
        if signal.sigtimedwait([signal_number], 0):
            self._signal_probe.consume_signal(signal_number)
        return True

    def _is_broadcast_complete(self, sender_pid: int | None) -> bool:
        """Return whether a broadcast by `sender_pid` had the effect on the child that it has on the bare command."""
        with suppress(OSError):
            if os.getpgid(self._pid) == os.getpgrp():
                return True
        # The child has its own process group, as `timeout` does.
        if not sender_pid:  # a terminal; the bare command would have stayed in the group only as its leader
            return os.getpgrp() != os.getpid()
        return read_file_or_empty(f"/proc/{sender_pid}/comm") == b"systemd\n"  # which signals the whole cgroup


class SpawnError(Exception):
    """The command could not be executed."""

    def __init__(self, cause: OSError) -> None:
        self.cause = cause


def exit_with_status(exit_status: int) -> "NoReturn":
    """Exit with `exit_status`, or raise that signal if it is negative. systemd and shells distinguish the two."""
    if exit_status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError, ValueError):  # the disposition of SIGKILL cannot be set
            signal.signal(-exit_status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-exit_status])
        signal.raise_signal(-exit_status)
    os._exit(exit_status if exit_status >= 0 else 128 - exit_status)


def _spawn_command(
    command: list[str],
    environment: dict[bytes, bytes],
    signal_mask: SignalSet,
    default_signals: list[signal.Signals],
    redirections: Sequence[tuple[int, int]],
) -> int:
    """Start `command` and return its PID. Raises OSError if it cannot be executed."""
    if not command[0]:
        raise FileNotFoundError(errno.ENOENT, "the command is empty")
    spawn_process = partial(
        os.posix_spawnp,
        setsigmask=signal_mask,
        setsigdef=default_signals,
        file_actions=[(os.POSIX_SPAWN_DUP2, *redirection) for redirection in redirections],
    )
    try:
        return spawn_process(command[0], command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # The file is a script without a #! line: run it as a shell would.
    return spawn_process("/bin/sh", ["sh", "-c", '"$@"', "sh", *command], environment)


def _wait_for_signal(timeout: float | None) -> tuple[int, int | None] | None:
    """Return the next handled signal and its sender's PID, which is 0 for a terminal, or None after `timeout` s."""
    if sys.platform == "darwin":  # macOS has no sigwaitinfo to identify the sender
        return signal.sigwait(HANDLED_SIGNALS), None
    signal_info = (
        signal.sigwaitinfo(HANDLED_SIGNALS) if timeout is None else signal.sigtimedwait(HANDLED_SIGNALS, timeout)
    )
    return (signal_info.si_signo, signal_info.si_pid) if signal_info else None
