"""Builders for CronJobs and Jobs as the API server sends them. Offsets are seconds after FIRE_TIME."""

from datetime import UTC, datetime

import msgspec

from jobwatch_exporter.sources.kubernetes.api_types import BatchJob, CronJob

FIRE_TIME = 1_800_000_000  # on the hour


def format_timestamp(offset_seconds):
    return datetime.fromtimestamp(FIRE_TIME + offset_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_job_name(fire_offset):
    return f"backup-{(FIRE_TIME + fire_offset) // 60}"


def build_metadata(name, creation_offset=0, **overrides):
    return {
        "namespace": "shop",
        "name": name,
        "uid": f"uid-{name}",
        "resourceVersion": "1",
        "creationTimestamp": format_timestamp(creation_offset),
    } | overrides


def build_cronjob_json(name="backup", status=None, metadata=None, **spec):
    spec = {"schedule": "0 * * * *"} | spec
    return {
        "metadata": build_metadata(name, -86_400) | (metadata or {}),
        "spec": spec,
        "status": status or {},
    }


def build_cronjob(**options):
    return msgspec.convert(build_cronjob_json(**options), CronJob)


def build_batch_job(fire_offset=0, condition_type=None, reason="", duration=30, metadata=None, **status):
    """Return a Job created 1 s after its fire time. With `condition_type`, that condition is set `duration` s later."""
    end_time = format_timestamp(fire_offset + 1 + duration)
    if condition_type:
        condition = {"type": condition_type, "status": "True", "reason": reason, "lastTransitionTime": end_time}
        status["conditions"] = [condition]
    if condition_type == "Complete":
        status["completionTime"] = end_time
    owners = [{"kind": "CronJob", "uid": "uid-backup"}]
    job_metadata = build_metadata(format_job_name(fire_offset), fire_offset + 1, ownerReferences=owners) | (
        metadata or {}
    )
    return msgspec.convert({"metadata": job_metadata, "status": status}, BatchJob)
