"""Record which definitions have left a source, and when they returned. Performs no I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from jobwatch_exporter.model.job import Job
from jobwatch_exporter.model.job_definitions import DefinitionSet, JobDefinition, ObservationGap, Removal

# For each source. Beyond this, the oldest removals are dismissed, and the oldest of the dismissed ones are deleted.
MAX_PENDING_REMOVALS = 1000


class RemovedShard(Struct, frozen=True):
    """A shard that no source defines any more, and that raises JobRemoved until its removal is dismissed."""

    source: str
    job: Job  # as the source last defined it, merged with the config
    removal: Removal
    gaps: tuple[ObservationGap, ...] | None = None  # None unless the source observed the job's runs


def track_removals(
    current_set: DefinitionSet, previous_set: DefinitionSet, now: float, last_seen_at: float | None = None
) -> DefinitionSet:
    """Return `current_set` with the removals of `previous_set`, updated for the definitions that left or returned.

    `last_seen_at` is the last time at which the source is known to have matched `previous_set`. The default is `now`.
    """
    last_seen_at = min(last_seen_at or now, now)
    previous_by_name = _group_by_name((*previous_set.definitions, *previous_set.invalidated_definitions))
    current_by_name = _group_by_name(current_set.definitions)

    def find_successor(definition: JobDefinition) -> JobDefinition | None:
        """Return the current definition that continues `definition`. A change of its shards is not a removal."""
        candidates = current_by_name.get(definition.name, [])
        if definition in candidates:
            return definition
        previous_shards = set[str]().union(*(other.shards for other in previous_by_name.get(definition.name, ())))
        return next((c for c in candidates if c.shards & definition.shards or c.shards - previous_shards), None)

    removals = []
    for removal in previous_set.removals or ():
        if not removal.returned_at and (successor := find_successor(removal.definition)):
            is_recreated = removal.last_seen_at < successor.created_at < now
            removal = replace(removal, returned_at=successor.created_at if is_recreated else now)
        removals.append(removal)
    # An invalid definition is still in the source, and raises JobwatchDefinitionProblem.
    invalid_names = {problem.job_name for problem in current_set.problems} - current_by_name.keys()
    invalidated_definitions = (d for name in sorted(invalid_names) for d in previous_by_name.get(name, ()))
    current_set = replace(current_set, invalidated_definitions=tuple(invalidated_definitions))
    for name, definitions in previous_by_name.items():
        if name in invalid_names or definitions == current_by_name.get(name):
            continue
        for definition in definitions:
            if not (successor := find_successor(definition)):
                removals.append(Removal(definition, now, last_seen_at))
            elif 0 < definition.created_at < successor.created_at > last_seen_at:  # deleted and created again
                removals.append(Removal(definition, now, last_seen_at, returned_at=min(successor.created_at, now)))
    if not removals and previous_set.removals is None:
        return replace(current_set, removals=None)
    return replace(current_set, removals=tuple(_trim_removals(removals, len(current_set.definitions))))


def clamp_removal(removal: Removal, now: float) -> Removal:
    """Clamp the timestamps of `removal` to `now`. Otherwise no ack would cover it, and it would exclude fire times."""
    timestamp_fields = ("removed_at", "last_seen_at", "returned_at")
    return replace(removal, **{name: min(getattr(removal, name), now) for name in timestamp_fields})


def _group_by_name(definitions: Iterable[JobDefinition]) -> dict[str, list[JobDefinition]]:
    """Return the definitions that have a schedule, by job name. The others define no job by themselves."""
    definitions_by_name = defaultdict(list)
    for definition in definitions:
        if definition.has_schedule:
            definitions_by_name[definition.name].append(definition)
    return definitions_by_name


def _trim_removals(removals: Iterable[Removal], definition_count: int) -> Iterator[Removal]:
    """Yield the newest `removals` first, up to the limits. Each current definition may keep one more that is over."""
    pending_capacity, inactive_capacity = MAX_PENDING_REMOVALS, MAX_PENDING_REMOVALS + definition_count
    for removal in sorted(removals, key=attrgetter("removed_at"), reverse=True):
        if removal.is_pending and pending_capacity:
            pending_capacity -= 1
            yield removal
        elif inactive_capacity:
            inactive_capacity -= 1
            yield replace(removal, is_dismissed=True) if removal.is_pending else removal
