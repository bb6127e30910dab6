"""Derive one shard's runs from the changes under its znode `sharding/<index>`. Performs no I/O.

With `monitorExecution`, ElasticJob creates the child `running` when a run starts, and deletes it when the run ends.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from jobwatch_exporter.model.job_definitions import ObservedRun


class RunningNode(NamedTuple):
    """A shard's `running` znode. A zxid is a ZooKeeper transaction ID, and `modified_at` is in epoch seconds."""

    instance: str  # `<address>@-@<pid>`, but empty before ElasticJob 3.0.2
    created_zxid: int
    modified_zxid: int
    modified_at: float
    is_ephemeral: bool


class ShardNodes(NamedTuple):
    """The state of a shard's znode and its children at one read."""

    children: frozenset[str] = frozenset()
    child_version: int = 0  # ZooKeeper's `cversion`, incremented when a child is created or deleted
    last_change_zxid: int = 0  # ZooKeeper's `pzxid`: the last creation or deletion of a child
    running_node: RunningNode | None = None
    assignment_zxid: int = 0  # the creation of the child `instance`; read only if there are unexplained changes


class Observation(NamedTuple):
    """One read of a job's znodes. The changes that it shows occurred between `notified_at` and `read_at`."""

    notified_at: float
    read_at: float
    instances: Collection[str]
    departed_instances: Collection[str]  # live at the previous read, but not at this one


class ShardRunTracker:
    """Detects one shard's runs by comparing consecutive reads of its znodes."""

    def __init__(self, nodes: ShardNodes) -> None:
        self.nodes = nodes
        self._open_run: ObservedRun | None = None

    def apply_observation(
        self, job_name: str, shard_name: str, nodes: ShardNodes, observation: Observation
    ) -> Iterator[ObservedRun]:
        """Store `nodes`, and yield the runs that have started or ended since the previous read."""
        previous_nodes, self.nodes = self.nodes, nodes
        node = nodes.running_node
        # With `failover`, the node is persistent and outlives its instance, so ignore it if the instance is dead.
        if node and not node.is_ephemeral and node.instance not in ("", *observation.instances):
            node = None
        if (
            self._open_run
            and previous_nodes.running_node
            and (not node or str(node.modified_zxid) != self._open_run.run_key)
        ):
            # A dead instance's node remains until its session expires, so its deletion is not the run's finish time.
            owner = previous_nodes.running_node.instance
            has_died = owner in observation.departed_instances if owner else bool(observation.departed_instances)
            finish = observation.notified_at
            yield self._open_run._replace(outcome="unknown", finish=finish, has_exact_finish=not has_died)
            self._open_run = None
        if count_unexplained_changes(previous_nodes, nodes) >= 2:
            # A run started and ended between two reads. If other children changed too and no later run is open, it may
            # have been the last change, so use the later time.
            is_only_change = nodes.child_version - previous_nodes.child_version == 2
            run_time = observation.notified_at if node or is_only_change else observation.read_at
            yield ObservedRun(job_name, shard_name, f"by {nodes.last_change_zxid}", run_time, "unknown", run_time)
        if node and not self._open_run:
            start = min(max(node.modified_at, observation.notified_at), observation.read_at)
            self._open_run = ObservedRun(job_name, shard_name, str(node.modified_zxid), start)
            yield self._open_run

    def close_open_run(self, now: float) -> Iterator[ObservedRun]:
        """Yield the open run, if any, as ended with an unknown outcome, for a shard that is no longer observed."""
        if self._open_run:
            yield self._open_run._replace(outcome="unknown", finish=now, has_exact_finish=False)
            self._open_run = None


def count_unexplained_changes(previous_nodes: ShardNodes, current_nodes: ShardNodes) -> int:
    """Return the number of child creations and deletions that the difference between two reads does not explain.

    A child that was created and deleted between the reads, such as the `running` node of a short run, adds two.
    """
    explained_count = len(previous_nodes.children ^ current_nodes.children)
    previous_run, current_run = previous_nodes.running_node, current_nodes.running_node
    if previous_run and current_run and previous_run.created_zxid != current_run.created_zxid:
        explained_count += 2  # the next run recreated `running`
    if "instance" in previous_nodes.children and current_nodes.assignment_zxid > previous_nodes.last_change_zxid:
        explained_count += 2  # resharding recreated `instance`
    return current_nodes.child_version - previous_nodes.child_version - explained_count
