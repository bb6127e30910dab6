"""Keep the in-memory task tracker synchronized with Redis while this supervisor is the leader."""

from contextlib import suppress

from jobwatch_exporter.config.pipelines import Pipeline
from jobwatch_exporter.model.pipeline_summary import PipelineSummary
from jobwatch_exporter.storage.connection import REDIS_ERRORS
from jobwatch_exporter.supervisor.pipeline_logger import PipelineLogger
from jobwatch_exporter.supervisor.resend_policy import apply_retry_requests
from jobwatch_exporter.supervisor.state_store import DryRunStore, LeasedStore
from jobwatch_exporter.supervisor.task_tracker import TaskTracker


class LeaderElector:
    """Owns a pipeline's lease, and the tracker that is valid only while the lease is held."""

    def __init__(self, pipeline: Pipeline, state_store: LeasedStore, logger: PipelineLogger) -> None:
        self.lease_seconds = state_store.lease.duration_seconds
        self.is_dry_run = isinstance(state_store, DryRunStore)
        self._pipeline = pipeline
        self._state_store = state_store
        self._logger = logger
        self._tracker: TaskTracker | None = None  # kept through a Redis outage, with its unsaved changes
        self._applied_retry_ids: set[str] = set()
        self._is_renewing = False

    def acquire_leadership(self) -> TaskTracker | None:
        """Acquire or renew the lease and return the tracker, or None while another supervisor is the leader."""
        self._state_store.check_format()
        revision = self._state_store.acquire_lease()
        self._is_renewing = revision is not None
        if revision is None:
            self._tracker = None
        elif self._tracker is None or revision != self._state_store.revision:
            self._tracker = self._sync_tracker(revision)
            self._state_store.revision = revision
        return self._tracker

    def apply_retry_requests(self, tracker: TaskTracker, now: float) -> None:
        """Apply the operators' new retry requests to `tracker`. The next save deletes them from Redis."""
        retry_requests = self._state_store.read_retry_requests()
        for task_id in self._applied_retry_ids:  # already applied, but not yet saved
            retry_requests.pop(task_id, None)
        apply_retry_requests(tracker, retry_requests, now)
        self._applied_retry_ids.update(retry_requests)

    def save_state(self, summary: PipelineSummary | None = None) -> None:
        """Write the unsaved changes and `summary`. Raise LeaseLostError if this supervisor is no longer the leader."""
        tracker = self._tracker
        assert tracker
        self._state_store.save_state(tracker, summary, self._applied_retry_ids)
        tracker.dirty_ids.clear()
        tracker.pending_events.clear()
        tracker.tombstones.dirty_ids.clear()
        self._applied_retry_ids.clear()

    def renew_lease(self) -> None:
        """Renew the lease if it is held. Another thread calls this, so that the lease outlasts a slow poll."""
        if self._is_renewing:
            with suppress(*REDIS_ERRORS):  # the next poll reports it
                self._state_store.acquire_lease()

    def stop_renewing(self) -> None:
        """Disable `renew_lease` until the next `acquire_leadership`, so that a failing leader can be replaced."""
        self._is_renewing = False

    def release_lease(self) -> None:
        """Release the lease if it is held, so that a standby does not have to wait for it to expire."""
        if self._is_renewing:
            self._is_renewing = False
            with suppress(*REDIS_ERRORS):
                self._state_store.release_lease()

    def _sync_tracker(self, revision: str) -> TaskTracker:
        """Return a tracker that is reconciled with Redis, whose stored `revision` is not the expected one."""
        tracker = self._tracker
        if tracker and not revision:
            self._logger.warning("Redis has lost its data; the open tasks now count as existing")
            tracker.mark_all_existing()
            return tracker
        if tracker and self._state_store.is_local_revision(revision):
            # A write timed out but was applied, or a failover lost writes. Rewrite everything from memory.
            tracker.dirty_ids.update(tracker.tasks, self._state_store.read_tasks())
            tracker.tombstones.dirty_ids.update(tracker.tombstones, self._state_store.read_tombstones())
            return tracker
        self._applied_retry_ids.clear()
        tasks, tombstones = self._state_store.read_tasks(), self._state_store.read_tombstones()
        return TaskTracker(self._pipeline, tasks, self._state_store.read_state(), tombstones.values())
