"""Synchronize a test with the exporter's background writer of observed runs."""

import json

from jobwatch_exporter.storage import keys


def get_stored_until(client):
    """Return the time up to which the observed runs of every live source are stored, or 0 if none are.

    An exporter serves a source's job definitions immediately, but stores its runs up to a second later, possibly from
    another replica. A test that asserts on the absence of a run must wait for this time first.
    """
    fields = client.hgetall(keys.SOURCE_CHECKPOINTS)
    checkpoints = [json.loads(value) for field, value in fields.items() if field.endswith(b"\nprogress")]
    return min((checkpoint.get("until", 0) for checkpoint in checkpoints), default=0)
