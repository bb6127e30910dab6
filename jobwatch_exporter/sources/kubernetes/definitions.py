"""Parse a CronJob into a job definition. Performs no I/O."""

from functools import lru_cache

from msgspec.structs import replace

from jobwatch_exporter.model.job_definitions import ESSENTIAL_KEYS, DefinitionSet
from jobwatch_exporter.model.job_settings import parse_flat_settings
from jobwatch_exporter.model.scan_result import ScanResult
from jobwatch_exporter.model.setting_parsers import parse_period
from jobwatch_exporter.protocol.durations import MAX_DURATION
from jobwatch_exporter.schedule import Schedule, ScheduleError
from jobwatch_exporter.sources.kubernetes.api_types import CronJob

ANNOTATION_PREFIX = "jobwatch/"
# api.READ_TIMEOUT_SECONDS, plus the time until every replica sees the stale checkpoint and suspends evaluation.
_HANG_DETECTION_SECONDS = 50
_SAMPLE_START, _SAMPLE_SIZE = 1_800_000_000, 30  # the fire times whose intervals are compared
_REJECTED_ANNOTATIONS = dict.fromkeys(ESSENTIAL_KEYS, "is ignored, because the CronJob determines it") | {
    "labels": "use one annotation per label, such as jobwatch/labels.team"
}


def parse_cronjob(source: str, name: str, cronjob: CronJob) -> DefinitionSet:
    """Return the definition of the job `name`, with a problem for each invalid `jobwatch/` annotation."""
    scan_result, spec = ScanResult(source), cronjob.spec
    raw_settings = {
        annotation.removeprefix(ANNOTATION_PREFIX).replace("-", "_"): value
        for annotation, value in cronjob.metadata.annotations.items()
        if annotation.startswith(ANNOTATION_PREFIX)
    }
    schedule_settings: dict[str, object] = {"cron": spec.schedule, "dialect": "kubernetes"}
    if "fixed_delay" in raw_settings:  # for a frequent schedule that only restarts the job once it has ended
        try:
            schedule_settings = {"fixed_delay": parse_period(raw_settings.pop("fixed_delay"))}
        except ValueError as error:
            scan_result.add_problem("annotations", name, f"fixed_delay: {error}")
    for key in sorted(_REJECTED_ANNOTATIONS.keys() & raw_settings.keys()):
        del raw_settings[key]
        scan_result.add_problem("annotations", name, f"{key}: {_REJECTED_ANNOTATIONS[key]}")
    scan_result.add_definition("annotations", parse_flat_settings(raw_settings) | {"name": name}, is_observed=True)
    [base_definition] = scan_result.definitions
    # Set `shards` explicitly. Otherwise `defaults` could add shards for which no run is ever stored.
    settings = base_definition.settings | schedule_settings | {"shards": 1}
    if spec.time_zone:
        settings["timezone"] = spec.time_zone
    if spec.suspend:
        settings["disabled"] = True
    start_delay = 0 if "grace" in settings else _limit_start_delay(spec.starting_deadline_seconds, spec.schedule)
    definition = replace(
        base_definition,
        settings=settings,
        max_start_delay=start_delay,
        hang_detection_delay=_HANG_DETECTION_SECONDS,
        created_at=cronjob.metadata.creation_timestamp.timestamp(),
    )
    return DefinitionSet((definition,), tuple(scan_result.problems))


@lru_cache(maxsize=1024)
def _limit_start_delay(starting_deadline: float, expression: str) -> float:
    """Return `starting_deadline`, but at most the schedule's shortest interval.

    The controller starts only the latest missed fire time, so no run is later than that.
    """
    try:
        schedule = Schedule.parse(expression, "UTC", "kubernetes")
    except ScheduleError:  # reported when the definition is merged
        return 0
    start_delay, fire_time = min(starting_deadline, MAX_DURATION), schedule.next_after(_SAMPLE_START)
    for _ in range(_SAMPLE_SIZE if start_delay else 0):
        if fire_time and (next_fire_time := schedule.next_after(fire_time)):
            start_delay, fire_time = min(start_delay, next_fire_time - fire_time), next_fire_time
    return start_delay
