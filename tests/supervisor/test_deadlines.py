"""When a task becomes overdue, in memory."""

from hypothesis import given
from hypothesis import strategies as st

from jobwatch_exporter.config.pipelines import StageSettings
from jobwatch_exporter.supervisor import tombstones
from tests.supervisor.in_memory import START_TIME, InMemorySupervisor, build_rows


def test_deadline_includes_queued_budget():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, [(1, 1, 100)])
    supervisor.poll(0, [(1, 1, 100), (2, 1, 1)])
    assert supervisor.get_deadline(2) == 202


def test_simultaneous_arrivals_share_total_budget():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, build_rows(1, [7, 3, 9]))
    assert [supervisor.get_deadline(task_id) for task_id in (7, 3, 9)] == [6, 6, 6]


def test_workers_divide_queue_time_but_not_task_budget():
    supervisor = InMemorySupervisor(workers=4)
    supervisor.poll(0, [(1, 1, 100), (2, 1, 1)])
    assert [supervisor.get_deadline(task_id) for task_id in (1, 2)] == [200, 50.5]


def test_stage_change_uses_new_stage_queue_and_settings():
    supervisor = InMemorySupervisor(stages={"2": StageSettings(item_budget=30, workers=2)})
    supervisor.poll(0, [(1, 1, 5000), (2, 1), (3, 2, 9)])
    supervisor.poll(1, [(1, 1, 5000), (2, 2), (3, 2, 9)])
    assert supervisor.get_deadline(2) == 1 + (270 + 30) / 2


def test_drained_backlog_leaves_only_budget_and_grace():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, build_rows(1, range(5000)))
    rows = build_rows(1, [4998, 4999])
    assert [supervisor.poll_overdue_ids(elapsed, rows) for elapsed in (60, 242, 243)] == [[], [], [4998, 4999]]


def test_task_waits_for_earlier_long_task():
    supervisor, rows = InMemorySupervisor(), [(1, 1, 1000), (2, 1)]
    assert [supervisor.poll_overdue_ids(elapsed, rows) for elapsed in (0, 2180, 2181)] == [[], [], [1, 2]]


def test_overtaken_task_is_overdue_despite_earlier_long_task():
    supervisor, rows = InMemorySupervisor(), [(1, 1, 1000), (2, 1)]
    supervisor.poll(0, [*rows, (3, 1)])
    assert [supervisor.poll_overdue_ids(elapsed, rows) for elapsed in (5, 185)] == [[], [2]]


def test_task_behind_progressing_task_is_overdue_but_not_resent():
    supervisor = InMemorySupervisor()
    for elapsed in range(0, 1000, 50):
        assert supervisor.poll(elapsed, [(1, 1, 1, f"step {elapsed}"), (2, 1)]) == []
    [task] = supervisor.get_summary().stuck_tasks
    assert (task.id, task.reason) == ("2", "the queue ahead of it is slow, but moving")


def test_lagging_partition_is_not_resent():
    supervisor, lagging_rows = InMemorySupervisor(workers=2), build_rows(1, range(0, 1000, 2))
    supervisor.poll(0, build_rows(1, range(1000)))
    for done_count in range(0, 500, 5):
        assert supervisor.poll(5 + 2 * done_count, lagging_rows[done_count:]) == []


def test_purge_of_old_rows_does_not_mask_loss():
    supervisor = InMemorySupervisor(is_initialized=False)
    old_rows = [(index, 1, 1, None, START_TIME - 10**7) for index in range(50)]
    supervisor.poll(0, old_rows)
    polls = [supervisor.poll(5 + 60 * index, [*old_rows[index:], (99, 1)]) for index in range(5)]
    assert polls == [[], [], [], [], [99]]


def test_backlog_older_than_max_age_is_not_overdue():
    supervisor = InMemorySupervisor(max_age=60, stages={"0": StageSettings(2, 1, waits=True)})
    supervisor.poll(0, build_rows(0, range(500)))
    for done_count in range(0, 500, 10):
        assert supervisor.poll_overdue_ids(200_000 + 2 * done_count, build_rows(1, range(done_count, 500))) == []


def test_unordered_stage_waits_for_later_long_task():
    supervisor = InMemorySupervisor(stages={"1": StageSettings(2, 1, is_unordered=True)})
    supervisor.poll(0, [(1, 1)])
    assert [supervisor.poll(elapsed, [(1, 1), (2, 1, 500)]) for elapsed in (5, 1000)] == [[], []]


def test_poll_gap_keeps_task_overdue_and_delays_resend():
    supervisor = InMemorySupervisor(has_gaps=True)
    for elapsed in range(0, 200, 65):
        supervisor.poll(elapsed, [(1, 1)])
    assert (supervisor.poll(1000, [(1, 1)]), supervisor.get_stage_summary(1).overdue) == ([], 1)
    assert supervisor.collect_resends(range(1005, 1200, 5), [(1, 1)]) == [(1185, 1)]


