import subprocess
import sys

import pytest
import yaml

from jobwatch_exporter.config.loader import ConfigError, load_config

MINIMAL_PIPELINE = {"name": "orders", "database": "sqlite:///tasks.db", "query": "SELECT id, stage FROM task"}
MESSAGE = "SELECT stage, topic, payload FROM task WHERE id = :id"
STREAM_RESEND = {"message": MESSAGE, "redis_stream": {}}


@pytest.fixture
def load_pipelines(write_config):
    def load_pipelines(*entries):
        text = yaml.safe_dump({"pipelines": [MINIMAL_PIPELINE | entry for entry in entries]})
        return load_config(write_config(text)).pipelines

    return load_pipelines


def build_kafka_entry(**settings):
    return {"resend": {"message": MESSAGE, "kafka": {"bootstrap.servers": "k:1"} | settings}}


def test_defaults_match_documentation(load_pipelines):
    [pipeline] = load_pipelines({"resend": STREAM_RESEND})
    assert (pipeline.item_budget, pipeline.workers, pipeline.grace, pipeline.poll) == (2, 1, 180, 5)
    resend = pipeline.resend
    assert (resend.max_attempts, resend.per_second, resend.existing) == (3, 50, False)


def test_cleanup_database_defaults_to_pipeline_database(load_pipelines):
    [pipeline] = load_pipelines({"resend": STREAM_RESEND | {"cleanup": {"stages": {2: "DELETE :id :stage"}}}})
    assert pipeline.resend.cleanup.database == MINIMAL_PIPELINE["database"]


def test_stage_settings_default_to_pipeline_settings(load_pipelines):
    [pipeline] = load_pipelines({"item_budget": "5s", "workers": 2, "stages": {3: {"workers": 4}}})
    settings = [pipeline.get_stage_settings(stage) for stage in "23"]
    assert [(stage_settings.item_budget, stage_settings.workers) for stage_settings in settings] == [(5, 2), (5, 4)]


def test_casts_and_time_literals_are_not_parameters(load_pipelines):
    query = "SELECT id::text, stage FROM task WHERE at > '12:30:00'"
    assert load_pipelines({"query": query})[0].query == query


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"pol": "5s"}, "unknown key 'pol'; did you mean poll?"),
        ({"poll": 0}, "poll: must be longer than zero"),
        ({"workers": 0}, "workers: '0' is not a whole number"),
        ({"name": "a{b}"}, "may not contain '{'"),
        ({"database": "oracle://x:hunter2@y"}, "database: expected a SQLAlchemy URL for"),
        ({"query": "SELECT :id"}, "query: there is no parameter :id"),
        ({"resend": {"message": MESSAGE}}, "resend: set exactly one of kafka, redis_stream and sql"),
        ({"resend": STREAM_RESEND | {"sql": "UPDATE :id"}}, "resend: set exactly one of"),
        ({"resend": {"sql": "UPDATE task SET stage = 1"}}, "sql: the statement must select its task"),
        ({"resend": STREAM_RESEND | {"lock": MESSAGE}}, "lock: the statement must lock the task's row"),
        ({"stages": {"bill": {"order": "lifo"}}}, "stages: bill: order: 'lifo' is not supported; use one of fifo, any"),
        ({"stages": {"bill": {"wait": True}}}, "unknown key 'wait'; did you mean waits?"),
        ({"stages": ["bill"]}, "stages: expected keys and values"),
        ({"resend": STREAM_RESEND | {"message": "SELECT 1"}}, "must select its task with :id"),
        ({"resend": STREAM_RESEND | {"message": "SELECT :id::uuid"}}, "write CAST(:id AS type)"),
        ({"resend": STREAM_RESEND | {"per_second": "fast"}}, "per_second: 'fast' is not a number"),
        (
            {"resend": STREAM_RESEND | {"cleanup": {"stages": {2: "DELETE FROM line"}}}},
            "resend: cleanup: stages: stage '2': the statement must select its task with :id",
        ),
        (build_kafka_entry(**{"bootstrap.servers": ""}), "kafka: bootstrap.servers is required"),
        (build_kafka_entry(**{"enable.idempotence": False}), "remove enable.idempotence"),
    ],
)
def test_invalid_entry_is_rejected_with_location_and_cause(load_pipelines, entry, message):
    with pytest.raises(ConfigError, match=r"config.yaml:\d+: pipeline ") as exc_info:
        load_pipelines(entry)
    assert message in str(exc_info.value)
    assert "hunter2" not in str(exc_info.value)


def test_duplicate_pipeline_name_is_rejected(load_pipelines):
    with pytest.raises(ConfigError, match="another pipeline has this name"):
        load_pipelines({}, {})


def test_pipeline_repr_omits_secrets(load_pipelines):
    entry = build_kafka_entry(**{"sasl.password": "hunter2"}) | {"database": "mysql://u:hunter2@h/d"}
    entry["resend"]["cleanup"] = {"stages": {1: ":id"}}
    assert "hunter2" not in repr(load_pipelines(entry))


def test_tasks_command_imports_neither_sqlalchemy_nor_kafka():
    code = "import sys, jobwatch_exporter.cli.tasks; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sqlalchemy", "confluent_kafka"} & set(loaded_modules)
