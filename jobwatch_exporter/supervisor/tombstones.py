"""Keep the tasks that the query no longer returns, in case their rows were only temporarily hidden.

Otherwise, after a poll that misses some rows, abandoned tasks would return as new tasks with no attempts used. Nearly
every removed task has finished, so only the existing and the resent tasks are kept for long.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from jobwatch_exporter.supervisor.task_state import Task


class RetentionPolicy(NamedTuple):
    """How long tombstones are kept, and how many."""

    ttl_seconds: float
    max_count: int


DEFAULT_RETENTION = RetentionPolicy(3600, 10_000)
EXTENDED_RETENTION = RetentionPolicy(7 * 86400, 1_000_000)  # for existing or resent tasks


class TaskTombstones:
    """The removed tasks by id. `dirty_ids` has the ids whose tombstones changed since the last save."""

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self.dirty_ids: set[str] = set()
        # Each is ordered by `removed_at`.
        self._default_tasks = OrderedDict[str, Task]()
        self._extended_tasks = OrderedDict[str, Task]()
        for task in sorted(tasks, key=attrgetter("removed_at")):
            self._insert_task(task)

    def __iter__(self) -> Iterator[str]:
        return chain(self._default_tasks, self._extended_tasks)

    def get(self, task_id: str) -> Task | None:
        return self._default_tasks.get(task_id) or self._extended_tasks.get(task_id)

    def add(self, task: Task, now: float) -> None:
        self.pop(task.id)
        task.removed_at = now
        self._insert_task(task)
        self.dirty_ids.add(task.id)

    def pop(self, task_id: str) -> Task | None:
        task = self._default_tasks.pop(task_id, None) or self._extended_tasks.pop(task_id, None)
        if task:
            task.removed_at = 0
            self.dirty_ids.add(task_id)
        return task

    def evict_expired(self, now: float) -> None:
        """Delete the oldest tombstones that exceed their policy's TTL or count."""
        for policy, tasks in ((DEFAULT_RETENTION, self._default_tasks), (EXTENDED_RETENTION, self._extended_tasks)):
            while tasks and (
                len(tasks) > policy.max_count or now - next(iter(tasks.values())).removed_at > policy.ttl_seconds
            ):
                self.dirty_ids.add(tasks.popitem(last=False)[0])

    def _insert_task(self, task: Task) -> None:
        has_extended_retention = task.is_existing or task.attempt_count or task.attempts_by_stage
        tasks = self._extended_tasks if has_extended_retention else self._default_tasks
        tasks[task.id] = task
