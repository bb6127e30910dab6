"""Seeded simulations of bursts, losses and workers, which check each resend against the actual losses."""

import random
from collections import Counter, deque

import pytest

from tests.supervisor.in_memory import START_TIME, InMemorySupervisor

LAST_STAGE = 3


class PipelineSimulator:
    """Each stage has a message queue, and workers that take up to a task's whole budget."""

    def __init__(self, seed, loss_rate):
        self.rng = random.Random(seed)
        self.loss_rate, self.worker_count = loss_rate, self.rng.choice([1, 2, 4])
        self.rows, self.lost_ids = {}, set()
        self.queues = {stage: deque() for stage in range(1, LAST_STAGE + 1)}
        self.in_progress = {stage: {} for stage in self.queues}  # finish times by stage and task id

    def send_message(self, task_id, stage, items, elapsed):
        self.rows[task_id] = (task_id, stage, items, START_TIME + elapsed)
        self.lost_ids.discard(task_id)
        if self.rng.random() < self.loss_rate:
            self.lost_ids.add(task_id)
        else:
            self.queues[stage].append(task_id)

    def run_workers(self, elapsed):
        for stage, in_progress in self.in_progress.items():
            for task_id in [task_id for task_id, done_at in in_progress.items() if done_at <= elapsed]:
                del in_progress[task_id]
                _, _, items, _ = self.rows.pop(task_id)
                if stage < LAST_STAGE:
                    self.send_message(task_id, stage + 1, items, elapsed)
            while self.queues[stage] and len(in_progress) < self.worker_count:
                task_id = self.queues[stage].popleft()
                in_progress[task_id] = elapsed + self.rng.randint(1, 2 * self.rows[task_id][2])


@pytest.mark.parametrize("loss_rate", [0, 0.02, 0.2])
@pytest.mark.parametrize("seed", range(4))
def test_only_lost_tasks_are_resent_and_all_recover(seed, loss_rate):
    simulator = PipelineSimulator(seed, loss_rate)
    rng, supervisor = simulator.rng, InMemorySupervisor(workers=simulator.worker_count, resend={"max_attempts": 9})
    alert_counts, created_count = Counter(), 0
    for elapsed in range(20_000):
        if elapsed < 900 and rng.random() < 0.02:
            for _ in range(rng.choice([1, 1, 3, 40])):
                simulator.send_message(created_count := created_count + 1, 1, rng.choice([1, 1, 1, 5]), elapsed)
        simulator.run_workers(elapsed)
        if elapsed % 15 == 0:
            for task_id in supervisor.poll_and_resend(elapsed, simulator.rows.values()):
                assert task_id in simulator.lost_ids
                simulator.lost_ids.remove(task_id)
                simulator.queues[simulator.rows[task_id][1]].append(task_id)
            for stage in supervisor.get_summary().stages:
                alert_counts.update(overdue=stage.overdue, stalled=stage.stalled)
        if elapsed > 900 and not simulator.rows:
            break
    assert (created_count > 20, simulator.rows, alert_counts["stalled"]) == (True, {}, 0)
    assert loss_rate or not alert_counts["overdue"]
