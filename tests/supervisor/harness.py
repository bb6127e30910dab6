"""Harnesses that run supervisors on a simulated clock."""

import sqlite3
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from unittest import mock

import yaml

from jobwatch_exporter.config.loader import load_config
from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.pipeline_keys import PipelineKeys
from jobwatch_exporter.supervisor import resender
from jobwatch_exporter.supervisor.factory import build_supervisor

QUERY = "SELECT id, stage, items FROM task WHERE stage < 4 ORDER BY id"
MESSAGE = "SELECT stage, topic, payload FROM task WHERE id = :id"
KEYS = PipelineKeys("orders")
# A healthy Redis must never reach this, however busy the machine is. A test of a timeout shortens it for one call.
REDIS_TIMEOUT = 60


class SupervisorHarness:
    """Creates supervisors of one pipeline. Their clock reads `elapsed` seconds after the harness was created."""

    def __init__(self, directory, redis_url, stack, database_url, query, message_query):
        self.config_path = directory / "config.yaml"
        self.redis_url = redis_url
        self.database_url = database_url
        self.elapsed = 0
        self._stack = stack
        self._query, self._message_query = query, message_query
        self._start_time = round(time.time())
        # Otherwise the real duration of each batch would be added to the simulated time of its resends.
        stack.enter_context(mock.patch.object(resender, "perf_counter", lambda: self.elapsed))
        self.write_config()

    def write_config(self, resend=(), **settings):
        """Write the config. `resend` overrides keys of that section, or is None to omit the section."""
        pipeline = {"name": "orders", "database": self.database_url, "query": self._query}
        if resend is not None:
            broker = {} if "kafka" in resend or "sql" in resend else {"redis_stream": {}}
            message = {} if "sql" in resend else {"message": self._message_query}
            pipeline["resend"] = {"per_second": 100_000} | message | broker | dict(resend)
        entries = {"redis": {"url": self.redis_url}, "pipelines": [pipeline | settings]}
        self.config_path.write_text(yaml.safe_dump(entries))

    def get_time(self):
        return self._start_time + self.elapsed

    def create_supervisor(self, **options):
        config = load_config(self.config_path)
        connection = self._stack.enter_context(closing(RedisConnection(config.redis, timeout=REDIS_TIMEOUT)))
        supervisor = build_supervisor(config.pipelines[0], connection, clock=self.get_time, **options)
        return self._stack.enter_context(closing(supervisor))

    def poll(self, supervisor, elapsed):
        self.elapsed = elapsed
        return supervisor.poll(threading.Event())

    def poll_until(self, supervisor, end_time):
        """Poll until `end_time`, often enough to avoid a poll gap, and return the last summary."""
        for elapsed in range(self.elapsed + 60, end_time, 60):
            self.poll(supervisor, elapsed)
        return self.poll(supervisor, end_time)


class SqliteHarness(SupervisorHarness):
    """A harness with a small task table in SQLite."""

    def __init__(self, directory, redis_url, stack):
        self.database_path = directory / "tasks.db"
        super().__init__(directory, redis_url, stack, f"sqlite:///{self.database_path}", QUERY, MESSAGE)
        self.sqlite_connection = stack.enter_context(closing(self.connect()))
        self.sqlite_connection.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE task (id INTEGER PRIMARY KEY, stage, items, topic, payload);
            CREATE TABLE line (task_id);
        """)

    def connect(self):
        connection = sqlite3.connect(self.database_path, isolation_level=None, timeout=30)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    def add_tasks(self, task_ids, stage=1, topic="work", payload=b"{}"):
        rows = [(task_id, stage, topic, payload) for task_id in task_ids]
        self.sqlite_connection.executemany("INSERT INTO task VALUES (?, ?, 1, ?, ?)", rows)

    def finish_task(self, task_id):
        self.sqlite_connection.execute("UPDATE task SET stage = 4 WHERE id = ?", [task_id])

    def simulate_lost_tasks(self, task_ids, **columns):
        """Return a supervisor for which `task_ids` were overtaken by a later task, and are due for a resend at 1000."""
        supervisor = self.create_supervisor()
        self.poll(supervisor, 810)
        self.add_tasks([*task_ids, 999_999], **columns)
        self.poll(supervisor, 815)
        self.finish_task(999_999)
        self.poll_until(supervisor, 995)
        return supervisor


def read_sent_messages(client, stream="work"):
    """Return the task id and attempt of each message in `stream`."""
    return [(int(fields[b"jobwatch-task-id"]), int(fields[b"jobwatch-attempt"])) for _, fields in client.xrange(stream)]


def sum_stage_field(summary, field_name):
    return sum(getattr(stage, field_name) for stage in summary.stages)


def call_after_method(monkeypatch, target, method_name, callback):
    """Call `callback` once, when the next call of the method returns."""
    original_method = getattr(target, method_name)

    def wrapper(*arguments, **options):
        monkeypatch.setattr(target, method_name, original_method)
        result = original_method(*arguments, **options)
        callback()
        return result

    monkeypatch.setattr(target, method_name, wrapper)


@contextmanager
def run_supervisor_process(config_path, name="supervisor"):
    """Run `jobwatch supervise` and yield its process, whose `log` attribute is the path of its stderr."""
    log_path = config_path.with_name(f"{name}.log")
    command = [*JOBWATCH_COMMAND, "supervise", f"--config={config_path}"]
    with log_path.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as process:
        process.log = log_path
        try:
            yield process
        finally:
            process.kill()
