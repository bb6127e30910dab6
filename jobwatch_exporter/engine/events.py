"""What a probe can detect that makes the cached data, or Redis's, wrong."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataLossEvent:
    """Redis has lost the writes that it accepted after `lost_since`."""

    lost_since: float


@dataclass(frozen=True)
class ClockStepEvent:
    """Redis's clock was set back, so stored timestamps may be in the future."""


type Event = DataLossEvent | ClockStepEvent
