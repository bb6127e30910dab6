"""Convert a stream of CronJob and Job changes into job definitions and observed runs. Performs no I/O."""

from collections import defaultdict
from dataclasses import dataclass

from jobwatch_exporter.config.sources import KubernetesSettings
from jobwatch_exporter.model.job_definitions import DefinitionSet, ObservedRun
from jobwatch_exporter.sources.kubernetes import runs
from jobwatch_exporter.sources.kubernetes.api_types import BatchJob, CronJob
from jobwatch_exporter.sources.kubernetes.definitions import parse_cronjob


@dataclass(slots=True)
class _CronJobEntry:
    """A CronJob, with its jobwatch job name and its parsed definition."""

    name: str
    cronjob: CronJob
    definition_set: DefinitionSet
    is_status_pending: bool = True  # runs still have to be inferred from its status


class CronJobTracker:
    """Caches CronJobs and Jobs. They arrive on separate watches, so a Job may arrive before its CronJob."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._settings = settings
        self._entries: dict[str, _CronJobEntry] = {}  # by CronJob UID
        # By CronJob UID, then Job UID. Includes the Jobs of unknown CronJobs, which may match the selector later.
        self._jobs: defaultdict[str, dict[str, BatchJob]] = defaultdict(dict)
        self._definition_set: DefinitionSet | None = None  # None if it must be rebuilt
        self._pending_runs: dict[tuple[str, str], ObservedRun] = {}

    def upsert_object(self, api_object: CronJob | BatchJob) -> None:
        """Apply a listed, added or modified object."""
        if isinstance(api_object, BatchJob):
            self._upsert_job(api_object)
        elif deletion_time := api_object.metadata.deletion_timestamp:  # a terminating CronJob creates no more Jobs
            self._remove_cronjob(api_object, deletion_time.timestamp())
        else:
            self._upsert_cronjob(api_object)

    def remove_object(self, api_object: CronJob | BatchJob, now: float) -> None:
        """Apply the deletion of an object, observed at `now`."""
        if isinstance(api_object, CronJob):
            self._remove_cronjob(api_object, now)
        elif owner_uid := api_object.cronjob_uid:
            self._jobs[owner_uid].pop(api_object.metadata.uid, None)
            if not self._jobs[owner_uid]:
                del self._jobs[owner_uid]
            if entry := self._entries.get(owner_uid):
                self._record_run(runs.build_deleted_run(entry.name, api_object, entry.cronjob, now))

    @property
    def has_updates(self) -> bool:
        return self._definition_set is None or bool(self._pending_runs)

    def pop_updates(self) -> tuple[DefinitionSet, list[ObservedRun]]:
        """Return all job definitions, and the runs that have started or ended since the previous call."""
        if self._definition_set is None:
            entries = sorted(self._entries.values(), key=lambda entry: entry.name)
            self._definition_set = DefinitionSet(
                tuple(item for entry in entries for item in entry.definition_set.definitions),
                tuple(item for entry in entries for item in entry.definition_set.problems),
            )
        pending_runs, self._pending_runs = self._pending_runs.values(), {}
        # Sort by time, because report.lua discards a run that is much older than the latest as a duplicate.
        return self._definition_set, sorted(pending_runs, key=lambda run: run.finish or run.start)

    def _upsert_job(self, job: BatchJob) -> None:
        if not (owner_uid := job.cronjob_uid):
            return
        previous_job = self._jobs[owner_uid].get(job.metadata.uid)
        self._jobs[owner_uid][job.metadata.uid] = job
        if entry := self._entries.get(owner_uid):
            run = runs.build_run(entry.name, job)
            if not previous_job or run != runs.build_run(entry.name, previous_job):
                self._record_run(run)

    def _upsert_cronjob(self, cronjob: CronJob) -> None:
        metadata = cronjob.metadata
        name = f"{self._settings.job_name_prefix}{metadata.namespace}/{metadata.name}"
        definition_set = parse_cronjob(self._settings.name, name, cronjob)
        jobs = self._jobs.get(metadata.uid, {}).values()
        if not (entry := self._entries.get(metadata.uid)):
            entry = self._entries[metadata.uid] = _CronJobEntry(name, cronjob, DefinitionSet())
            for job in jobs:
                self._record_run(runs.build_run(name, job))
        if definition_set != entry.definition_set:
            self._definition_set = None
        entry.cronjob, entry.definition_set = cronjob, definition_set
        # Infer runs from the status only initially. After that, the watch reports the end of every Job, even of one
        # that is deleted immediately.
        if entry.is_status_pending:
            entry.is_status_pending = runs.is_status_stale(cronjob, jobs)
            for run in runs.infer_runs_from_status(name, cronjob, jobs):
                self._record_run(run)

    def _remove_cronjob(self, cronjob: CronJob, deleted_at: float) -> None:
        if not (entry := self._entries.pop(cronjob.metadata.uid, None)):
            return
        self._definition_set = None
        # Close the open runs. Otherwise a later CronJob of the same name would appear to exceed its timeout.
        # The finish keeps what the run had done by then: excluded fire times, or exceeded its timeout.
        for job in self._jobs.get(cronjob.metadata.uid, {}).values():
            if (run := runs.build_run(entry.name, job)).outcome == "running":
                self._record_run(run._replace(outcome="unknown", finish=max(deleted_at // 1, run.start)))

    def _record_run(self, run: ObservedRun) -> None:
        """Queue `run`, unless it is already queued as finished: a later event is never more accurate."""
        previous_run = self._pending_runs.get((run.job_name, run.run_key))
        if not previous_run or previous_run.outcome == "running":
            self._pending_runs[run.job_name, run.run_key] = run
