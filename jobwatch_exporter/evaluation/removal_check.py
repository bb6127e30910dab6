"""Compute the status of a shard that has left its source."""

from math import inf

from msgspec.structs import replace

from jobwatch_exporter.evaluation.context import EvaluationContext
from jobwatch_exporter.evaluation.evaluator import evaluate_shard
from jobwatch_exporter.evaluation.operator_overrides import build_overrides
from jobwatch_exporter.evaluation.problems import Problem
from jobwatch_exporter.evaluation.shard_status import ShardStatus
from jobwatch_exporter.evaluation.states import STATES, get_states
from jobwatch_exporter.model.removals import RemovedShard
from jobwatch_exporter.model.run_record import ShardRecord

REMOVAL_WARNING_DURATION = 86_400  # seconds; for a shard that had no problem
DISMISSED_STATUS = ShardStatus(is_disabled=True)  # the warning has ended, so the engine drops the shard


def evaluate_removed_shard(
    removed_shard: RemovedShard, record: ShardRecord, context: EvaluationContext, now: float
) -> ShardStatus:
    """Return the status `removed` or `paused`, or DISMISSED_STATUS. None of them has gauges that could alert."""
    removal, overrides = removed_shard.removal, context.overrides
    if context.read_error:
        return ShardStatus(unknown_cause=context.read_error)
    dismissals = (action for action in overrides.actions if action.kind in ("ack", "forget"))
    if any(action.timestamp > removal.removed_at for action in dismissals):
        return DISMISSED_STATUS
    critical_states = _get_final_critical_states(removed_shard, record, context)
    # A job that is removed during a pause may be meant to return, so the warning starts when it is no longer paused.
    began_at = removal.removed_at
    while (pause := overrides.get_active_pause(began_at)) and pause.until > began_at:
        began_at = pause.until
    expires_at = inf if critical_states else began_at + REMOVAL_WARNING_DURATION
    if now >= expires_at:
        return DISMISSED_STATUS
    cause = f"left the source {removed_shard.source}"
    if critical_states:
        cause += f" while {' and '.join(STATES[name].title.lower() for name in critical_states)}"
    problems = (Problem("removed", removal.last_seen_at, removal.removed_at),)
    status = ShardStatus(removal_cause=cause, last_start=record.start, problems=problems, valid_until=expires_at)
    if (pause := overrides.get_active_pause(now)) and now < pause.until:
        return replace(status, pause=pause, valid_until=min(expires_at, pause.until))
    return status


def _get_final_critical_states(
    removed_shard: RemovedShard, record: ShardRecord, context: EvaluationContext
) -> list[str]:
    """Return the critical states that the shard had when it left, including those that a pause was hiding.

    The record keeps only the latest runs, so a shard that has run since then is evaluated as of that run.
    """
    job, timestamp = removed_shard.job, max(removed_shard.removal.last_seen_at, record.start or 0)
    earlier_actions = (
        replace(action, until=min(action.until, timestamp))
        for action in context.overrides.actions
        if action.timestamp <= timestamp
    )
    final_context = replace(
        context,
        overrides=build_overrides(earlier_actions),
        has_never_reported=job.is_reporting_optional and record.start is None,
    )
    states = get_states(evaluate_shard(job, record, final_context, timestamp))
    return [name for name in states if STATES[name].severity == "critical"]
