"""At every scrape of a simulated timeline, the states match the ground truth, and the history agrees with them.

Set the environment variable SIMULATIONS to the number of seeds to run. simulation/__init__.py lists the modules.
"""

import os
from collections import Counter

import pytest

from jobwatch_exporter.query.run_history import read_shard_history
from tests.evaluation.simulation.features import get_features
from tests.evaluation.simulation.generator import SCENARIOS, generate_timeline
from tests.evaluation.simulation.invariants import check_shard
from tests.evaluation.simulation.oracle import JobOracle
from tests.evaluation.simulation.timeline import format_time
from tests.evaluation.simulation.world import World

DEFAULT_SEEDS = range(3)
SEEDS = range(int(os.environ.get("SIMULATIONS", len(DEFAULT_SEEDS))))

EXPECTED_STATES = {"ok", "running", "down", "failed", "timeout", "too_fast", "paused", "acknowledged", "removed"}
EXPECTED_RESULTS = {"success", "failure", "running", "unknown", "missed", "skipped", "excluded"}


@pytest.mark.parametrize("seed", SEEDS)
def test_states_and_history_match_simulated_timeline(simulator, seed):
    timeline = generate_timeline(seed)
    oracles = [JobOracle(job, timeline) for job in timeline.jobs]
    seen_states, seen_results = set(), set()
    for snapshot in World(simulator, timeline).iter_snapshots():
        for oracle in oracles:
            shard_view = next(iter(snapshot.get_shard_views(oracle.job.name)), None)
            history = shard_view and read_shard_history(simulator.connection, snapshot, shard_view)
            try:
                check_shard(oracle, shard_view, history, snapshot.timestamp)
            except AssertionError as error:
                error.add_note(format_failure_context(timeline, oracle.job, shard_view, history, snapshot.timestamp))
                raise
            if shard_view:
                seen_states.update(shard_view.states)
                seen_results.update(fire_time.result for fire_time in history.fire_times)
    if seed in DEFAULT_SEEDS:
        assert seen_states >= EXPECTED_STATES and seen_results >= EXPECTED_RESULTS
        assert ("unconfirmed" in seen_states) == ("unconfirmed" in seen_results) == bool(timeline.disruptions)


def test_default_seeds_reach_each_feature():
    timelines = [generate_timeline(seed) for seed in DEFAULT_SEEDS]
    feature_counts, scenarios = Counter(), set()
    for timeline in timelines:
        for job in timeline.jobs:
            feature_counts.update(get_features(job, timeline))
            scenarios.update(fire_time.scenario for fire_time in job.fire_times)
    assert [feature for feature, count in feature_counts.items() if not count] == []
    assert scenarios >= SCENARIOS.keys()
    disruption_kinds = {window.kind for timeline in timelines for window in timeline.disruptions}
    assert disruption_kinds == {"outage", "restart", "rollback"}
    assert any(timeline.edit_times for timeline in timelines)


def format_failure_context(timeline, job, shard_view, history, now):
    status = f"{shard_view.states}: {shard_view.format_reason(now)}" if shard_view else "not listed"
    fire_times = reversed(history.fire_times) if history else ()
    return "\n".join(
        [
            f"{job} at {format_time(now)} is {status}",
            "Timeline:",
            timeline.format_events(job, now),
            "History:",
            *(f"{format_time(fire_time.timestamp)} {fire_time.result}" for fire_time in fire_times),
        ]
    )
