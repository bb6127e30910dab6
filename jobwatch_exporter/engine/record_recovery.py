"""Compute the repaired values of a shard's keys after Redis loses data or its clock is set back."""

from typing import Any

import msgspec

from jobwatch_exporter.model.run_record import RawKeyValues, ShardRecord

RecordFields = dict[str, Any]  # a run record as untyped JSON, which preserves the fields that RunRecord lacks

_START_FIELDS = ("start", "started_by", "pinged", "observed", "waits", "finish_only")
_DEADLINE_FIELDS = ("abandon", "doubt_until")  # the timestamps that are expected to be in the future


def is_rolled_back(
    cached: ShardRecord, stored: ShardRecord, raw_values: RawKeyValues, lost_since: float | None
) -> bool:
    """Return whether `stored`, which was parsed from `raw_values`, lacks data that `cached` has.

    An earlier timestamp counts as a rollback only after a detected data loss, when `lost_since` is set. Users also
    write one on purpose, for example after correcting a reporter's clock.
    """
    if stored.invalid_cause or cached.start is None:
        return False
    if stored.start is None:
        return True
    if cached.run_record and not stored.run_record:
        return raw_values[1] is None and stored.start <= cached.start
    if cached.run_record and stored.run_record:
        cached_runs, stored_runs = cached.run_record, stored.run_record
        if (
            stored_runs.success_count < cached_runs.success_count
            or stored_runs.failure_count < cached_runs.failure_count
        ):
            return True
        if any(start < cached_runs.start < end for start, end in stored_runs.skip_gaps):
            return True
        if lost_since is not None and (
            stored_runs.finish < cached_runs.finish or stored_runs.last_activity < cached_runs.last_activity
        ):
            return True
    if lost_since is None or stored.start > cached.start:
        return False
    finish_time = cached.start + (cached.plain_duration or 0)
    is_finish_lost = stored.plain_duration != cached.plain_duration and finish_time >= lost_since
    return stored.start < cached.start or is_finish_lost


def merge_values(cached: RawKeyValues, stored: RawKeyValues, *, is_stored_start_later: bool) -> RawKeyValues:
    """Return the `cached` values merged with the reports that `stored` has received since the data loss."""
    start, _, duration = stored if is_stored_start_later else cached
    if cached[1] is None or stored[1] is None:
        return start, cached[1] or stored[1], duration or cached[2]
    stored_fields = msgspec.json.decode(stored[1])
    merged_fields = _merge_run_records(msgspec.json.decode(cached[1]), stored_fields)
    return start, stored[1] if merged_fields == stored_fields else msgspec.json.encode(merged_fields), duration


def _merge_run_records(cached: RecordFields, stored: RecordFields) -> RecordFields:
    """Merge two run records, taking the fields of the later start and those of the later finish."""
    latest_start_fields = stored if stored.get("start", 0) > cached.get("start", 0) else cached
    merged_fields = _merge_later_finish(cached, stored) if _is_later(stored, cached, "finish") else cached
    merged_fields = {name: value for name, value in merged_fields.items() if name not in _START_FIELDS}
    merged_fields |= {name: latest_start_fields[name] for name in _START_FIELDS if name in latest_start_fields}
    merged_fields["skips"] = _merge_skip_gaps(cached, stored)
    merged_fields["open"] = _merge_open_runs(cached, stored)
    return {name: value for name, value in merged_fields.items() if value not in (None, [])}


