"""Distinguish a signal to the whole process group or cgroup from a signal to the wrapper alone.

The kernel does not tell the receiver how a signal was addressed. So an idle probe process shares the wrapper's process
group and cgroup, with the same signals blocked: a signal that is also pending there was broadcast.
"""

import os
import select
import signal
import sys
from contextlib import suppress

from jobwatch_exporter.client.wrapper.process_title import set_process_title

# In seconds. `timeout` and systemd signal the wrapper first, and then its process group or cgroup.
BROADCAST_TIMEOUT = 0.1
_REPLY_TIMEOUT_MS = 5000
# Without "jobwatch", so that `pkill jobwatch`, which does not match the command, is not taken for a broadcast.
_PROCESS_TITLE = "jw-sigprobe"


class SignalProbe:
    """The wrapper's handle on the probe process. The constructor forks, so call it after `block_signals`."""

    def __init__(self) -> None:
        self._pid = 0  # 0 if there is no probe process
        if sys.platform == "darwin":  # macOS has no sigtimedwait
            return
        request_read_fd, self._request_fd = os.pipe()
        self._reply_fd, reply_write_fd = os.pipe()
        with suppress(OSError):  # at the process limit, forward every signal
            self._pid = os.fork()
            if not self._pid:
                try:
                    _serve_requests(request_read_fd, reply_write_fd)
                finally:
                    os._exit(0)
        os.close(request_read_fd)
        os.close(reply_write_fd)

    def consume_signal(self, signal_number: int) -> int | None:
        """Consume the signal in the probe and return its sender's PID, or None if it is not pending there."""
        if not self._pid:
            return None
        poller = select.poll()
        poller.register(self._reply_fd, select.POLLIN)
        with suppress(OSError):
            os.write(self._request_fd, bytes([signal_number]))
            if poller.poll(_REPLY_TIMEOUT_MS) and (reply := os.read(self._reply_fd, 64)):
                return None if reply == b"-" else int(reply)
        self.terminate()  # the probe was killed or stopped
        return None

    def terminate(self) -> None:
        """Kill and reap the probe process."""
        pid, self._pid = self._pid, 0
        if pid:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _serve_requests(request_fd: int, reply_fd: int) -> None:
    """Run the probe process until the wrapper exits. It holds none of the job's descriptors, such as locks or pipes."""
    set_process_title(_PROCESS_TITLE)
    low_fd, high_fd = sorted((request_fd, reply_fd))
    for first_fd, end_fd in (0, low_fd), (low_fd + 1, high_fd), (high_fd + 1, os.sysconf("SC_OPEN_MAX")):
        if first_fd < end_fd:
            os.closerange(first_fd, end_fd)
    while request := os.read(request_fd, 1):
        signal_info = signal.sigtimedwait([request[0]], 0)
        os.write(reply_fd, b"%d" % signal_info.si_pid if signal_info else b"-")
