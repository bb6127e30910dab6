"""The queue of an outbox's undelivered reports, and the policy for dropping them when it is full."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from jobwatch_exporter.protocol.report import Report

Callback = Callable[[], object]


class QueueEntry(NamedTuple):
    report: Report
    on_attempted: Callback | None = None
    closes_lease: bool = False  # the server may have stored the run's start, so it counts as killed without `report`


class ReportQueue(OrderedDict[str, QueueEntry]):
    """Maps a run ID to the run's latest undelivered report, oldest first. Not thread-safe.

    One entry per run is enough, because a finish is complete without its start.
    """

    def get_oldest(self, count: int | None) -> list[QueueEntry]:
        """Return the first `count` entries, or all of them if `count` is None."""
        return list(islice(self.values(), count))

    def drop_excess(self, entries: list[QueueEntry], capacity: int) -> int:
        """Remove the least important finishes in `entries` until `capacity` remain, and return the number removed.

        A start is never removed: the outbox holds it anyway, to renew the lease.
        """
        if len(entries) <= capacity:
            return 0
        finishes = [entry for entry in entries if entry.report.event != "start"]
        latest_by_shard = {(entry.report.name, entry.report.shard): entry for entry in finishes}

        def get_priority(entry: QueueEntry) -> tuple[bool, bool, bool]:
            report = entry.report
            is_latest = latest_by_shard[report.name, report.shard] is entry  # it decides the shard's state
            return entry.closes_lease, is_latest, report.event in ("failure", "killed")

        excess_entries = sorted(finishes, key=get_priority)[: max(len(finishes) - capacity, 0)]  # stable: oldest first
        return sum(self.pop(entry.report.run_id, None) is not None for entry in excess_entries)
