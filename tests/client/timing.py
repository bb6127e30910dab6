"""Assertions on time that hold under any load, because they measure delays and do not assume a maximum."""

import time
from contextlib import contextmanager
from pathlib import Path

import pytest

_ROUNDING_ERROR_MS = 5


def approx_between(lower_ms, upper_ms):
    """Return an object that equals any number of milliseconds from `lower_ms` to `upper_ms`."""
    return pytest.approx((lower_ms + upper_ms) / 2, abs=(upper_ms - lower_ms) / 2 + _ROUNDING_ERROR_MS)


class Stopwatch:
    """Builds expected values whose tolerance is the time that has elapsed since it was created."""

    def __init__(self):
        self._start_ms = time.time() * 1000

    @property
    def elapsed_ms(self):
        return time.time() * 1000 - self._start_ms

    def approx_timestamp(self, age):
        """Match an epoch time in milliseconds that was `age` seconds old at some point since the stopwatch started."""
        earliest_ms = self._start_ms - age * 1000
        return approx_between(earliest_ms, earliest_ms + self.elapsed_ms)

    def approx_duration(self, seconds):
        """Match the difference in milliseconds between two reports whose ages differ by `seconds`."""
        return approx_between(seconds * 1000 - self.elapsed_ms, seconds * 1000 + self.elapsed_ms)


@contextmanager
def assert_takes_less_than(seconds):
    """Assert that the block takes less than `seconds`, not counting the time that its thread waits for a CPU."""

    def read_clock():
        run_queue_wait_ns = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
        return time.monotonic() - run_queue_wait_ns / 1e9

    start_time = read_clock()
    yield
    assert read_clock() - start_time < seconds
