"""Three stages of workers process 1,000 tasks."""

import json
import random
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from confluent_kafka import Producer

from jobwatch_exporter.storage.pipeline_summary import read_summary
from tests.supervisor.harness import read_sent_messages, run_supervisor_process, sum_stage_field
from tests.supervisor.servers import open_kafka_consumer
from tests.support.helpers import wait_until

TASK_COUNT = 1000
STAGES = (1, 2, 3)


class RedisStreamClient:
    def __init__(self, client):
        self.settings = {"redis_stream": {}}
        self._client = client

    def send_message(self, topic, payload):
        self._client.xadd(topic, {"payload": payload})

    def receive_messages(self, topic, stop_event):
        last_entry_id = "0"
        while not stop_event.is_set():
            for _, entries in self._client.xread({topic: last_entry_id}, block=50):
                yield from (fields[b"payload"] for _, fields in entries)
                last_entry_id = entries[-1][0]


class KafkaClient:
    def __init__(self, address, stack):
        self.settings = {"kafka": {"bootstrap.servers": address}}
        self._address = address
        self._producer = Producer({"bootstrap.servers": address})
        stack.callback(self._producer.flush, 10)

    def send_message(self, topic, payload):
        self._producer.produce(topic, payload)
        self._producer.poll(0)

    def receive_messages(self, topic, stop_event):
        with open_kafka_consumer(self._address, topic) as consumer:
            while not stop_event.is_set():
                yield from (message.value() for message in consumer.consume(100, 0.05))


def build_payload(task_id, stage):
    return json.dumps({"task": task_id, "stage": stage})


def run_worker(harness, broker, topic, stage, stop_event):
    """Run the service of `stage`, which drops 10% of its messages, including resends. Return the dropped count."""
    rng, dropped_count = random.Random(stage), 0
    with closing(harness.connect()) as sqlite_connection:
        for message in broker.receive_messages(f"{topic}-{stage}", stop_event):
            if rng.random() < 0.1:
                dropped_count += 1
                continue
            task_id = json.loads(message)["task"]
            next_message = f"{topic}-{stage + 1}", build_payload(task_id, stage + 1)
            statement = "UPDATE task SET stage = stage + 1, topic = ?, payload = ? WHERE id = ? AND stage = ?"
            cursor = sqlite_connection.execute(statement, (*next_message, task_id, stage))
            if cursor.rowcount and stage != STAGES[-1]:
                broker.send_message(*next_message)
    return dropped_count


@pytest.fixture(params=["redis_stream", "kafka"])
def broker(request, client, stack):
    if request.param == "kafka":
        return KafkaClient(request.getfixturevalue("kafka_address"), stack)
    return RedisStreamClient(client)


def test_message_loss_and_leader_crash_tasks_finish_or_are_reported(harness, connection, broker, topic, stack):
    run_message_loss_scenario(harness, connection, broker, topic, stack)


def run_message_loss_scenario(harness, connection, broker, topic, stack, on_midpoint=bool):
    """Process every task despite message loss. Midway, call `on_midpoint` and kill the leader."""

    def submit_tasks(task_ids):
        for task_id in task_ids:
            harness.add_tasks([task_id], topic=f"{topic}-1", payload=build_payload(task_id, 1))
            broker.send_message(f"{topic}-1", build_payload(task_id, 1))

    def get_unfinished_ids():
        return {str(task_id) for (task_id,) in harness.sqlite_connection.execute("SELECT id FROM task WHERE stage < 4")}

    def get_final_summary():
        """Return the summary if it matches the table, and every open task is exhausted."""
        summary = read_summary(connection, "orders")
        open_count, exhausted_count = sum_stage_field(summary, "open"), sum_stage_field(summary, "exhausted")
        return open_count == exhausted_count == len(get_unfinished_ids()) and summary

    harness.write_config(broker.settings, item_budget="4ms", grace="500ms", poll="50ms")
    leader = stack.enter_context(run_supervisor_process(harness.config_path, "leader"))
    wait_until(lambda: read_summary(connection, "orders"))
    standby = stack.enter_context(run_supervisor_process(harness.config_path, "standby"))
    wait_until(lambda: "standing by" in standby.log.read_text())

    stop_event = threading.Event()
    pool = stack.enter_context(ThreadPoolExecutor())
    stack.callback(stop_event.set)
    workers = [pool.submit(run_worker, harness, broker, topic, stage, stop_event) for stage in STAGES]
    submit_tasks(range(TASK_COUNT - 100))
    wait_until(lambda: sum_stage_field(read_summary(connection, "orders"), "resends") >= 50, timeout=60)
    on_midpoint()
    leader.kill()
    submit_tasks(range(TASK_COUNT - 100, TASK_COUNT))  # so that the standby has work however fast the leader was

    wait_until(get_final_summary, timeout=120)
    stop_event.set()
    dropped_count = sum(worker.result() for worker in workers)
    summary = wait_until(get_final_summary)
    assert get_unfinished_ids() <= {task.id for task in summary.stuck_tasks if task.exhausted}
    assert len(get_unfinished_ids()) < 10 < 250 < dropped_count
    assert "resent task" in standby.log.read_text()


@pytest.mark.parametrize(
    ("seconds_per_task", "pause_range"),
    [((2, 2, 2), range(0)), ((0.5, 2, 1), range(0)), ((2, 2, 2), range(600, 645))],
    ids=["long backlog", "backlog at the second stage", "pause of 45 s"],
)
def test_default_settings_resend_nothing_without_loss(harness, client, seconds_per_task, pause_range):
    supervisor = harness.create_supervisor()
    harness.poll(supervisor, 0)
    harness.add_tasks(range(TASK_COUNT))
    stage_queues = {1: deque(range(TASK_COUNT)), 2: deque(), 3: deque(), 4: deque()}
    tick_count = 0
    while len(stage_queues[4]) < TASK_COUNT:
        now, tick_count = tick_count / 2, tick_count + 1
        for stage in reversed(STAGES):
            if stage_queues[stage] and now % seconds_per_task[stage - 1] == 0 and int(now) not in pause_range:
                stage_queues[stage + 1].append(task_id := stage_queues[stage].popleft())
                harness.sqlite_connection.execute("UPDATE task SET stage = stage + 1 WHERE id = ?", [task_id])
        if now % 5 == 0:
            assert sum_stage_field(harness.poll(supervisor, now), "overdue") == 0
    assert read_sent_messages(client) == []
