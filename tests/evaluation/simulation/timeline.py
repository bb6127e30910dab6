"""The ground truth of a simulation. Times are epoch seconds, and durations are seconds."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf
from typing import NamedTuple

from tests.support.simulator import parse_test_time

START_TIME, END_TIME = parse_test_time("03-01 22:00"), parse_test_time("03-02 02:00")
HOLIDAY, HOLIDAY_START, HOLIDAY_END = "2027-03-02", parse_test_time("03-02 00:00"), parse_test_time("03-03 00:00")
GRACE = 120
MAX_RUN_DELAY = 400  # the runs of a job with a period end within this time of their fire time, unless they hang


class Window(NamedTuple):
    """A closed time range."""

    start: float
    end: float
    kind: str = ""

    def covers(self, timestamp):
        return self.start <= timestamp <= self.end

    def overlaps(self, start, end):
        return self.start <= end and start <= self.end


class Action(NamedTuple):
    kind: str  # ack, pause or resume
    timestamp: float
    until: float = 0


@dataclass
class SimulatedRun:
    start: float
    end: float  # infinite if it hangs for ever
    outcome: str  # the event that ends it. A run that is "killed" reports no finish
    last_renewal: float = 0  # of its lease; the world sets it


@dataclass
class SimulatedFireTime:
    timestamp: float
    scenario: str
    runs: list[SimulatedRun]


@dataclass
class SimulatedJob:
    name: str
    reporter: str  # wrapper, pings, finish_only or plain_keys
    interval: int
    is_periodic: bool  # it has `every` in place of `cron`
    timeout: int
    failure_threshold: int
    min_duration: int = 0
    has_holiday: bool = False
    fire_times: list[SimulatedFireTime] = field(default_factory=list, repr=False)
    actions: list[Action] = field(default_factory=list, repr=False)  # sorted by time
    # When its source does not list the job. The kind is "dropped", or "unregistered" for a deliberate removal.
    absence: Window | None = None

    def get_ack_times(self, now):
        return [action.timestamp for action in self.actions if action.kind == "ack" and action.timestamp <= now]

    def get_pauses(self, now):
        """Return the pauses as they are known at `now`: a later resume has not shortened them yet."""
        pauses = []
        for action in self.actions:
            if action.timestamp > now:
                break
            if action.kind == "pause":
                pauses.append(Window(action.timestamp, action.until))
            elif action.kind == "resume":
                pauses = [Window(pause.start, min(pause.end, action.timestamp)) for pause in pauses]
        return pauses

    def is_absent(self, timestamp):
        return bool(self.absence and self.absence.covers(timestamp))


@dataclass
class Timeline:
    jobs: list[SimulatedJob]
    disruptions: list[Window]  # sorted. The kind is outage (of Redis), restart (of the exporter) or rollback
    edit_times: list[float]  # when each `cron` changes to an equivalent expression
    scrape_times: list[float]

    def format_events(self, job, now):
        """Return one line for each event up to `now` that concerns `job`, for the message of a failed assertion."""
        events = [(timestamp, "schedule edit") for timestamp in self.edit_times]
        for window in filter(None, [*self.disruptions, job.absence]):
            events.append((window.start, f"{window.kind} until {format_time(window.end)}"))
        for kind, timestamp, until in job.actions:
            events.append((timestamp, f"{kind} until {format_time(until)}" if until else kind))
        for fire_time in job.fire_times:
            events.append((fire_time.timestamp, f"fire time: {fire_time.scenario}"))
            events += [(run.start, f"  run until {format_time(run.end)}: {run.outcome}") for run in fire_time.runs]
        events.sort(key=lambda event: event[0])
        return "\n".join(f"{format_time(timestamp)} {text}" for timestamp, text in events if timestamp <= now)


def format_time(timestamp):
    return "never" if timestamp == inf else f"{datetime.fromtimestamp(timestamp, UTC):%H:%M:%S}"