def test_repeated_poll_gaps_still_alert():
    supervisor = InMemorySupervisor(has_gaps=True)
    assert [supervisor.poll_overdue_ids(elapsed, [(1, 1)]) for elapsed in (0, 300, 600)] == [[], [], [1]]


def test_reappearing_task_keeps_attempts_and_age():
    supervisor = InMemorySupervisor()
    supervisor.collect_resends([0, 200], [(1, 1)])
    supervisor.poll(205, [])
    supervisor.poll(80_000, [(1, 1)])
    assert (supervisor.get_task(1).attempt_count, supervisor.get_summary().oldest_age) == (1, 80_000)


def test_reused_id_with_new_created_at_is_new_task():
    supervisor = InMemorySupervisor()
    supervisor.collect_resends([0, 200], [(1, 1, 1, None, START_TIME)])
    supervisor.poll(205, [])
    supervisor.poll(300, [(1, 1, 1, None, START_TIME + 300)])
    assert (supervisor.get_task(1).attempt_count, supervisor.get_summary().oldest_age) == (0, 0)


def test_tombstone_eviction_keeps_existing_tasks():
    supervisor = InMemorySupervisor(is_initialized=False)
    supervisor.poll(0, [(0, 1)])
    supervisor.poll(5, build_rows(1, range(1, tombstones.DEFAULT_RETENTION.max_count + 9)))
    supervisor.poll(10, [(0, 1)])
    assert len(list(supervisor.tracker.tombstones)) == tombstones.DEFAULT_RETENTION.max_count
    assert supervisor.get_task(0).is_existing


def test_recently_updated_old_row_is_new_task():
    supervisor = InMemorySupervisor()
    supervisor.poll(5, [(1, 1, 1, START_TIME, START_TIME - 10**7)])
    assert not supervisor.get_task(1).is_existing


def test_stage_advance_history_is_bounded():
    supervisor = InMemorySupervisor()
    for elapsed in range(1, 200):
        supervisor.poll(elapsed, build_rows(1, [0, elapsed, elapsed + 1, elapsed + 2]))
    assert len(supervisor.tracker.stage_queues["1"].state.advances) <= 2


def test_task_is_overdue_only_after_grace():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, [(1, 1)])
    supervisor.poll(182, [(1, 1)])
    assert supervisor.get_stage_summary(1).overdue == 0
    supervisor.poll(182.001, [(1, 1)])
    assert supervisor.get_stage_summary(1).overdue == 1


def test_increased_items_extend_deadline():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, [(1, 1, 1)])
    supervisor.poll(1, [(1, 1, 100)])
    assert supervisor.get_deadline(1) == 200


def test_unlisted_task_is_finished():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, build_rows(1, [1, 2]))
    supervisor.poll(5, build_rows(1, [2, 3]))
    assert supervisor.tracker.tasks.keys() == {"2", "3"}


def test_task_with_invalid_row_is_neither_finished_nor_resent():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, [(1, 1)])
    assert supervisor.poll(500, [(1, 1, "many")]) == []
    assert supervisor.get_stage_summary(1).overdue == 1


def test_duplicate_rows_count_as_one_task():
    supervisor = InMemorySupervisor()
    for elapsed in (0, 500):
        supervisor.poll(elapsed, [(1, 1, "many"), (1, 1), (1, 1)])
    assert (supervisor.get_stage_summary(1).open, supervisor.get_stage_summary(1).overdue) == (1, 1)


def test_unchanged_poll_marks_nothing_dirty():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, build_rows(1, range(1, 100)))
    supervisor.tracker.dirty_ids.clear()
    supervisor.poll(1, build_rows(1, range(1, 100)))
    assert not supervisor.tracker.dirty_ids


def test_stages_above_limit_share_overflow_label():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, [(task_id, f"stage-{task_id}") for task_id in range(80)])
    assert len(supervisor.get_summary().stages) == 51
    assert supervisor.get_stage_summary("(other)").open == 30


def test_summary_is_limited_to_100_stuck_tasks():
    supervisor = InMemorySupervisor()
    for elapsed in (0, 1000):
        supervisor.poll(elapsed, build_rows(1, range(180)))
    assert [task.id for task in supervisor.get_summary().stuck_tasks] == [str(task_id) for task_id in range(100)]


ROWS_STRATEGY = st.lists(st.tuples(st.integers(0, 7), st.integers(1, 3), st.integers(0, 50)), max_size=8)


@given(st.lists(st.tuples(st.integers(1, 400), ROWS_STRATEGY), min_size=1, max_size=10))
def test_permanently_open_tasks_become_exhausted(history):
    supervisor, elapsed = InMemorySupervisor(), 0
    for seconds, rows in history:
        elapsed += seconds
        supervisor.poll_and_resend(elapsed, rows)
    supervisor.collect_resends(range(elapsed + 5000, elapsed + 250_000, 5000), rows)
    outcomes = [(task.is_exhausted, task.attempt_count) for task in supervisor.tracker.tasks.values()]
    assert outcomes == [(True, 3)] * len({task_id for task_id, _, _ in rows})
