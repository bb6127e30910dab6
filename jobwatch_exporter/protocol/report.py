"""The report of one event of one run, which all transports share."""

from functools import lru_cache
from typing import Literal, NamedTuple

MAX_OUTPUT_BYTES = 8192
MAX_DETAIL_BYTES = 64  # the limit for `host`, `signal` and `error`

# `killed` counts as a failure. `retry` ends a try that raised and is to be repeated. `unknown` counts as neither a
# failure nor a success. `skipped` has no start: the job had nothing to do. `alive` renews the lease of a run on behalf
# of its reporter.
RunEvent = Literal["start", "success", "failure", "killed", "retry", "unknown", "skipped", "alive"]


class Report(NamedTuple):
    """One event of one run. Durations are seconds."""

    name: str
    shard: str
    event: RunEvent
    run_id: str  # 16 hex digits, or empty for a ping without `rid`
    occurred_at: float  # from time.monotonic(), so that the reporter's wall clock does not matter
    # The run's duration so far. A `start` that a job reports with this field acquires or renews a lease.
    elapsed: float | None = None
    # `source`: the job did not report; the exporter observed the run in its scheduler.
    via: Literal["redis", "http", "source"] = "redis"
    exit_wait: float | None = None  # how long the reporter retries after the job's work is done

    host: str = ""
    exit_status: int | None = None
    signal: str = ""  # such as SIGKILL
    error: str = ""  # the exception's type, or the scheduler's reason code
    output: str = ""

    abandon_after: float | None = None  # how long after its start a run with no lease may be dropped
    # Set on a pinged finish with no run ID that the exporter queued after responding with 503. An identical event
    # within this time is treated as the sender's retry.
    retry_window: float | None = None
    # Set by `jobwatch run` with no `--shard`: if the job has shards, the Redis transport uses that of `host`.
    should_resolve_shard: bool = False

    def to_json(self, now: float) -> dict[str, object]:
        """Return the fields to send to the exporter or to storage/report.lua. `now` is from time.monotonic()."""
        fields: dict[str, object] = {
            "event": self.event,
            "run_id": self.run_id,
            "age_ms": max(round((now - self.occurred_at) * 1000), 0),
        }
        # Unrolled, because this runs for every report and a loop is slower.
        if self.elapsed is not None:
            fields["elapsed_ms"] = round(self.elapsed * 1000)
        if self.exit_wait is not None:
            fields["exit_wait_ms"] = round(self.exit_wait * 1000)
        if self.abandon_after is not None:
            fields["abandon_after_ms"] = round(self.abandon_after * 1000)
        if self.retry_window is not None:
            fields["retry_window_ms"] = round(self.retry_window * 1000)
        if self.host:
            fields["host"] = _sanitize_detail(self.host)
        if self.signal:
            fields["signal"] = _sanitize_detail(self.signal)
        if self.error:
            fields["error"] = _sanitize_detail(self.error)
        if self.exit_status is not None:
            fields["exit_status"] = self.exit_status
        if self.output:
            fields["output"] = truncate_output(self.output)
        return fields


def truncate_output(text: str) -> str:
    """Return the last MAX_OUTPUT_BYTES bytes of `text` in UTF-8, without a partial character."""
    return text.encode(errors="replace")[-MAX_OUTPUT_BYTES:].decode(errors="ignore")


@lru_cache(maxsize=256)
def _sanitize_detail(text: str) -> str:
    """Replace non-printable characters, which include the history's separators, and truncate to MAX_DETAIL_BYTES."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text[:MAX_DETAIL_BYTES])
    return text.encode()[:MAX_DETAIL_BYTES].decode(errors="ignore")
