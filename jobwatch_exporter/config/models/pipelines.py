"""The models of one entry under `pipelines`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from jobwatch_exporter.config.models import pipeline_parsers as parsers
from jobwatch_exporter.config.models.base import ConfigModel, KeyErrors
from jobwatch_exporter.config.models.fields import (
    NAMED_ENTRIES,
    NULL_AS_EMPTY,
    NUMBER,
    SCALAR_MAPPING,
    Boolean,
    Count,
    ParsedBy,
    Period,
    Seconds,
    build_choice_parser,
)
from jobwatch_exporter.config.models.redis import RedisUrl
from jobwatch_exporter.config.pipelines import (
    CleanupConfig,
    KafkaConfig,
    Pipeline,
    RedisStreamConfig,
    ResendConfig,
    SqlRequeueConfig,
    StageSettings,
)
from jobwatch_exporter.model.setting_parsers import parse_count, parse_name, parse_period

DatabaseUrl = Annotated[str, ParsedBy(parsers.parse_database_url, placeholder="")]


class StageModel(ConfigModel):
    """The settings of one stage."""

    item_budget: Annotated[float | None, ParsedBy(parse_period, NUMBER)] = Field(
        None, description="Overrides the pipeline's `item_budget`."
    )
    workers: Annotated[int | None, ParsedBy(parse_count, NUMBER)] = Field(
        None, description="Overrides the pipeline's `workers`."
    )
    order: Annotated[str, build_choice_parser(("fifo", "any"))] = Field(
        "fifo", description="The order in which workers take tasks."
    )
    waits: Boolean = Field(False, description="Tasks wait here for a person or a timer, and are never overdue.")

    def build_settings(self, pipeline: PipelineModel) -> StageSettings:
        return StageSettings(
            self.item_budget or pipeline.item_budget, self.workers or pipeline.workers, self.order == "any", self.waits
        )


class RedisStreamModel(ConfigModel):
    """Resends each message to the Redis stream that its topic names."""

    url: RedisUrl = Field(None, description="A Redis URL. Default: jobwatch's own Redis.")
    field: Annotated[str, ParsedBy(parsers.parse_stream_field)] = Field(
        RedisStreamConfig.field, description="The field of the stream entry that holds the payload."
    )


class CleanupModel(ConfigModel):
    """Undoes a stage's partial work before its task is resent."""

    database: DatabaseUrl = Field("", description="A SQLAlchemy URL with write access. Default: the pipeline's.")
    assume_dead: Boolean = Field(False, description="Allow cleanup even if `query` has no updated_at column.")
    stages: Annotated[dict[str, str], ParsedBy(parsers.parse_cleanup_stages, SCALAR_MAPPING, placeholder={})] = Field(
        description="One SQL statement for each stage, with the parameters :id and :stage."
    )

    def build_config(self, pipeline_database: str) -> CleanupConfig:
        return CleanupConfig(self.database or pipeline_database, self.stages, self.assume_dead)


class ResendModel(ConfigModel):
    """How overdue tasks are resent. Requires exactly one of kafka, redis_stream and sql."""

    message: Annotated[str, ParsedBy(parsers.parse_task_statement)] = Field(
        "", description="SQL that returns the message of the task :id. Required, except with `sql`."
    )
    kafka: Annotated[dict[str, str] | None, ParsedBy(parsers.parse_kafka_settings, SCALAR_MAPPING, placeholder={})] = (
        Field(None, description="librdkafka producer settings, with at least bootstrap.servers.")
    )
    redis_stream: Annotated[RedisStreamModel | None, NULL_AS_EMPTY] = Field(None, description="Resend to a stream.")
    sql: Annotated[str, ParsedBy(parsers.parse_write_statement)] = Field(
        "", description="SQL that requeues the task :id."
    )
    lock: Annotated[str, ParsedBy(parsers.parse_lock_statement)] = Field(
        "", description="SQL that locks the row of the task :id with FOR UPDATE."
    )
    max_attempts: Count = Field(ResendConfig.max_attempts, description="The maximum resends per task and stage.")
    per_second: Annotated[float, ParsedBy(parsers.parse_rate, NUMBER)] = Field(
        ResendConfig.per_second, description="The maximum resends per second."
    )
    existing: Boolean = Field(False, description="Also resend the tasks that existed before the first poll.")
    cleanup: Annotated[CleanupModel | None, NULL_AS_EMPTY] = Field(None, description="SQL to run before a resend.")

    @classmethod
    def find_cross_field_errors(cls, data: Mapping[str, Any]) -> KeyErrors:
        if len(data.keys() & {"kafka", "redis_stream", "sql"}) != 1:
            yield None, "set exactly one of kafka, redis_stream and sql"
        if "message" not in data and "sql" not in data:
            yield "message", "this key is required"

    def build_config(self, pipeline_database: str) -> ResendConfig:
        cleanup = self.cleanup.build_config(pipeline_database) if self.cleanup else None
        return ResendConfig(
            self.message, self._build_broker(), self.max_attempts, self.per_second, self.existing, cleanup, self.lock
        )

    def _build_broker(self) -> KafkaConfig | RedisStreamConfig | SqlRequeueConfig:
        if self.redis_stream:
            return RedisStreamConfig(self.redis_stream.url, self.redis_stream.field)
        return SqlRequeueConfig(self.sql) if self.kafka is None else KafkaConfig(self.kafka)


class PipelineModel(ConfigModel):
    """A table of queued tasks, for `jobwatch supervise`."""

    name: Annotated[str, ParsedBy(parse_name)] = Field(description="The value of the `pipeline` label.")
    database: DatabaseUrl = Field(description="A SQLAlchemy URL for PostgreSQL, MySQL, MariaDB or SQLite.")
    query: Annotated[str, ParsedBy(parsers.parse_query)] = Field(description="SQL that returns every unfinished task.")
    query_timeout: Period = Field(Pipeline.query_timeout, description="The timeout of each statement.")
    item_budget: Period = Field(Pipeline.item_budget, description="The maximum duration of one item at one stage.")
    workers: Count = Field(Pipeline.workers, description="How many tasks a stage processes concurrently.")
    grace: Seconds = Field(Pipeline.grace, description="How long after its deadline a task becomes overdue.")
    poll: Period = Field(Pipeline.poll, description="The interval between polls.")
    max_age: Period = Field(Pipeline.max_age, description="An unfinished task older than this raises TaskTooOld.")
    stages: Annotated[dict[str, StageModel], NAMED_ENTRIES] = Field({}, description="Settings by stage name.")
    resend: Annotated[ResendModel | None, NULL_AS_EMPTY] = Field(None, description="Enables resending.")

    def build_pipeline(self) -> Pipeline:
        stages = {name: stage.build_settings(self) for name, stage in self.stages.items()}
        resend = self.resend.build_config(self.database) if self.resend else None
        return replace(Pipeline(**vars(self)), stages=stages, resend=resend)
