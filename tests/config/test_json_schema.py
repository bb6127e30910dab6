"""The JSON Schema that editors use for config.yaml."""

import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from jobwatch_exporter import resources
from jobwatch_exporter.config.models.root import MainFileModel, render_json_schema
from tests.support.helpers import ROOT

SCHEMA = json.loads(resources.CONFIG_SCHEMA.read_text())
TOP_LEVEL_KEY_PATTERN = re.compile(rf"(?m)^({'|'.join(MainFileModel.get_keys())}):")


def get_schema_errors(text):
    document = json.loads(json.dumps(yaml.safe_load(text), default=str))  # editors read dates as strings
    return [error.json_path for error in Draft202012Validator(SCHEMA).iter_errors(document)]


def test_schema_file_is_current():
    hint = "run: python -m jobwatch_exporter.config.models"
    assert resources.CONFIG_SCHEMA.read_text() == render_json_schema(), hint
    Draft202012Validator.check_schema(SCHEMA)


def test_every_key_has_description():
    properties = [item for model in (SCHEMA, *SCHEMA["$defs"].values()) for item in model["properties"].items()]
    assert [key for key, schema in properties if not schema.get("description")] == []


def test_schema_accepts_sample_config_with_examples_uncommented():
    text = resources.SAMPLE_CONFIG.read_text()
    assert get_schema_errors(text) == get_schema_errors(re.sub(r"(?m)^( *)#(?! \S)", r"\1", text)) == []


def test_sample_config_references_schema_file():
    schema_path = re.match(r"# yaml-language-server: \$schema=(.*)", resources.SAMPLE_CONFIG.read_text())[1]
    assert ROOT / schema_path == resources.CONFIG_SCHEMA


def test_schema_accepts_manual_examples():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    blocks = [block for page in pages for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text())]
    examples = list(filter(TOP_LEVEL_KEY_PATTERN.search, blocks))
    assert len(examples) >= 5
    assert {example: errors for example in examples if (errors := get_schema_errors(example))} == {}


def test_schema_accepts_variables_and_empty_sections():
    assert (
        get_schema_errors(
            "defaults:\ncalendars:\njobs: [{name: 1, dialect: '${D}', disabled: '${B}', shards: [01, no]}]"
        )
        == []
    )


@pytest.mark.parametrize(
    "text",
    [
        "job: []",
        "jobs: [{name: a, timout: 1h}]",
        "jobs: [{name: a, dialect: quarts}]",
        "jobs: [{every: 1h}]",
        "defaults: {cron: '@daily'}",
        "redis: {sentinel: {master: m, nodes: a, pasword: p}}",
        "discovery: {kubernetes: [{namespace: shop}]}",
        "pipelines: [{name: p, database: d, query: q, stages: {bill: {wait: true}}}]",
    ],
)
def test_schema_rejects_misspelt_or_missing_key(text):
    assert get_schema_errors(text)
