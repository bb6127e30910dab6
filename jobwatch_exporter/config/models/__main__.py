"""Regenerates config.schema.json: `python -m jobwatch_exporter.config.models`."""

from jobwatch_exporter.config.models.root import render_json_schema
from jobwatch_exporter.resources import CONFIG_SCHEMA

CONFIG_SCHEMA.write_text(render_json_schema())
