"""Keep the last MAX_OUTPUT_BYTES of a command's output, without changing the output or hiding a write error.

The command writes directly to a file that `>` has just created, so it gets every write error itself, and the tail is
read from the file afterwards. For a pipe, a socket or a file that other jobs may write, a separate tee process copies
the output until the last writer closes its pipe. The job's pipes therefore stay intact if the wrapper is killed, or
exits before a background child of the command.
"""

import errno
import fcntl
import os
import select
import signal
import socket
import stat
import sys
from collections.abc import Callable
from contextlib import suppress

from jobwatch_exporter.client.warnings import log_warning
from jobwatch_exporter.protocol.report import MAX_OUTPUT_BYTES

_PIPE_READ_SIZE = 1 << 20
_ABORT_POLL_INTERVAL_MS = 50


class OutputTee:
    """The wrapper's handle on the command's output. The constructor may fork, so call it before any thread starts."""

    def __init__(self) -> None:
        self.redirections: list[tuple[int, int]] = []  # to pass to `spawn_child`
        # The errno of the tee process's first failed write, except EPIPE, or 0. Set by `read_output_tail`.
        self.write_errno = 0
        self._output_files: dict[int, _OutputFile] = {}  # by stream descriptor
        self._control_socket: socket.socket | None = None
        targets_by_read_fd: dict[int, int] = {}
        for stream_fds in _get_stream_groups():
            if output_file := _open_output_file(stream_fds[0]):
                self._output_files[stream_fds[0]] = output_file
            elif _can_insert_pipe(stream_fds[0]):
                read_fd, write_fd = os.pipe()
                with suppress(OSError):  # lets a command that changes its user open /dev/stdout
                    os.fchmod(write_fd, 0o622)
                targets_by_read_fd[read_fd] = stream_fds[0]
                self.redirections += [(write_fd, stream_fd) for stream_fd in stream_fds]
        if targets_by_read_fd:
            self._control_socket = _start_tee_process(targets_by_read_fd)

    def close_pipes(self) -> None:
        """Close the wrapper's write ends. Call this after the command has inherited them."""
        for write_fd in {write_fd for write_fd, _ in self.redirections}:
            os.close(write_fd)

    def read_output_tail(self, should_abort: Callable[[], bool]) -> str:
        """Wait until the command's output has been forwarded or `should_abort()` is true, and return its tail.

        If either stream is a file, the order of the writes is unknown, and stdout comes before stderr.
        """
        piped_tail = self._receive_piped_tail(should_abort)
        stdout_tail, stderr_tail = (file.read_tail() if (file := self._output_files.get(fd)) else b"" for fd in (1, 2))
        return (stdout_tail + piped_tail + stderr_tail)[-MAX_OUTPUT_BYTES:].decode(errors="replace")

    def apply_write_error(self, exit_status: int, is_success: bool) -> int:
        """Return the status that the command would most likely have had if it had got `write_errno` itself.

        A negative status is a signal. A failure that the closed pipe did not cause is returned unchanged.
        """
        if not self.write_errno or not (is_success or exit_status == -signal.SIGPIPE):
            return exit_status
        return 1

    def _receive_piped_tail(self, should_abort: Callable[[], bool]) -> bytes:
        if not self._control_socket:
            return b""
        with suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_WR)
            while not _poll({self._control_socket.fileno(): select.POLLIN}, _ABORT_POLL_INTERVAL_MS):
                if should_abort():
                    return b""
            if reply := self._control_socket.recv(1 + MAX_OUTPUT_BYTES, socket.MSG_WAITALL):
                self.write_errno = reply[0]
                if self.write_errno:
                    log_warning(f"jobwatch run: cannot write the command's output: {os.strerror(self.write_errno)}")
                return reply[1:]
        return b""


class _OutputFile:
    """A read-only descriptor of the regular file behind a stream."""

    def __init__(self, stream_fd: int) -> None:
        self._stream_fd = stream_fd
        self._read_fd = os.open(f"/proc/self/fd/{stream_fd}", os.O_RDONLY)

    def read_tail(self) -> bytes:
        """Return the bytes before the stream's offset. Any after it were appended through another descriptor."""
        with suppress(OSError):
            end_offset = os.lseek(self._stream_fd, 0, os.SEEK_CUR)
            size = min(end_offset, MAX_OUTPUT_BYTES)
            return os.pread(self._read_fd, size, end_offset - size)
        return b""


def _get_stream_groups() -> list[list[int]]:
    """Return the descriptors to capture. Streams to the same file form one group, to keep their order."""
    if not (sys.__stdout__ and sys.__stderr__):  # a stream is closed, and a new pipe would reuse its descriptor
        return []
    return [[1, 2]] if os.path.sameopenfile(1, 2) else [[1], [2]]


