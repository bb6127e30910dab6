"""What a check returns, and the one rule by which acks and pauses suppress it."""

from collections.abc import Iterable

from msgspec import Struct

from jobwatch_exporter.evaluation.operator_overrides import OperatorOverrides


class Problem(Struct, frozen=True, gc=False):
    """A reason for a shard to be in `state`. Times are epoch seconds."""

    state: str  # the name of one of PRIMARY_STATES
    began_at: float  # when it could first be seen. An ack from then on covers it
    occurred_at: float  # when its cause happened, such as the fire time of a miss. A pause at that time covers it


def is_suppressed(problem: Problem, overrides: OperatorOverrides) -> bool:
    """Return whether an ack or a pause covers `problem`."""
    return problem.began_at <= overrides.acked_at or _has_occurred_in_pause(problem, overrides)


def filter_problems(problems: Iterable[Problem], overrides: OperatorOverrides) -> tuple[list[Problem], bool]:
    """Return the `problems` that are not suppressed, and whether any of the others is suppressed only by an ack."""
    if not overrides.actions:
        return list(problems), False
    unpaused_problems = [problem for problem in problems if not _has_occurred_in_pause(problem, overrides)]
    open_problems = [problem for problem in unpaused_problems if not is_suppressed(problem, overrides)]
    return open_problems, len(open_problems) < len(unpaused_problems)


def _has_occurred_in_pause(problem: Problem, overrides: OperatorOverrides) -> bool:
    return overrides.get_active_pause(problem.occurred_at) is not None
