"""Read and watch the znodes of ElasticJob jobs.

Each read is a coroutine: a generator that sends a batch of asynchronous requests and then yields. Interleaving the
coroutines pipelines their requests, so that many jobs are read in a few round trips.
"""

from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import islice
from typing import Any

from kazoo.exceptions import NoAuthError, NoNodeError

from jobwatch_exporter.sources.elasticjob.definitions import NodeData, get_instance_address
from jobwatch_exporter.sources.elasticjob.run_tracker import (
    RunningNode,
    ShardNodes,
    count_unexplained_changes,
)

SESSION_TIMEOUT_SECONDS = 10
_MAX_CONCURRENT_COROUTINES = 100
# Up to ElasticJob 3.0.4, `servers` retains every address that ever ran the job, so it is listed only if it is small.
_MAX_LISTED_SERVERS = 20

type ReadCoroutine[T] = Generator[None, None, T]


def run_concurrently[K, T](coroutines: Mapping[K, ReadCoroutine[T]]) -> dict[K, T | None]:
    """Run `coroutines` to completion, and return the result of each, or None if ZooKeeper denied it read access."""
    gather_coroutine = _gather_results({key: _suppress_auth_error(coroutine) for key, coroutine in coroutines.items()})
    try:
        while True:
            next(gather_coroutine)
    except StopIteration as stop_iteration:
        return dict(stop_iteration.value)


def _gather_results[K, T](coroutines: Mapping[K, ReadCoroutine[T]]) -> ReadCoroutine[dict[K, T]]:
    """Interleave `coroutines`, at most _MAX_CONCURRENT_COROUTINES at a time, and return their results by key."""
    results: dict[K, T] = {}
    pending_keys = iter(coroutines)
    while active_keys := list(islice(pending_keys, _MAX_CONCURRENT_COROUTINES)):
        while active_keys := [key for key in active_keys if key not in results]:
            for key in active_keys:
                try:
                    next(coroutines[key])
                except StopIteration as stop_iteration:
                    results[key] = stop_iteration.value
            yield
    return results


def _suppress_auth_error[T](coroutine: ReadCoroutine[T]) -> ReadCoroutine[T | None]:
    try:
        return (yield from coroutine)
    except NoAuthError:
        return None


class ZnodeReader:
    """Reads znodes with a kazoo client, and sets watches that call `on_change` with the event."""

    def __init__(self, client: Any, on_change: Callable[[Any], None]) -> None:
        self._client = client
        self._on_change = on_change

    def list_children(self, path: str) -> list[str]:
        """Return and watch the children of `path`. Blocks, and raises NoNodeError if `path` does not exist."""
        names: list[str] = self._request_children(path).get(timeout=SESSION_TIMEOUT_SECONDS)
        return names

    def read_config_and_shards(self, job_path: str) -> ReadCoroutine[tuple[NodeData | None, set[int]]]:
        """Return and watch the job's config node and its shard indexes."""
        # Reading a missing node sets no watch, so watch the job's children to detect its creation.
        children_request = self._request_children(job_path)
        config_request = self._client.get_async(f"{job_path}/config", self._on_change)
        sharding_request = self._request_children(f"{job_path}/sharding")
        yield
        _get_result(children_request)
        child_names = _get_result(sharding_request) or []
        shard_indexes = {int(name) for name in child_names if name.isdecimal() and len(name) < 10}
        return _get_node_data(config_request), shard_indexes

    def read_instances(self, job_path: str) -> ReadCoroutine[frozenset[str]]:
        """Return and watch the job's live instances."""
        children_request = self._request_children(f"{job_path}/instances")
        yield
        return frozenset(_get_result(children_request) or [])

    def read_shards(
        self, sharding_path: str, previous_nodes: Mapping[int, ShardNodes | None]
    ) -> ReadCoroutine[dict[int, ShardNodes]]:
        """Return and watch each shard in `previous_nodes`, which maps its index to its previous read or to None."""
        return _gather_results(
            {index: self._read_shard(f"{sharding_path}/{index}", nodes) for index, nodes in previous_nodes.items()}
        )

    def _read_shard(self, path: str, previous_nodes: ShardNodes | None) -> ReadCoroutine[ShardNodes]:
        """Return a consistent read of one shard.

        Retries if a child is replaced between the requests, because `count_unexplained_changes` would miscount.
        """
        while True:
            children_request = self._client.get_children_async(path, self._on_change, include_data=True)
            yield
            if not (response := _get_result(children_request)):
                return ShardNodes()
            children, stat = response
            nodes = ShardNodes(frozenset(children), stat.cversion, stat.pzxid)
            if "running" in children:
                request = self._client.get_async(f"{path}/running")
                yield
                running_node = _get_running_node(request)
                if not running_node or running_node.created_zxid > nodes.last_change_zxid:
                    continue
                nodes = nodes._replace(running_node=running_node)
            if previous_nodes and "instance" in children and count_unexplained_changes(previous_nodes, nodes) >= 2:
                request = self._client.exists_async(f"{path}/instance")
                yield
                if not (stat := _get_result(request)) or stat.czxid > nodes.last_change_zxid:
                    continue
                nodes = nodes._replace(assignment_zxid=stat.czxid)
            return nodes

    def read_assigned_instances(
        self, sharding_path: str, shard_indexes: Iterable[int]
    ) -> ReadCoroutine[frozenset[str]]:
        """Return the instances to which `shard_indexes` were last assigned."""
        requests = [self._client.get_async(f"{sharding_path}/{shard_index}/instance") for shard_index in shard_indexes]
        yield
        values = filter(None, map(_get_node_data, requests))
        return frozenset(value.data.decode(errors="replace") for value in values)

    def read_server_statuses(self, path: str, instances: Iterable[str]) -> ReadCoroutine[dict[str, NodeData | None]]:
        """Return and watch the status node of the server of each of `instances`, by address. None means missing.

        If `instances` is empty, read all servers, unless there are more than _MAX_LISTED_SERVERS.
        """
        addresses = set(map(get_instance_address, instances))
        if not addresses:
            stat_request = self._client.exists_async(path)
            yield
            if (stat := _get_result(stat_request)) and stat.numChildren <= _MAX_LISTED_SERVERS:
                children_request = self._request_children(path)
                yield
                addresses = set(_get_result(children_request) or [])
        requests = {address: self._client.get_async(f"{path}/{address}", self._on_change) for address in addresses}
        yield
        values = {address: _get_node_data(request) for address, request in requests.items()}
        for address in [address for address, value in values.items() if value is None]:
            # Only `exists` can watch a missing node for its creation.
            if _get_result(self._client.exists_async(f"{path}/{address}", self._on_change)):
                values[address] = _get_node_data(self._client.get_async(f"{path}/{address}"))
        return values

    def _request_children(self, path: str) -> Any:
        return self._client.get_children_async(path, self._on_change)


def _get_result(request: Any) -> Any:
    """Wait for the result of an asynchronous request. Return None if the node does not exist."""
    try:
        return request.get(timeout=SESSION_TIMEOUT_SECONDS)
    except NoNodeError:
        return None


def _get_node_data(request: Any) -> NodeData | None:
    node = _get_result(request)
    return NodeData(node[0] or b"", node[1].mzxid) if node else None


def _get_running_node(request: Any) -> RunningNode | None:
    if not (node := _get_result(request)):
        return None
    instance, stat = (node[0] or b"").decode(errors="replace"), node[1]
    return RunningNode(instance, stat.czxid, stat.mzxid, stat.mtime / 1000, bool(stat.ephemeralOwner))
