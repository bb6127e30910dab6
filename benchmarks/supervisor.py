"""Benchmark of the supervisor, with a local database and Redis."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from subprocess import DEVNULL, Popen

import psutil
import yaml
from sqlalchemy import Connection, NullPool, create_engine

from benchmarks.common import Measurement, create_workspace, measure_medians
from jobwatch_exporter.config.loader import load_config
from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND, start_redis
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.pipeline_summary import read_summary
from jobwatch_exporter.supervisor.factory import build_supervisor
from tests.supervisor.servers import start_postgresql

QUERY = "SELECT id, stage, items FROM task WHERE stage < 4 ORDER BY id"
QUERY_WITH_TIMESTAMPS = QUERY.replace("items", "items, created_at, updated_at")
ROUND_COUNT = 9
CHANGES_PER_POLL = 100  # before each poll, this many tasks each finish, advance a stage and are created
IDLE_SECONDS = 20  # the kernel counts processor time in steps of 10 ms


def run_benchmark() -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        redis_address = stack.enter_context(start_redis(directory)).address
        sqlite_url, (_, postgres_url) = f"sqlite:///{directory}/tasks.db", stack.enter_context(start_postgresql())
        for name, url, driver in ("SQLite", sqlite_url, "sqlite3"), ("PostgreSQL", postgres_url, "psycopg"):
            poll_ms_by_count = {}
            for task_count in (10_000, 100_000):
                config_path = _create_pipeline(directory / f"{name}-{task_count}.yaml", redis_address, url, task_count)
                poll_ms_by_count[task_count], fetch_ms = _measure_polls(config_path, task_count)
                description = f"steady poll on {name}, {task_count:,} open tasks"
                yield description, poll_ms_by_count[task_count], f"fetching the rows with {driver}", fetch_ms, "ms"
            description = f"growth of a poll on {name} from 10,000 to 100,000 tasks"
            yield description, poll_ms_by_count[100_000] / poll_ms_by_count[10_000], "linear", 10, "times"
            config_path = _create_pipeline(
                directory / f"{name}.yaml", redis_address, url, 100_000, QUERY_WITH_TIMESTAMPS
            )
            poll_ms, fetch_ms = _measure_polls(config_path, 100_000)
            description = f"steady poll on {name}, 100,000 open tasks with both timestamps"
            yield description, poll_ms, f"fetching the rows with {driver}", fetch_ms, "ms"
            path = directory / f"{name}-overdue.yaml"
            config_path = _create_pipeline(path, redis_address, url, 100_000, grace="0s", item_budget="0.001s")
            poll_ms, fetch_ms = _measure_polls(config_path, 100_000, should_advance_tasks=False)
            description = f"steady poll on {name}, 100,000 overdue tasks"
            yield description, poll_ms, f"fetching the rows with {driver}", fetch_ms, "ms"

        config_path = _create_pipeline(
            directory / "memory.yaml", redis_address, postgres_url, 100_000, QUERY_WITH_TIMESTAMPS, poll="1s"
        )
        peak_megabytes = _measure_peak_megabytes(config_path)
        yield "peak memory, 100,000 open tasks with both timestamps", peak_megabytes, "target", 300, "MB"
        config_path = _create_pipeline(directory / "idle.yaml", redis_address, sqlite_url, 0)
        yield "supervisor with no open tasks", _measure_idle_cpu_percent(config_path), "target", 1, "% of a core"


def _connect_database(url: str) -> Connection:
    return create_engine(url, poolclass=NullPool).connect()


def _create_pipeline(
    config_path: Path, redis_address: str, url: str, task_count: int, query: str = QUERY, **settings: str
) -> Path:
    with _connect_database(url) as database, database.begin():
        database.exec_driver_sql("DROP TABLE IF EXISTS task")
        database.exec_driver_sql(
            "CREATE TABLE task"
            " (id INTEGER PRIMARY KEY, stage INTEGER, items INTEGER, topic TEXT, payload TEXT,"
            " created_at TIMESTAMPTZ, updated_at TIMESTAMPTZ)"
        )
        _insert_tasks(database, range(task_count))
        database.exec_driver_sql("ANALYZE")
    pipeline = {
        "name": config_path.stem,
        "database": url,
        "query": query,
        "resend": {
            "message": "SELECT stage, topic, payload FROM task WHERE id = :id",
            "redis_stream": {},
        },
    }
    entries = {"redis": {"url": f"redis://{redis_address}"}, "pipelines": [pipeline | settings]}
    config_path.write_text(yaml.safe_dump(entries))
    return config_path


def _insert_tasks(database: Connection, ids: range) -> None:
    if ids:
        database.exec_driver_sql(
            f"WITH RECURSIVE ids(n) AS (SELECT {ids[0]} UNION ALL"
            f" SELECT n + 1 FROM ids WHERE n < {ids[-1]})"
            " INSERT INTO task SELECT n, n - n / 3 * 3, 1 + (n & 7), 'work', '{}',"
            " CURRENT_TIMESTAMP, CURRENT_TIMESTAMP FROM ids"
        )


def _measure_polls(path: Path, task_count: int, *, should_advance_tasks: bool = True) -> list[float]:
    """Return the median milliseconds of a whole poll, and of its query alone through the bare driver."""
    config = load_config(path)
    [pipeline] = config.pipelines
    oldest_ids = itertools.count(0, CHANGES_PER_POLL)
    with (
        closing(RedisConnection(config.redis)) as connection,
        closing(build_supervisor(pipeline, connection)) as supervisor,
        _connect_database(pipeline.database) as database,
    ):

        def advance_tasks() -> None:
            start_id = next(oldest_ids)
            end_id = start_id + CHANGES_PER_POLL
            database.exec_driver_sql(f"DELETE FROM task WHERE id < {end_id}")
            database.exec_driver_sql(
                "UPDATE task SET stage = stage + 1, updated_at = CURRENT_TIMESTAMP"
                f" WHERE id < {end_id + CHANGES_PER_POLL}"
            )
            _insert_tasks(database, range(task_count + start_id, task_count + end_id))
            database.commit()

        durations = measure_medians(
            ROUND_COUNT,
            lambda: supervisor.poll(threading.Event()),
            lambda: database.connection.execute(pipeline.query).fetchall(),
            setup=advance_tasks if should_advance_tasks else bool,
        )
        summary = read_summary(connection, pipeline.name)
        assert summary and sum(stage.open for stage in summary.stages) == task_count
    return durations


@contextmanager
def _start_supervisor(path: Path) -> Iterator[psutil.Process]:
    """Start `jobwatch supervise`, and yield its process after the first poll."""
    config = load_config(path)
    command = [*JOBWATCH_COMMAND, "supervise", f"--config={path}"]
    with closing(RedisConnection(config.redis)) as connection, Popen(command, stderr=DEVNULL) as process:
        try:
            while not read_summary(connection, config.pipelines[0].name):
                assert process.poll() is None, "jobwatch supervise has exited"
                time.sleep(0.1)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def _measure_peak_megabytes(config_path: Path) -> float:
    with _start_supervisor(config_path) as process:
        initial_cpu_seconds = sum(process.cpu_times()[:2])
        while sum(process.cpu_times()[:2]) - initial_cpu_seconds < 2:  # several polls, on a busy machine too
            time.sleep(0.5)
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _measure_idle_cpu_percent(config_path: Path) -> float:
    with _start_supervisor(config_path) as process:
        initial_cpu_seconds = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        return float(sum(process.cpu_times()[:2]) - initial_cpu_seconds) / IDLE_SECONDS * 100
