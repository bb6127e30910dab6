"""Stall detection, probes and resend credit, in memory."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jobwatch_exporter.supervisor import resend_policy
from tests.supervisor.in_memory import InMemorySupervisor, build_rows

BACKLOG = build_rows(1, range(300))


def build_stalled_supervisor():
    supervisor = InMemorySupervisor()
    supervisor.collect_resends(range(0, 905, 5), BACKLOG)
    return supervisor


def test_stalled_stage_probes_newest_task_once_per_interval():
    resends = InMemorySupervisor().collect_resends(range(0, 800, 5), BACKLOG)
    assert resends == [(185, 299), (370, 298), (555, 297), (740, 296)]


def test_consumer_crash_during_backlog_is_stall():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, BACKLOG)
    resends = supervisor.collect_resends(range(5, 300, 5), BACKLOG[10:])
    assert (resends, supervisor.get_stage_summary(1).stalled) == ([(190, 299)], True)


def test_active_stage_gets_five_resends_plus_twenty_per_recovery():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, BACKLOG)
    supervisor.poll(5, BACKLOG[:-1])
    assert supervisor.poll_and_resend(185, BACKLOG[:-1]) == [294, 295, 296, 297, 298]
    assert supervisor.poll_and_resend(190, BACKLOG[:-1]) == []
    assert len(supervisor.poll_and_resend(195, BACKLOG[:-3])) == 40


def test_resend_credit_resets_between_incidents():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, [(1000, 1)])
    supervisor.poll_and_resend(185, [(1000, 1)])
    assert len(supervisor.collect_resends(range(190, 500, 5), BACKLOG)) == 1


def test_lost_task_is_resent_after_consumers_catch_up():
    supervisor = build_stalled_supervisor()
    supervisor.poll(905, BACKLOG[1:])
    assert supervisor.collect_resends(range(910, 1200, 5), [(200, 1)]) == [(1095, 200)]


def test_combined_supervisor_and_consumer_outage_causes_no_resends():
    supervisor = InMemorySupervisor(has_gaps=True)
    supervisor.poll(0, BACKLOG)
    for done_count in range(3, 300, 3):
        assert supervisor.poll(7200 + 2 * done_count, BACKLOG[done_count:]) == []


def test_failed_probe_is_followed_by_next_task():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, BACKLOG)
    assert supervisor.poll(500, BACKLOG) == [299]
    resend_policy.record_failure(supervisor.tracker, supervisor.get_task(299), "?", supervisor.now)
    assert supervisor.poll(600, BACKLOG) == [298]


def test_stall_clears_on_departure():
    supervisor = build_stalled_supervisor()
    assert supervisor.get_stage_summary(1).stalled
    supervisor.poll(905, BACKLOG[1:])
    assert not supervisor.get_stage_summary(1).stalled


def test_single_recovered_loss_is_not_stall():
    supervisor = InMemorySupervisor()
    for elapsed, rows in [(0, [(1, 1)]), (185, [(1, 1)]), (190, [(1, 1)]), (195, [])]:
        supervisor.poll_and_resend(elapsed, rows)
        assert not supervisor.get_stage_summary(1).stalled
    assert supervisor.get_stage_summary(1).resends == 1


def test_single_loss_without_resend_is_overdue_but_not_stall():
    supervisor = InMemorySupervisor()
    for elapsed in range(0, 4000, 100):
        supervisor.poll(elapsed, [(1, 1)])
    assert (supervisor.get_stage_summary(1).overdue, supervisor.get_stage_summary(1).stalled) == (1, False)


def test_second_blocked_task_indicates_stall_without_probe():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, [(1, 1)])
    for elapsed, is_stalled in [(1000, False), (1185, False), (1192, False), (1193, True)]:
        supervisor.poll(elapsed, build_rows(1, [1, 2]))
        assert supervisor.get_stage_summary(1).stalled == is_stalled


def test_unconsumed_probe_indicates_stall():
    supervisor = InMemorySupervisor()
    for elapsed, is_stalled in [(0, False), (185, False), (192, False), (193, True)]:
        supervisor.poll_and_resend(elapsed, [(1, 1)])
        assert supervisor.get_stage_summary(1).stalled == is_stalled


def test_ended_stall_does_not_affect_next_detection():
    supervisor = build_stalled_supervisor()
    for elapsed in range(905, 4000, 100):
        supervisor.poll(elapsed, [(500, 1)])
    assert (supervisor.get_stage_summary(1).overdue, supervisor.get_stage_summary(1).stalled) == (1, False)


def test_stall_does_not_block_other_stage():
    supervisor = InMemorySupervisor()
    supervisor.poll(0, build_rows(1, [1, 2]) + build_rows(2, [3, 4, 5]))
    rows = build_rows(1, [1, 2]) + build_rows(2, [3, 4])
    assert supervisor.poll(100, rows) == []
    assert supervisor.poll(200, rows) == [2, 3, 4]


def test_recovering_consumers_cause_no_resends():
    supervisor = build_stalled_supervisor()
    for done_count in range(1, 301):  # at exactly the budgeted pace
        assert supervisor.poll_and_resend(900 + 2 * done_count, BACKLOG[done_count:]) == []


def test_task_arriving_during_catch_up_is_not_resent():
    supervisor, rows = build_stalled_supervisor(), [*BACKLOG, (300, 1)]
    for done_count in range(1, 302):
        assert supervisor.poll_and_resend(900 + 2 * done_count, rows[done_count:]) == []


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(1, 20), st.integers(0, 60), st.integers(0, 200))
def test_consumer_pause_causes_only_probe_resends(backlog_size, arrival_interval, pause_at, pause_length):
    """Times are in polls. Three tasks finish at each poll, and one arrives every `arrival_interval` polls."""
    supervisor, queued_ids, resent_ids = InMemorySupervisor(), list(range(backlog_size)), []
    for poll_index in range(pause_at + pause_length + 200):
        if poll_index % arrival_interval == 0:
            queued_ids.append(backlog_size + poll_index)
        if not pause_at <= poll_index < pause_at + pause_length:
            del queued_ids[:3]
        resent_ids += supervisor.poll_and_resend(5 * poll_index, build_rows(1, queued_ids))
    assert len(resent_ids) <= 5 * pause_length // 180 + (pause_length > 0)


def test_tasks_stay_overdue_during_catch_up():
    supervisor = build_stalled_supervisor()
    supervisor.poll(905, BACKLOG[1:])
    assert supervisor.get_stage_summary(1).overdue == 298  # all but the latest probe


def test_successful_probe_unblocks_lost_backlog():
    supervisor, rows, elapsed = InMemorySupervisor(), BACKLOG, 0
    while rows:
        resent_ids = supervisor.poll_and_resend(elapsed, rows)
        rows, elapsed = [row for row in rows if row[0] not in resent_ids], elapsed + 5
    assert elapsed <= 185 + 4 * 5  # a grace, and a poll each for 1, 20 and 400 resends


def test_abandoned_tasks_do_not_stall_idle_stage():
    supervisor = InMemorySupervisor(is_initialized=False)
    for elapsed in range(0, 3000, 100):
        supervisor.poll(elapsed, [*BACKLOG, (500, 1)] if elapsed == 1000 else BACKLOG)
        assert not supervisor.get_stage_summary(1).stalled
    assert supervisor.get_stage_summary(1).overdue == 300


def test_lost_burst_tail_is_overdue_and_stalled_in_5_minutes():
    supervisor, burst = InMemorySupervisor(workers=8), build_rows(1, range(2000))
    supervisor.poll(0, burst)
    for elapsed in (100, 285, 295):
        supervisor.poll(elapsed, burst[1000:])
    assert (supervisor.get_stage_summary(1).overdue, supervisor.get_stage_summary(1).stalled) == (1000, True)
