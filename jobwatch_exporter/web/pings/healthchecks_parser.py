"""Parse the slug form of the Healthchecks ping API: <name>[/<action>][?<query>]."""

from functools import lru_cache
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote
from uuid import UUID

from jobwatch_exporter.protocol.names import validate_name
from jobwatch_exporter.protocol.report import RunEvent
from jobwatch_exporter.storage.reports import derive_run_id

_PARSE_CACHE_SIZE = 2048  # entries; most pings repeat an earlier path and query
_ACTIONS: dict[str, tuple[RunEvent | None, int | None]] = {
    "": ("success", None),
    "start": ("start", None),
    "fail": ("failure", None),
    "log": (None, None),
    **{str(status): ("failure" if status else "success", status) for status in range(256)},
}
# Query parameters in which other monitoring services accept the outcome, with the values that mean success.
_THIRD_PARTY_SUCCESS_VALUES = {
    "status": ("up", "ok", "success"),
    "success": ("true", "1"),
    "state": ("complete", "ok", "success"),
    "status_code": ("0",),
}


class Ping(NamedTuple):
    """A parsed ping URL."""

    name: str
    event: RunEvent | None  # None for /log, which stores nothing
    exit_status: int | None
    shard: str
    run_id: str


def parse_ping(path: str, query: str) -> Ping:
    """Parse the `path` after the ping key and the `query` string, both still percent-encoded.

    Raises ValueError, with the text of a 400 response, if either is invalid. That includes a failure signalled in
    another service's query parameter, which would otherwise be stored as a success.
    """
    name, event, exit_status = _parse_path(path)
    shard, run_id, unsupported_parameter = _parse_query(query)
    if unsupported_parameter and event == "success":
        raise ValueError(
            f"?{unsupported_parameter}= is not supported, and this ping would count as a success; "
            "use /ping/<key>/<name>/fail, /start or /<exit status>"
        )
    return Ping(name, event, exit_status, shard, run_id)


@lru_cache(maxsize=_PARSE_CACHE_SIZE)
def _parse_path(path: str) -> tuple[str, RunEvent | None, int | None]:
    name, _, action = path.partition("/")  # split before unquoting, since a name may contain a slash
    if (action := action.removesuffix("/")) not in _ACTIONS:
        raise ValueError("the path after the job name must be start, fail, log or an exit status from 0 to 255")
    return validate_name(unquote(name)), *_ACTIONS[action]


@lru_cache(maxsize=_PARSE_CACHE_SIZE)
def _parse_query(text: str) -> tuple[str, str, str]:
    """Return the shard, the run ID and the first third-party parameter that signals no success, each "" if absent."""
    query = dict(parse_qsl(text))
    shard, run_uuid = query.get("shard", ""), query.get("rid")
    if shard:
        validate_name(shard, "shard")
    try:
        run_id = "" if run_uuid is None else derive_run_id(UUID(run_uuid).bytes)
    except ValueError:
        raise ValueError(f"parameter 'rid' is {query['rid'][:60]!r}; expected a UUID") from None
    unsupported_parameters = (
        parameter
        for parameter, success_values in _THIRD_PARTY_SUCCESS_VALUES.items()
        if query.get(parameter, success_values[0]).lower() not in success_values
    )
    return shard, run_id, next(unsupported_parameters, "")
