"""Make redis-py's connections use a `GuardedSocket`."""

import socket
from functools import cache
from typing import Any

from redis.connection import Connection, SSLConnection, UnixDomainSocketConnection

from jobwatch_exporter.client.guarded_socket import GuardedSocket, connect_socket


@cache
def guard_connection_class(connection_class: Any) -> Any:
    """Return a subclass of `connection_class` that connects with a `GuardedSocket`.

    Return a class that opens its socket in its own way, as that of a job's client may, unchanged.
    """
    standard_methods = Connection._connect, SSLConnection._connect, UnixDomainSocketConnection._connect
    if connection_class._connect not in standard_methods:
        return connection_class
    return type(connection_class.__name__, (connection_class,), {"_connect": _connect})


def _connect(connection: Any) -> GuardedSocket:
    """Replaces the method of redis-py, which would hold a low descriptor while it connects."""
    is_unix_socket = isinstance(connection, UnixDomainSocketConnection)
    address = connection.path if is_unix_socket else (connection.host, connection.port)
    guarded_socket = connect_socket(address, connection.socket_connect_timeout)
    if not is_unix_socket and connection.socket_keepalive:
        guarded_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in connection.socket_keepalive_options.items():
            guarded_socket.setsockopt(socket.IPPROTO_TCP, option, value)
    if isinstance(connection, SSLConnection):
        guarded_socket.start_tls(connection._wrap_socket_with_ssl)
    guarded_socket.settimeout(connection.socket_timeout)
    return guarded_socket
