"""Sockets that cannot be confused with a job's files, even if the job closes every descriptor, as a daemon does.

The kernel assigns the lowest free descriptor, so the number of a closed socket soon refers to one of the job's files,
and a new socket takes a number that the job may still write to, such as 1. Every socket of a transport therefore has a
high descriptor, and verifies that the descriptor is still its own before each operation, including close.
"""

import errno
import io
import itertools
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# The first descriptor is at three quarters of this or of RLIMIT_NOFILE. A fork copies the table up to that number.
_MAX_DESCRIPTOR_COUNT = 4096

# The underlying sockets. This reference prevents their finalizers, which close a descriptor without verifying it.
_open_sockets: dict[socket.socket, tuple[int, int] | None] = {}
_create_high_descriptor: Callable[[int, int], int] | None = None


class GuardedSocket:
    """A proxy for a socket. Once the job has closed its descriptor, it behaves as a closed socket."""

    def __init__(self, raw_socket: socket.socket) -> None:
        """Take ownership of `raw_socket`."""
        self._socket = raw_socket
        self._reader_count = 0
        self._is_close_pending = False
        _open_sockets[raw_socket] = _get_file_identity(raw_socket.fileno())

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._socket, name)
        if self.fileno() < 0:
            # Do not delegate: OpenSSL has its own copy of the descriptor, and would read from it.
            return _raise_closed_error
        return attribute

    def fileno(self) -> int:
        return _verify_descriptor(self._socket)

    # `__getattr__` would handle the next three methods too, but they run for every report and this is faster.
    def pending(self) -> int:
        """Return the number of bytes that TLS has decrypted and buffered."""
        return self._socket.pending() if hasattr(self._socket, "pending") else 0

    def sendall(self, data: bytes, flags: int = 0) -> None:
        if _verify_descriptor(self._socket) < 0:
            _raise_closed_error()
        self._socket.sendall(data, flags)

    def recv_into(self, buffer: Any) -> int:
        if _verify_descriptor(self._socket) < 0:
            _raise_closed_error()
        return self._socket.recv_into(buffer)

    def start_tls(self, wrap_socket: Callable[[Any], socket.socket]) -> None:
        """Replace the underlying socket with the result of `wrap_socket`, such as `SSLContext.wrap_socket`."""
        if self.fileno() < 0:
            _raise_closed_error()
        plain_socket, identity = self._socket, _open_sockets[self._socket]
        self._socket = wrap_socket(plain_socket)
        _open_sockets[self._socket] = identity
        _open_sockets.pop(plain_socket, None)

    def makefile(self, _mode: str) -> io.BufferedReader:
        """Return a binary reader. As with a plain socket, `close` takes effect once every reader is closed."""
        self._reader_count += 1
        return io.BufferedReader(_SocketReader(self))

    def release_reader(self) -> None:
        self._reader_count -= 1
        if self._is_close_pending:
            self.close()

    def close(self) -> None:
        self._is_close_pending = True
        if not self._reader_count:
            _close_socket(self._socket)

    def __del__(self) -> None:
        _close_socket(self._socket)


class _SocketReader(io.RawIOBase):
    def __init__(self, guarded_socket: GuardedSocket) -> None:
        self._socket = guarded_socket

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._socket.recv_into(buffer)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._socket.release_reader()


def connect_socket(address: tuple[str, int] | str, timeout: float | None) -> GuardedSocket:
    """Connect to `address`, which is (host, port) or the path of a Unix socket. Raises OSError."""
    if isinstance(address, str):
        return _connect_address(socket.AF_UNIX, address, timeout)
    host, port = address
    encoded_host = host.encode() if host.isascii() else host  # a str makes `getaddrinfo` import the IDNA codec
    *candidates, last_candidate = socket.getaddrinfo(encoded_host, port, socket.AF_UNSPEC, socket.SOCK_STREAM)
    for family, *_, socket_address in candidates:
        with suppress(OSError):
            return _connect_address(family, socket_address, timeout)
    return _connect_address(last_candidate[0], last_candidate[-1], timeout)