def _merge_later_finish(cached: RecordFields, stored: RecordFields) -> RecordFields:
    """Merge the outcome fields when `stored` has the later finish.

    The number of runs since the data loss is unknown, so each outcome that occurred adds at least one to its counter.
    """
    has_succeeded = stored.get("success", 0) > cached.get("finish", 0)
    has_failed = "streak" in stored
    merged_fields = cached | stored
    if "longest" in cached and "longest" in stored:
        merged_fields["longest"] = list(map(max, cached["longest"], stored["longest"], strict=True))
    if "finishes" in cached and "finishes" in stored:
        merged_fields["finishes"] = max(stored["finishes"], cached["finishes"], key=len)
    if _is_later(cached.get("last_failure", {}), stored.get("last_failure", {}), "at"):
        merged_fields["last_failure"] = cached["last_failure"]
    for counter_name, has_increased in ("successes", has_succeeded), ("failures", has_failed):
        min_count = cached.get(counter_name, 0) + has_increased
        merged_fields[counter_name] = max(stored.get(counter_name, 0), min_count) or None
    if has_succeeded:
        return merged_fields | {name: stored.get(name) for name in ("streak", "failing_since")}
    # If the cache has a later success, it ended the streak that `stored` continues.
    stored_streak = 0 if _is_later(cached, stored, "success") else stored.get("streak", 0)
    return merged_fields | {
        "success": cached.get("success"),
        "success_duration": cached.get("success_duration"),
        "streak": max(stored_streak, cached.get("streak", 0) + has_failed) or None,
        "failing_since": cached.get("failing_since", stored["finish"] if has_failed else None),
    }


def _merge_skip_gaps(cached: RecordFields, stored: RecordFields) -> list[list[int]]:
    """Return the gaps before the skips since the last real run. A gap in `stored` may span reports that it has lost."""
    cached_start, cached_gaps, stored_gaps = cached.get("start", 0), cached.get("skips", []), stored.get("skips", [])
    if stored.get("start", 0) <= cached_start:
        return list(cached_gaps)
    later_gaps = [[max(start, cached_start), end] for start, end in stored_gaps if end > cached_start]
    has_later_run = not stored_gaps or stored_gaps[0][0] > cached_start
    return later_gaps if has_later_run else [*cached_gaps, *later_gaps]


def _merge_open_runs(cached: RecordFields, stored: RecordFields) -> list[RecordFields]:
    """Return the runs that are still open, sorted by start.

    If a run is open in only one record, the other record has either its finish or no report of it at all.
    """
    stored_runs, cached_runs = (
        {run.get("id") or run["start"]: run for run in fields.get("open", ())} for fields in (stored, cached)
    )
    last_cached_time = max(cached.get("start", 0), cached.get("finish", 0))
    runs = {
        key: run
        for key, run in cached_runs.items()
        if key in stored_runs or run["start"] > stored.get("finished_start", 0)
    }
    for key, run in stored_runs.items():
        if key in cached_runs:
            runs[key] = max(run, cached_runs[key], key=lambda candidate: candidate.get("renewed", 0))
        elif max(run["start"], run.get("renewed", 0)) > last_cached_time:
            runs[key] = run
    return sorted(runs.values(), key=lambda run: run["start"])


def _is_later(fields: RecordFields, other_fields: RecordFields, name: str) -> bool:
    return bool(fields.get(name, 0) > other_fields.get(name, 0))


def clamp_future_timestamps(raw_values: RawKeyValues, record: ShardRecord, now: float) -> RawKeyValues:
    """Return `raw_values` with each future timestamp replaced by `now`. `record` is `raw_values`, parsed.

    A future-dated run would otherwise satisfy every fire time up to its start, or make the record invalid.
    """
    if record.latest_timestamp <= now + 1:
        return raw_values
    start, runs, duration = raw_values
    now_ms = round(now * 1000)

    def clamp_value(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: item if name in _DEADLINE_FIELDS else clamp_value(item) for name, item in value.items()}
        if isinstance(value, list):
            return [clamp_value(item) for item in value]
        return min(value, now_ms) if isinstance(value, int) and value > 1 else value

    if runs:
        runs = msgspec.json.encode(clamp_value(msgspec.json.decode(runs)))
    is_start_in_future = start is not None and (not start.isdigit() or int(start) > now_ms or not runs)
    return b"%d" % now_ms if is_start_in_future else start, runs, duration