def _open_output_file(stream_fd: int) -> _OutputFile | None:
    """Return the file behind `stream_fd`, or None unless it is a readable, empty regular file without O_APPEND.

    Other jobs may write to any other file, and their output must not be stored.
    """
    with suppress(OSError):
        stream_stat = os.fstat(stream_fd)
        is_shared = stream_stat.st_size or fcntl.fcntl(stream_fd, fcntl.F_GETFL) & os.O_APPEND
        if stat.S_ISREG(stream_stat.st_mode) and not is_shared:
            return _OutputFile(stream_fd)
    return None


def _can_insert_pipe(stream_fd: int) -> bool:
    """Return False if the command must write to `stream_fd` itself.

    That applies to a terminal or any other device except /dev/null, and to a pipe whose reader has already closed.
    """
    stream_stat = os.fstat(stream_fd)
    if stat.S_ISCHR(stream_stat.st_mode) or stat.S_ISBLK(stream_stat.st_mode):
        return stream_stat.st_rdev == os.stat(os.devnull).st_rdev
    return not _poll({stream_fd: 0}, 0)


def _poll(events_by_fd: dict[int, int], timeout_ms: int | None = None) -> set[int]:
    """Return the descriptors that are ready or have an error. Unlike `select`, this accepts descriptors over 1023."""
    poller = select.poll()
    for fd, events in events_by_fd.items():
        poller.register(fd, events)
    return {fd for fd, _ in poller.poll(timeout_ms)}


def _start_tee_process(targets_by_read_fd: dict[int, int]) -> socket.socket:
    """Fork the tee process, and return the wrapper's end of its control socket."""
    wrapper_socket, tee_socket = socket.socketpair()
    if not os.fork():
        try:
            _close_descriptors_except({*targets_by_read_fd, *targets_by_read_fd.values(), tee_socket.fileno()})
            _copy_output(targets_by_read_fd, tee_socket)
        finally:
            os._exit(0)
    tee_socket.close()
    for read_fd in targets_by_read_fd:
        os.close(read_fd)
    return wrapper_socket


def _close_descriptors_except(excluded_fds: set[int]) -> None:
    """Close all other descriptors, so that the tee process does not hold the job's locks or its stdin."""
    first_fd = 0
    for excluded_fd in [*sorted(excluded_fds), os.sysconf("SC_OPEN_MAX")]:
        if first_fd < excluded_fd:
            os.closerange(first_fd, excluded_fd)
        first_fd = excluded_fd + 1


def _copy_output(targets_by_read_fd: dict[int, int], control_socket: socket.socket) -> None:
    """Run the tee process: copy each pipe to its target, and reply on `control_socket` when requested.

    The reply is one byte with the errno of the first failed write or 0, and then the tail. After a failed write, or
    when the target's reader closes, the pipe is closed, so that the command's next write fails too. EPIPE is not in the
    reply, because the command decides whether a closed reader is a failure.
    """
    output_tail, write_errno = b"", 0
    control_fds = [control_socket.fileno()]
    while targets_by_read_fd or control_fds:
        events_by_fd = dict.fromkeys([*targets_by_read_fd, *control_fds], select.POLLIN)
        events_by_fd |= dict.fromkeys(targets_by_read_fd.values(), 0)
        ready_fds = _poll(events_by_fd)
        # The wrapper requests the tail after the command has exited, so poll again for its final output.
        if is_tail_requested := not ready_fds.isdisjoint(control_fds):
            ready_fds = _poll(events_by_fd, 0)
        for read_fd, target_fd in list(targets_by_read_fd.items()):
            should_close = target_fd in ready_fds
            if read_fd in ready_fds:
                data = os.read(read_fd, _PIPE_READ_SIZE)
                output_tail = (output_tail + data)[-MAX_OUTPUT_BYTES:]
                error_number = _forward_output(data, target_fd)
                if error_number != errno.EPIPE:
                    write_errno = write_errno or error_number
                should_close = not data or bool(error_number)
            if should_close:
                os.close(read_fd)
                os.close(targets_by_read_fd.pop(read_fd))
        if is_tail_requested:
            control_fds.clear()
            with suppress(OSError), control_socket:
                control_socket.sendall(bytes([write_errno]) + output_tail)


def _forward_output(data: bytes, stream_fd: int) -> int:
    """Write `data` to `stream_fd`. Return the errno if that fails, or else 0."""
    while data:
        try:
            data = data[os.write(stream_fd, data) :]
        except BlockingIOError:
            _poll({stream_fd: select.POLLOUT})
        except OSError as error:
            return error.errno or 0
    return 0
