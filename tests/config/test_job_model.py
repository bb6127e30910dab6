"""JobModel validates one job's JSON without a config file."""

import json

import pytest
from pydantic import ValidationError

from jobwatch_exporter.config.models.jobs import JobModel
from jobwatch_exporter.config.models.redis import SentinelModel
from jobwatch_exporter.model.job import build_job


def test_json_job_equals_job_built_by_client():
    settings = {"name": "a", "every": 90, "shards": [1, 2], "disabled": True, "labels": {"team": "db"}, "grace": "1h"}
    assert JobModel.model_validate_json(json.dumps(settings)).job == build_job(settings)


def test_job_without_schedule_has_no_job():
    assert JobModel.model_validate({"name": "a", "grace": 1}).job is None


def test_every_error_names_its_field():
    with pytest.raises(ValidationError) as exc_info:
        JobModel.model_validate_json('{"cron": "61 * * * *", "grace": null, "timout": 1, "disabled": "maybe"}')
    messages = {error["loc"]: error["msg"] for error in exc_info.value.errors()}
    assert "61" in messages.pop(("cron",))
    assert messages == {
        ("name",): "this key is required",
        ("grace",): "has no value",
        ("timout",): "unknown key 'timout'; did you mean timeout?",
        ("disabled",): "'maybe' is neither true nor false",
    }


def test_validation_error_and_model_repr_omit_input():
    with pytest.raises(ValidationError) as exc_info:
        SentinelModel.model_validate({"password": ["hunter2"]})
    model = SentinelModel.model_validate({"master": "m", "nodes": "a", "password": "hunter2"})
    assert "hunter2" not in f"{exc_info.value} {exc_info.value.errors()} {model} {model!r}"
