"""Convert local fire times to epoch seconds, applying a scheduler's behaviour at DST transitions."""

import math
from collections.abc import Callable
from datetime import UTC, datetime, tzinfo
from enum import Enum, auto
from typing import NamedTuple

from jobwatch_exporter.schedule.local_fire_times import LocalFireTimes
from jobwatch_exporter.schedule.timezones import SECONDS_PER_DAY, OffsetTransition, Zone, find_nearby_transition

# Just inside the range of `datetime`, in any time zone.
_MIN_TIMESTAMP = int(datetime(2, 1, 1, tzinfo=UTC).timestamp())
_MAX_TIMESTAMP = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp())

# The offsets from `find_nearby_transition` are valid for at least this many seconds around the queried time.
_OFFSET_VALIDITY = 2 * SECONDS_PER_DAY


class DstGapPolicy(Enum):
    """How a scheduler handles the fire times in the local time range that a DST transition skips."""

    SKIP = auto()
    FIRE_AT_TRANSITION = auto()
    FIRE_AT_OLD_OFFSET = auto()  # only the first skipped fire time: 02:30 becomes 03:30


class FireTimeCalculator(NamedTuple):
    """Local fire times and a DST policy. Results are epoch seconds, or plus or minus infinity for no fire time."""

    local_times: LocalFireTimes
    # Whether the scheduler fires in each occurrence (fold) of a repeated local time.
    should_fire_in_first_fold: bool = True
    should_fire_in_second_fold: bool = True
    gap_policy: DstGapPolicy = DstGapPolicy.SKIP
    # Selects the transitions at which the scheduler's behaviour is undefined. No run is expected in the local hours
    # that overlap such a transition.
    is_undefined_at: Callable[[OffsetTransition], bool] = lambda transition: False
    zone: Zone | None = None  # set if the expression specifies a time zone

    def find_next_fire_time(self, epoch: float, zone: tzinfo) -> float:
        """Return the first fire time strictly after `epoch`."""
        start = math.floor(min(max(epoch, _MIN_TIMESTAMP), _MAX_TIMESTAMP)) + 1
        if not self.should_fire_in_first_fold:
            # If queried during the first fold, Quartz continues from the same local time in the second fold.
            transition_at, offset_before, offset_after = find_nearby_transition(zone, start // SECONDS_PER_DAY)
            if transition_at - (offset_before - offset_after) <= start < transition_at:
                start += offset_before - offset_after
        while start <= _MAX_TIMESTAMP:
            fire_time = self._find_next_near_transition(start, find_nearby_transition(zone, start // SECONDS_PER_DAY))
            if fire_time - start <= _OFFSET_VALIDITY or fire_time == math.inf:
                return fire_time
            start = int(fire_time) - SECONDS_PER_DAY  # the offset may differ there, so search again
        return math.inf

    def find_previous_fire_time(self, epoch: float, zone: tzinfo) -> float:
        """Return the latest fire time at or before `epoch`."""
        start = math.floor(min(max(epoch, _MIN_TIMESTAMP - 1), _MAX_TIMESTAMP))
        while start >= _MIN_TIMESTAMP:
            transition = find_nearby_transition(zone, start // SECONDS_PER_DAY)
            fire_time = self._find_previous_near_transition(start, transition)
            if start - fire_time <= _OFFSET_VALIDITY or fire_time == -math.inf:
                return fire_time
            start = int(fire_time) + SECONDS_PER_DAY
        return -math.inf

    def is_query_time_dependent(self, epoch: float, end: float, zone: tzinfo) -> bool:
        """Return whether `find_next_fire_time` may not return `end` for every time in the interval around `epoch`."""
        return not self.should_fire_in_first_fold and (_is_ambiguous(epoch, zone) or _is_ambiguous(end, zone))

    def _find_next_near_transition(self, start: int, transition: OffsetTransition) -> float:
        transition_at, offset_before, offset_after = transition
        old_offset_end, catch_up_time, new_offset_start = self._resolve_transition(transition)
        if (
            start <= transition_at
            and (local_time := self.local_times.find_at_or_after(start + offset_before)) < old_offset_end
        ):
            return local_time - offset_before
        if catch_up_time is not None and start <= catch_up_time:
            return catch_up_time
        return self.local_times.find_at_or_after(max(start + offset_after, new_offset_start)) - offset_after

    def _find_previous_near_transition(self, start: int, transition: OffsetTransition) -> float:
        transition_at, offset_before, offset_after = transition
        old_offset_end, catch_up_time, new_offset_start = self._resolve_transition(transition)
        if (
            start >= transition_at
            and (local_time := self.local_times.find_at_or_before(start + offset_after)) >= new_offset_start
        ):
            return local_time - offset_after
        if catch_up_time is not None and start >= catch_up_time:
            return catch_up_time
        return self.local_times.find_at_or_before(min(start + offset_before, old_offset_end - 1)) - offset_before

    def _resolve_transition(self, transition: OffsetTransition) -> tuple[float, float | None, float]:
        """Return (old_offset_end, catch_up_time, new_offset_start) for `transition`.

        The old offset applies before the local time `old_offset_end`, and the new offset from the local time
        `new_offset_start`. `catch_up_time` is the epoch time of the single run that replaces the skipped fire times, or
        None.
        """
        old_offset_end = transition.timestamp + transition.offset_before
        new_offset_start = transition.timestamp + transition.offset_after
        if new_offset_start == old_offset_end:
            return old_offset_end, None, new_offset_start
        if self.is_undefined_at(transition):
            lower_bound, upper_bound = sorted((old_offset_end, new_offset_start))
            return lower_bound - lower_bound % 3600, None, upper_bound + -upper_bound % 3600
        if new_offset_start < old_offset_end:
            return (
                old_offset_end if self.should_fire_in_first_fold else new_offset_start,
                None,
                new_offset_start if self.should_fire_in_second_fold else old_offset_end,
            )
        if (
            self.gap_policy is DstGapPolicy.SKIP
            or (skipped_time := self.local_times.find_at_or_after(old_offset_end)) >= new_offset_start
        ):
            return old_offset_end, None, new_offset_start
        delay = skipped_time - old_offset_end if self.gap_policy is DstGapPolicy.FIRE_AT_OLD_OFFSET else 0
        return old_offset_end, transition.timestamp + delay, new_offset_start + delay


def _is_ambiguous(timestamp: float, zone: tzinfo) -> bool:
    """Return whether the local time at `timestamp` occurs twice in `zone`."""
    if not _MIN_TIMESTAMP <= timestamp <= _MAX_TIMESTAMP:
        return False
    transition_at, offset_before, offset_after = find_nearby_transition(zone, int(timestamp) // SECONDS_PER_DAY)
    return abs(timestamp - transition_at) <= offset_before - offset_after
