"""Store each shard's metadata, such as when monitoring began and when its schedule last changed.

These timestamps exclude fire times from evaluation, so an exporter restart must not reset them.
"""

import logging
from collections.abc import Mapping, Sequence
from itertools import batched

import msgspec

from jobwatch_exporter.model.exclusions import JobMetadata
from jobwatch_exporter.storage import keys
from jobwatch_exporter.storage.connection import RedisConnection

_FIELDS_PER_COMMAND = 2000

log = logging.getLogger(__name__)


def read_job_metadata(connection: RedisConnection, job_names: Sequence[str]) -> dict[str, JobMetadata]:
    """Return the stored metadata of `job_names`. A job whose entry is missing or corrupt is omitted."""
    decode = msgspec.json.Decoder(JobMetadata).decode
    metadata_by_job = {}
    for batch in batched(job_names, _FIELDS_PER_COMMAND, strict=False):
        for name, value in zip(batch, connection.client.hmget(keys.SHARD_METADATA, batch), strict=True):
            try:
                if value:
                    metadata_by_job[name] = decode(value)
            except ValueError, msgspec.DecodeError:
                log.warning("the entry of job %r in %s is corrupt; resetting its metadata", name, keys.SHARD_METADATA)
    return metadata_by_job


def list_monitored_jobs(connection: RedisConnection) -> set[str]:
    """Return the names of all jobs that have stored metadata."""
    # The minimal ACL does not allow HKEYS.
    return {name.decode(errors="replace") for name in connection.client.hgetall(keys.SHARD_METADATA)}


def write_job_metadata(connection: RedisConnection, changes: Mapping[str, JobMetadata | None]) -> None:
    """Store the metadata of each job in `changes`. A value of None deletes the job's entry."""
    updates = [(name, msgspec.json.encode(metadata)) for name, metadata in changes.items() if metadata]
    for update_batch in batched(updates, _FIELDS_PER_COMMAND, strict=False):
        connection.client.hset(keys.SHARD_METADATA, mapping=dict(update_batch))
    deleted_names = [name for name, metadata in changes.items() if not metadata]
    for name_batch in batched(deleted_names, _FIELDS_PER_COMMAND, strict=False):
        connection.client.hdel(keys.SHARD_METADATA, *name_batch)
