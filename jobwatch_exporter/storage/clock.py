"""This process's estimate of the time on Redis's clock, which every stored timestamp uses."""

import time

# A timestamp more than this many seconds in the future was taken before the clock was set back.
MAX_CLOCK_SKEW = 1.0


class RedisClock:
    """Redis's time as last measured, advanced by the monotonic clock. Any thread may read it.

    Until the first `sync`, it gives this machine's time.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Discard the measurement, as when the process changes to another Redis."""
        self.is_synced = False
        self._offset = time.time() - time.monotonic()

    def sync(self, server_time: float, monotonic_time: float) -> None:
        """Record that Redis's clock showed `server_time` when `time.monotonic()` was `monotonic_time`."""
        self._offset, self.is_synced = server_time - monotonic_time, True

    def now(self) -> float:
        """Return Redis's time in epoch seconds, rounded to the millisecond."""
        return self.from_monotonic(time.monotonic())

    def from_monotonic(self, monotonic_time: float) -> float:
        """Convert a reading of `time.monotonic()` to Redis's time."""
        return round(monotonic_time + self._offset, 3)

    def to_monotonic(self, timestamp: float) -> float:
        """Convert a time on Redis's clock to the scale of `time.monotonic()`."""
        return timestamp - self._offset
