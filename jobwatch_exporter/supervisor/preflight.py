"""Check a pipeline's statements, permissions and broker, without side effects.

Most of them are otherwise first used when a task is lost, so a typo would go unnoticed until an incident.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice

from jobwatch_exporter.config.pipelines import Pipeline, ResendConfig, SqlRequeueConfig
from jobwatch_exporter.model.suggestions import format_suggestion
from jobwatch_exporter.sql.errors import DatabaseError, SetupError
from jobwatch_exporter.storage.connection import REDIS_ERRORS, RedisConnection
from jobwatch_exporter.supervisor import sql_statements
from jobwatch_exporter.supervisor.factory import open_broker, open_task_table
from jobwatch_exporter.supervisor.row_parser import RowParser, TaskRow
from jobwatch_exporter.supervisor.state_store import PipelineStore
from jobwatch_exporter.supervisor.summary_builder import MAX_STAGE_LABELS
from jobwatch_exporter.supervisor.timestamps import parse_epoch
lazy from jobwatch_exporter.supervisor.task_table import TaskTable


class Preflight:
    """The results of checking `pipelines`. `errors` would make the supervisor fail; `warnings` are likely mistakes."""

    def __init__(self, pipelines: Iterable[Pipeline], connection: RedisConnection) -> None:
        checks = [_PipelineCheck(pipeline, connection) for pipeline in pipelines]
        self.errors = [f"{check.location}: {message}" for check in checks for message in check.errors]
        self.warnings = [f"{check.location}: {message}" for check in checks for message in check.warnings]


class _PipelineCheck:
    """Runs every check of one pipeline on construction."""

    def __init__(self, pipeline: Pipeline, connection: RedisConnection) -> None:
        self.location = f"pipeline {pipeline.name!r}"
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._pipeline = pipeline
        self._connection = connection
        self._topics: set[str] = set()
        if sql_statements.has_limit(pipeline.query):
            self._add_error("query has a LIMIT or OFFSET, so the tasks that it omits would count as finished")
        with self._capture_errors(), closing(open_task_table(pipeline)) as task_table:
            sample_rows = self._check_query(task_table)
            if pipeline.resend:
                self._check_resend(task_table, pipeline.resend, sample_rows)
        with self._capture_errors():
            self._check_broker()

    def _check_query(self, task_table: TaskTable) -> dict[str, TaskRow]:
        """Check `query`, and return the last row of each stage as a sample for the other statements."""
        result = task_table.list_open_tasks()
        changes = RowParser().parse_changes(result, ())
        with self._capture_errors():
            task_table.validate_cleanup(result)
        if changes.invalid_row_count:
            self._add_warning(f"query: {changes.invalid_row_count} invalid rows; the first is {changes.first_error}")
        sample_rows = {row.stage: row for row in changes.rows.values()}
        if any(row.created_at and not parse_epoch(row.created_at) for row in sample_rows.values()):
            self._add_warning("query: created_at is not a timestamp or an epoch, so ages start at the first poll")
        self._check_stage_names(sample_rows)
        return dict(islice(sample_rows.items(), MAX_STAGE_LABELS))

    def _check_stage_names(self, active_stages: Collection[str]) -> None:
        """Warn about each configured stage that is neither in `active_stages` nor in the stored state."""
        pipeline, observed_stages = self._pipeline, set(active_stages)
        cleanup = pipeline.resend and pipeline.resend.cleanup
        configured_stages = {"stages": pipeline.stages, "resend.cleanup": cleanup.stages if cleanup else {}}
        try:
            if any(configured_stages.values()):
                observed_stages.update(PipelineStore(self._connection, pipeline.name).read_state().resend_counts)
        except REDIS_ERRORS as error:
            self._add_warning(f"cannot read the previously seen stages: {self._connection.format_error(error)}")
        for config_key, stages in configured_stages.items():
            for stage in sorted(stages.keys() - observed_stages):
                hint = format_suggestion(stage, observed_stages)
                self._add_warning(f"{config_key}: no task has been seen at the stage {stage!r}{hint}")

    def _check_resend(self, task_table: TaskTable, resend: ResendConfig, rows: dict[str, TaskRow]) -> None:
        sample_row = next(iter(rows.values()), None)
        if isinstance(resend.broker, SqlRequeueConfig):
            self._check_write(task_table, "resend.sql", resend.broker.statement, sample_row)
        else:
            for row in rows.values() or [None]:
                with self._capture_errors():
                    self._check_message(task_table, row)
        if resend.has_database_writes:
            with self._capture_errors():
                task_table.check_row_lock(sample_row)
        for stage, statement in resend.cleanup.stages.items() if resend.cleanup else ():
            config_key = f"resend.cleanup, stage {stage!r}"
            self._check_write(task_table, config_key, statement, rows.get(stage, sample_row))

    def _check_message(self, task_table: TaskTable, row: TaskRow | None) -> None:
        if row is None or self._pipeline.get_stage_settings(row.stage).waits:
            task_table.read_message("", "", None)  # matches no row, but validates the columns
        elif message := task_table.read_message(row.id, row.stage, row.native_id):
            self._topics.add(message.topic)
        else:
            self._add_warning(f"resend.message does not find task {row.id} at the stage {row.stage!r}")

    def _check_write(self, task_table: TaskTable, config_key: str, sql: str, row: TaskRow | None) -> None:
        with self._capture_errors():
            if not task_table.check_write_statement(config_key, sql, row):
                self._add_warning(f"{config_key}: this kind of statement cannot be checked without running it")

    def _check_broker(self) -> None:
        if broker := open_broker(self._pipeline, self._connection):
            with closing(broker):
                for warning in broker.check_topics(sorted(self._topics)):
                    self._add_warning(warning)
            if not self._topics and not self.errors:
                self._add_warning("no task is open, so no topic or stream could be checked")

    @contextmanager
    def _capture_errors(self) -> Iterator[None]:
        try:
            yield
        except (SetupError, DatabaseError) as error:
            self._add_error(str(error))

    def _add_error(self, message: str) -> None:
        if message not in self.errors:  # several statements may fail with the same error
            self.errors.append(message)

    def _add_warning(self, message: str) -> None:
        self.warnings.append(message)