def enable_high_descriptors() -> None:
    """Give new sockets high descriptors. A process that runs no code of a job, such as the wrapper, can omit this."""
    global _create_high_descriptor
    if _create_high_descriptor or os.name != "posix":  # on Windows, sockets and files do not share numbers
        return
    import ctypes
    from fcntl import F_DUPFD_CLOEXEC

    # Unlike the socket module, PyDLL holds the GIL during a call. Otherwise a busy job would run for milliseconds
    # between the calls below, and could close or reuse the low descriptor.
    libc = ctypes.PyDLL(None, use_errno=True)
    create_socket, control_descriptor, close_descriptor = libc.socket, libc.fcntl, libc.close
    control_descriptor.argtypes = ctypes.c_int, ctypes.c_int  # the fixed parameters of a variadic function
    socket_type = socket.SOCK_STREAM | getattr(socket, "SOCK_CLOEXEC", 0)

    def create_high_descriptor(family: int, min_descriptor: int) -> int:
        """Return a new socket's descriptor, or -1 if none is free from `min_descriptor` up. Raises OSError."""
        if (low_descriptor := create_socket(family, socket_type, 0)) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        descriptor: int = control_descriptor(low_descriptor, F_DUPFD_CLOEXEC, min_descriptor)
        close_descriptor(low_descriptor)
        return descriptor

    _create_high_descriptor = create_high_descriptor
    # Grow the descriptor table now. Once a process has a second thread, Linux takes milliseconds to do that.
    close_descriptor(create_high_descriptor(socket.AF_UNIX, find_high_descriptor()))


def _connect_address(family: int, socket_address: Any, timeout: float | None) -> GuardedSocket:
    guarded_socket = _create_socket(family)
    try:
        guarded_socket.settimeout(timeout)
        guarded_socket.connect(socket_address)
        if not isinstance(socket_address, str):
            guarded_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except BaseException:
        guarded_socket.close()
        raise
    return guarded_socket


def _create_socket(family: int) -> GuardedSocket:
    if _create_high_descriptor:
        for min_descriptor in find_high_descriptor(), 3:
            if (descriptor := _create_high_descriptor(family, min_descriptor)) >= 0:
                return GuardedSocket(socket.socket(family, socket.SOCK_STREAM, 0, descriptor))
    return GuardedSocket(socket.socket(family, socket.SOCK_STREAM))


def find_high_descriptor() -> int:
    """Return the lowest number for a new socket."""
    limit = os.sysconf("SC_OPEN_MAX")  # -1 if there is none
    first_descriptor = (limit if 0 < limit < _MAX_DESCRIPTOR_COUNT else _MAX_DESCRIPTOR_COUNT) * 3 // 4
    # Also skip the numbers of sockets that the job has closed: another thread may still be waiting on one.
    used_descriptors = {raw_socket.fileno() for raw_socket in list(_open_sockets)}
    return next(number for number in itertools.count(first_descriptor) if number not in used_descriptors)


def _get_file_identity(descriptor: int) -> tuple[int, int] | None:
    """Return the device and inode of `descriptor`, or None if it is closed or is a Windows socket."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _verify_descriptor(raw_socket: socket.socket) -> int:
    """Return the descriptor of `raw_socket`. If the job has closed it, detach the socket from it and return -1."""
    descriptor = raw_socket.fileno()
    if descriptor < 0 or os.name != "posix":
        return descriptor
    try:  # `_get_file_identity`, inlined because this runs three times for every report
        status = os.fstat(descriptor)
        if (status.st_dev, status.st_ino) == _open_sockets.get(raw_socket):
            return descriptor
    except OSError:
        pass
    raw_socket.detach()
    return -1


def _close_socket(raw_socket: socket.socket) -> None:
    if _verify_descriptor(raw_socket) >= 0:
        with suppress(OSError):
            raw_socket.close()
    _open_sockets.pop(raw_socket, None)


def _close_inherited_sockets() -> None:
    """Close a forked child's copies of the sockets, which would make a killed parent look alive."""
    for raw_socket in list(_open_sockets):
        _close_socket(raw_socket)


def _raise_closed_error(*_arguments: object) -> None:
    raise OSError(errno.EBADF, "the job closed the connection's file descriptor")


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_close_inherited_sockets)
