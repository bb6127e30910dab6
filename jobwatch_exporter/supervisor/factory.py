"""Build a supervisor for each pipeline, and run them concurrently."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from importlib.util import find_spec

from jobwatch_exporter.config.pipelines import KafkaConfig, Pipeline, RedisStreamConfig
from jobwatch_exporter.sql.errors import DatabaseError, SetupError
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.supervisor.brokers import Broker
from jobwatch_exporter.supervisor.brokers.redis_stream import RedisStreamBroker
from jobwatch_exporter.supervisor.state_store import DryRunStore, LeasedStore

# These modules import optional dependencies.
lazy from jobwatch_exporter.supervisor.brokers.kafka import KafkaBroker
lazy from jobwatch_exporter.supervisor.supervisor import Supervisor
lazy from jobwatch_exporter.supervisor.task_table import TaskTable

MIN_LEASE_SECONDS = 3.0
MAX_LEASE_SECONDS = 15.0


def build_supervisor(
    pipeline: Pipeline,
    connection: RedisConnection,
    *,
    dry_run: bool = False,
    clock: Callable[[], float] | None = None,
) -> Supervisor:
    """Return a supervisor of `pipeline`. Raise SetupError if its config is unusable.

    `clock` returns epoch seconds, and defaults to Redis's clock.
    """
    task_table = open_task_table(pipeline)
    if pipeline.resend and pipeline.resend.cleanup:
        with suppress(DatabaseError):  # the first poll reports it, and each cleanup checks again
            task_table.validate_cleanup(task_table.list_open_tasks())
    broker = None if dry_run else open_broker(pipeline, connection)
    lease_seconds = min(max(3 * pipeline.poll, MIN_LEASE_SECONDS), MAX_LEASE_SECONDS)
    state_store = (DryRunStore if dry_run else LeasedStore)(connection, pipeline.name, lease_seconds)
    return Supervisor(pipeline, state_store, task_table, broker, clock or state_store.get_server_time)


def run_supervisors[T](
    supervisors: Sequence[Supervisor], operation: Callable[[Supervisor], T], stop_event: threading.Event
) -> list[T]:
    """Call `operation` on each supervisor, and return the results in order.

    Each call has its own thread, so that a slow database delays no other pipeline, while this thread renews the leases.
    `stop_event` is set when every call has returned, or as soon as one raises.
    """
    renew_interval = min(supervisor.elector.lease_seconds for supervisor in supervisors) / 3
    with ThreadPoolExecutor(len(supervisors), "jobwatch-pipeline") as pool:
        futures = [pool.submit(operation, supervisor) for supervisor in supervisors]
        try:
            while True:
                done_futures, pending_futures = wait(futures, renew_interval, FIRST_EXCEPTION)
                if not pending_futures or any(future.exception() for future in done_futures):
                    break
                for supervisor in supervisors:
                    supervisor.elector.renew_lease()
        finally:
            stop_event.set()
    return [future.result() for future in futures]


def open_task_table(pipeline: Pipeline) -> TaskTable:
    """Return the task table of `pipeline`. Raise SetupError if SQLAlchemy is missing or the config is unusable."""
    _require_module("sqlalchemy", extra="sql")
    for library in ("sqlalchemy", "psycopg"):  # their logs include hosts and users
        logging.getLogger(library).setLevel(logging.CRITICAL)
    return TaskTable(pipeline)


def open_broker(pipeline: Pipeline, connection: RedisConnection) -> Broker | None:
    """Return the broker of `pipeline`, or None if it sends no messages. Raise SetupError if it is unusable."""
    settings = pipeline.resend and pipeline.resend.broker
    if isinstance(settings, RedisStreamConfig):
        return RedisStreamBroker(settings, connection)
    if not isinstance(settings, KafkaConfig):
        return None
    _require_module("confluent_kafka", extra="kafka")
    return KafkaBroker(settings.settings)


def _require_module(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise SetupError(f"{module} is missing: pip install 'jobwatch-exporter[{extra}]'")
