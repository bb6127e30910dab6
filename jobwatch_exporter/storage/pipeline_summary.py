"""Read the summary that a pipeline's supervisor stores after each poll."""

import msgspec

from jobwatch_exporter.model.pipeline_summary import PipelineSummary
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.pipeline_keys import PipelineKeys


def read_summary(connection: RedisConnection, pipeline_name: str) -> PipelineSummary | None:
    """Return the pipeline's latest summary, or None if no supervisor has polled or the stored value is corrupt."""
    stored_value = connection.client.get(PipelineKeys(pipeline_name).summary)
    try:
        return msgspec.json.decode(stored_value or b"", type=PipelineSummary)
    except msgspec.DecodeError, UnicodeDecodeError:
        return None
