"""Replay a timeline against a real Redis and a real evaluation engine, on a simulated clock."""

from contextlib import suppress
from functools import partial
from itertools import count
from math import inf

import redis

from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.model.job_definitions import DefinitionSet, JobDefinition
from jobwatch_exporter.protocol.constants import DEFAULT_EXIT_WAIT, RENEW_INTERVAL
from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.action_log import add_actions
from jobwatch_exporter.storage.job_definitions import publish_definitions, remove_source
from jobwatch_exporter.storage.reports import send_reports
from jobwatch_exporter.storage.run_history import record_plain_runs
from tests.evaluation.simulation.timeline import GRACE, HOLIDAY, START_TIME


class World:
    def __init__(self, simulator, timeline):
        self._simulator, self._timeline = simulator, timeline
        self._run_numbers = count(1)
        self._is_redis_up = True
        self._queued_reports = []  # the (run, report, retry deadline) of each report that waits for Redis
        self._backup = None
        self._edit_count = 0

    def iter_snapshots(self):
        """Replay the events in time order, and yield the snapshot of each scrape."""
        self._simulator.advance_clock_to(START_TIME - 1)
        for job in self._timeline.jobs:
            if job.absence:
                self._register_job(job)
        self._apply_config()
        for timestamp, handler in sorted(self._iter_events(), key=lambda event: event[0]):
            if timestamp == inf:
                break
            if timestamp != self._simulator.now:
                self._simulator.set_time(timestamp)
            if snapshot := handler():
                yield snapshot

    def _iter_events(self):
        """Yield the (time, handler) of each event."""
        timeline = self._timeline
        for job in timeline.jobs:
            for fire_time in job.fire_times:
                for run in fire_time.runs:
                    yield from self._iter_run_events(job, run)
            for action in job.actions:
                yield action.timestamp, partial(self._add_action, job, action)
            if job.absence:
                yield job.absence.start, partial(self._remove_job, job)
                yield job.absence.end, partial(self._register_job, job)
        for start, end, kind in timeline.disruptions:
            yield start, getattr(self, f"_begin_{kind}")
            yield end, getattr(self, f"_end_{kind}")
        yield from ((timestamp, self._edit_schedules) for timestamp in timeline.edit_times)
        yield from ((timestamp, self._scrape) for timestamp in timeline.scrape_times)

    def _scrape(self):
        engine = self._simulator.engine
        snapshot = engine.read_snapshot()
        engine.sync_state()
        assert not any(record_plain_runs(self._simulator.connection, engine.plain_runs))
        engine.plain_runs.clear()
        return snapshot

    # Reports

    def _iter_run_events(self, job, run):
        report_event = partial(self._report_event, job, run, f"{next(self._run_numbers):016x}")
        if job.reporter != "finish_only" and run.outcome != "skipped":
            yield run.start, partial(report_event, "start")
        if job.reporter == "wrapper":
            for timestamp in range(run.start + RENEW_INTERVAL, run.end, RENEW_INTERVAL):
                yield timestamp, partial(report_event, "start")
        if run.outcome != "killed":
            yield run.end, partial(report_event, run.outcome)

    def _report_event(self, job, run, run_id, event):
        now = self._simulator.now
        if job.reporter == "plain_keys":
            key, value = ("DownException", now) if event == "start" else ("DurationMillis", now - run.start)
            with suppress(redis.ConnectionError):
                self._simulator.connection.client.set(f"Job{key}:{job.name}", round(value * 1000))
        elif job.reporter == "wrapper":
            report = Report(job.name, "", event, run_id, now, now - run.start, exit_wait=DEFAULT_EXIT_WAIT)
            self._send_report(run, report, run.end if run.outcome == "killed" else run.end + DEFAULT_EXIT_WAIT)
        elif self._simulator.engine:  # the exporter queues a finish until Redis recovers
            report = Report(job.name, "", event, run_id if job.reporter == "pings" else "", now)
            self._send_report(run, report, 0 if event == "start" else inf)

    def _send_report(self, run, report, retry_deadline):
        if not self._is_redis_up:
            self._queued_reports.append((run, report, retry_deadline))
            return
        assert send_reports(self._simulator.connection, [report]) == [None]
        if report.event == "start":
            run.last_renewal = self._simulator.now

    # Operators and job definitions

    def _add_action(self, job, action):
        operator_action = OperatorAction(action.kind, action.timestamp, "ann", job.name, until=action.until)
        add_actions(self._simulator.connection, [operator_action])

    def _register_job(self, job):
        """Publish `job` as the only job of a source with the same name."""
        definition = JobDefinition(_build_settings(job, edit_count=0))
        publish_definitions(self._simulator.connection, job.name, DefinitionSet((definition,)))
        self._run_cycle()

    def _remove_job(self, job):
        if job.absence.kind == "unregistered":
            remove_source(self._simulator.connection, job.name)
        else:
            publish_definitions(self._simulator.connection, job.name, DefinitionSet())
        self._run_cycle()

    def _edit_schedules(self):
        self._edit_count += 1
        self._apply_config()

    def _apply_config(self):
        settings = [_build_settings(job, self._edit_count) for job in self._timeline.jobs if not job.absence]
        self._simulator.configure_jobs(*settings, ping={"key": "k"})

    def _run_cycle(self):
        """Run the cycle that the exporter starts within a second or two of a change."""
        if self._simulator.engine:
            self._scrape()

    # Disruptions

    def _run_idle_cycle(self):
        self._simulator.advance_clock_to(self._simulator.now)

    def _begin_outage(self):
        self._run_idle_cycle()
        self._simulator.disconnect_redis()
        self._is_redis_up = False
        self._run_idle_cycle()

    def _end_outage(self):
        self._simulator.reconnect_redis()
        self._is_redis_up = True
        self._run_idle_cycle()
        queued_reports, self._queued_reports = self._queued_reports, []
        for run, report, retry_deadline in queued_reports:
            if retry_deadline >= self._simulator.now:
                self._send_report(run, report, retry_deadline)

    def _begin_restart(self):
        self._run_cycle()
        self._simulator.stop_exporter()

    def _end_restart(self):
        self._simulator.start_exporter()
        self._run_cycle()

    def _begin_rollback(self):
        self._run_cycle()
        self._backup = self._simulator.create_backup()

    def _end_rollback(self):
        self._run_idle_cycle()
        self._simulator.restore_backup(self._backup)
        self._run_cycle()


def _build_settings(job, edit_count):
    settings = {"name": job.name, "timezone": "UTC", "grace": GRACE, "timeout": job.timeout}
    settings["failure_threshold"] = job.failure_threshold
    if job.min_duration:
        settings["min_duration"] = job.min_duration
    if job.has_holiday:
        settings["skip_dates"] = [HOLIDAY]
    if job.is_periodic:
        return settings | {"every": job.interval}
    return settings | {"cron": f"{'0' * (edit_count % 2)}0-59/{job.interval // 60} * * * *"}
