"""The metrics that the exporter derives from a pipeline's summary."""

from jobwatch_exporter.metrics.pipeline_metrics import METRICS, PipelineMetrics
from tests.supervisor.in_memory import InMemorySupervisor


def collect_gauges(supervisor, summary, now):
    samples = PipelineMetrics().collect_samples([supervisor.tracker.pipeline], {"orders": summary}, now)
    return {name: value for name, _, value in samples}


def test_polled_pipeline_exports_all_metrics():
    supervisor = InMemorySupervisor(max_age=600)
    supervisor.poll(0, [(1, 1)])
    supervisor.poll(700, [(1, 2), (2, 1)])
    values = collect_gauges(supervisor, supervisor.get_summary(), supervisor.now)
    assert values.keys() == METRICS.keys()
    assert values["jobwatch_tasks_oldest_age_seconds"] == 700
    assert values["jobwatch_tasks_max_age_seconds"] == 600


def test_staleness_gauges_match_is_stale():
    supervisor = InMemorySupervisor(poll=10)
    for seconds_since_poll, is_stale in [(150, False), (151, True)]:
        values = collect_gauges(supervisor, supervisor.get_summary(), supervisor.now + seconds_since_poll)
        stale_after = values["jobwatch_supervisor_stale_after_seconds"]
        assert (values["jobwatch_supervisor_seconds_since_poll"] > stale_after) == is_stale
        assert supervisor.tracker.pipeline.is_stale(supervisor.now, supervisor.now + seconds_since_poll) == is_stale
