"""Parse the URL of a Redis deployment: a single server, a Sentinel group or a Cluster."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import unquote

from redis.connection import parse_url

from jobwatch_exporter.protocol.env_file import REDIS_URL_VARIABLE, load_settings

DEFAULT_URL = "redis://localhost:6379/0"

_URL_PATTERN = re.compile(
    r"(?P<scheme>rediss?|unix)(?:\+(?P<mode>sentinel|cluster))?://"
    r"(?P<userinfo>[^/?#]*@)?(?P<hosts>[^/?#@]*)(?P<path>[^?#]*)(?P<query>\?[^#]*)?"
)
_NODE_PATTERN = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?")
_ALLOWED_OPTIONS = {
    *("db", "username", "password", "client_name", "sentinel_username", "sentinel_password"),
    *("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname"),
    *("socket_timeout", "socket_connect_timeout"),
}
# Never quote the URL in an error: if it is malformed, any part of it may be the password.
_MALFORMED_URL_MESSAGE = (
    "the Redis URL is not of the form redis://[user:password@]host:port/db (or rediss://, "
    "unix://, redis+sentinel://, redis+cluster://); percent-encode / ? # in a password"
)

RedisMode = Literal["single", "sentinel", "cluster"]


@dataclass(frozen=True)
class RedisEndpoint:
    """A parsed Redis URL. `nodes` holds the (host, port) of the server, the Sentinels or the Cluster's seed nodes."""

    mode: RedisMode
    nodes: tuple[tuple[str, int], ...]
    master_name: str = ""
    is_tls: bool = False
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # for redis-py; may contain passwords

    def __str__(self) -> str:
        """Return the socket path or the node addresses, without credentials."""
        return self.options.get("path") or ",".join(f"{host}:{port}" for host, port in self.nodes)


@dataclass(frozen=True)
class _ClientNameCallback:
    """A redis-py connect callback that sets the client name. A dataclass, so that equal URLs give equal endpoints."""

    client_name: str

    def __call__(self, connection: Any) -> None:
        connection.on_connect()
        set_client_name(connection, self.client_name)


def set_client_name(connection: Any, name: str) -> None:
    """Set the connection's name with HELLO, which every user may run. The minimal ACL denies CLIENT SETNAME."""
    connection.send_command("HELLO", connection.protocol, "SETNAME", name, check_health=False)
    connection.read_response()


def get_default_url(environment: Mapping[str, str] = os.environ) -> str:
    """Return JOBWATCH_REDIS_URL from `environment` or else the env file, or DEFAULT_URL if neither sets it.

    Raise ValueError, with the location, if the env file or the URL is invalid.
    """
    settings = load_settings(url_variables=[REDIS_URL_VARIABLE], environment=environment)
    url = settings.values.get(REDIS_URL_VARIABLE, DEFAULT_URL)
    try:
        parse_redis_url(url)
    except ValueError as error:
        raise ValueError(f"{settings.format_location(REDIS_URL_VARIABLE)}: {error}") from None
    return url


def parse_node(text: str, default_port: int) -> tuple[str, int]:
    """Parse `host`, `host:port` or `[IPv6 address]:port` into (host, port). Raises ValueError."""
    match = _NODE_PATTERN.fullmatch(text.strip())
    if not match or int(match[3] or 0) > 65_535:
        raise ValueError("a node must be written as host:port")
    return match[1] or match[2], int(match[3] or default_port)


def parse_redis_url(url: str) -> RedisEndpoint:
    """Parse and validate `url`. Raises ValueError, whose message never contains any part of `url`."""
    url_match = _URL_PATTERN.fullmatch(url.strip())
    try:
        endpoint = _build_endpoint(url_match) if url_match else None
    except ValueError:
        endpoint = None
    if endpoint is None:
        raise ValueError(_MALFORMED_URL_MESSAGE)
    if endpoint.options.keys() - _ALLOWED_OPTIONS - {"path"}:
        raise ValueError(f"the Redis URL accepts only these options: {', '.join(sorted(_ALLOWED_OPTIONS))}")
    if not endpoint.is_tls and any(option.startswith("ssl_") for option in endpoint.options):
        raise ValueError("the Redis URL has ssl_ options, so its scheme must be rediss")
    if not all(0 < value < 3600 for name, value in endpoint.options.items() if "timeout" in name):
        raise ValueError("a timeout in the Redis URL must be above 0 and below 3600 seconds")
    if endpoint.mode == "cluster" and endpoint.options.get("db"):
        raise ValueError("a Redis Cluster has only database 0")
    if name := endpoint.options.pop("client_name", None):
        endpoint.options["redis_connect_func"] = _ClientNameCallback(name)
    return endpoint


def _build_endpoint(url_match: re.Match[str]) -> RedisEndpoint | None:
    scheme, path, master_name = url_match["scheme"], url_match["path"], ""
    mode: RedisMode = "sentinel" if url_match["mode"] == "sentinel" else "single"
    mode = "cluster" if url_match["mode"] == "cluster" else mode
    if scheme == "unix":
        nodes, is_well_formed = [], mode == "single" and path and not url_match["hosts"]
    else:
        if mode == "sentinel":
            master_name, _, db = path.removeprefix("/").partition("/")
            path = f"/{db}"
        default_port = 26379 if mode == "sentinel" else 6379
        nodes = [parse_node(host, default_port) for host in (url_match["hosts"] or "localhost").split(",")]
        is_well_formed = bool(re.fullmatch(r"/?[0-9]*/?", path)) and (
            len(nodes) == 1 if mode == "single" else mode == "cluster" or bool(master_name)
        )
    if not is_well_formed:
        return None
    options = parse_url(f"{scheme}://{url_match['userinfo'] or ''}{path}{url_match['query'] or ''}")  # type: ignore[no-untyped-call]
    options.pop("connection_class", None)
    return RedisEndpoint(mode, tuple(nodes), unquote(master_name), scheme == "rediss", options)
