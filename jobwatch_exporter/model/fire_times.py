"""A run as the evaluation sees it, and a fire time with its result. Times are epoch seconds."""

from math import inf
from typing import Literal

from msgspec import Struct

from jobwatch_exporter.protocol.constants import LEASE_DURATION

# `retry`: the run raised, and its scheduler is expected to try again. `unknown`: it ended with no outcome.
RunOutcome = Literal["running", "success", "failure", "killed", "retry", "unknown", "skipped"]
FireTimeResult = Literal["success", "failure", "running", "unknown", "missed", "skipped", "excluded", "unconfirmed"]
FAILED_OUTCOMES = ("failure", "killed")


class Run(Struct, frozen=True, gc=False):
    """One run of a shard, from its record or from its history."""

    start: float
    end: float  # of a run that has not reported a finish, the time up to which it counts as in progress
    outcome: RunOutcome
    is_lease_expired: bool = False  # it was killed at an unknown time soon after `end`, its last renewal
    omitted_count: int = 0  # the failed runs just before this one, which the record does not list

    @property
    def detected_at(self) -> float:
        """When the run's outcome became known."""
        return self.end + LEASE_DURATION if self.is_lease_expired else self.end


class FireTime(Struct, frozen=True, gc=False):
    """One fire time of a shard, with its runs in the order of their starts."""

    timestamp: float
    result: FireTimeResult
    runs: tuple[Run, ...] = ()
    failed_run: Run | None = None  # for a failure, the last run that caused it
    retry_deadline: float = inf  # when a retry that has not come makes it a failure: the next fire time
