"""Jobs that leave a registered source, and return to it."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from jobwatch_exporter.cli import main
from jobwatch_exporter.config.loader import load_config
from jobwatch_exporter.discovery.job_discovery import JobDiscovery
from jobwatch_exporter.discovery.removal_merger import MAX_ABSENCE_RETENTION
from jobwatch_exporter.model import removals
from jobwatch_exporter.model.actions import OperatorAction
from jobwatch_exporter.model.job_definitions import DefinitionProblem, DefinitionSet, JobDefinition
from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.sources.kubernetes.source import KubernetesSource
from jobwatch_exporter.storage import job_definitions, keys
from jobwatch_exporter.storage.action_log import add_actions
from jobwatch_exporter.storage.reports import send_reports
from tests.support.engine_harness import EngineHarness
from tests.support.simulator import parse_test_time

REMOVED = {"j": ("removed", "left the source web1")}
REMOVED_WHILE_FAILING = {"j": ("removed", "left the source web1 while failing")}


def build_definition(name="j", **settings):
    return JobDefinition({"name": name, "cron": "0 2 * * *", "timezone": "UTC"} | settings)


def register(simulator, timestamp, *definitions, source="web1", problems=()):
    simulator.advance_clock_to(timestamp)
    job_definitions.publish_definitions(simulator.connection, source, DefinitionSet(definitions, problems))
    simulator.advance_clock_to(simulator.now)


def add_action(simulator, timestamp, kind, until=None, **fields):
    simulator.advance_clock_to(timestamp)
    action = OperatorAction(kind, simulator.now, "ann", "j", until=parse_test_time(until) if until else 0, **fields)
    add_actions(simulator.connection, [action])


def get_states(simulator, timestamp):
    """Return (state, cause of a removal) by job name and shard. `status` must agree with the exporter, if one runs."""
    simulator.advance_clock_to(timestamp)
    reader = EngineHarness(load_config(simulator.config_path), persist=False)
    view_lists = [reader.read_snapshot().shard_views, *([simulator.get_shard_views()] if simulator.engine else [])]
    reader.close()
    first_result, *other_results = (
        {f"{view.job.name} {view.shard}".strip(): (*view.states, view.status.removal_cause) for view in views}
        for views in view_lists
    )
    assert all(result == first_result for result in other_results)
    return first_result


def read_removals(simulator):
    return job_definitions.read_definition_sets(simulator.connection, ["web1"])["web1"].removals


@pytest.fixture(autouse=True)
def registered_job(simulator):
    """The daily job `j` of the source `web1`, which succeeded at 02:00 on 1 March."""
    simulator.configure_jobs()
    register(simulator, "03-01 00:00", build_definition())
    simulator.advance_clock_to("03-01 02:00:05")
    simulator.report_run()


@pytest.fixture(params=[True, False], ids=["exporter", "no exporter"])
def with_and_without_exporter(request, simulator):
    if not request.param:
        simulator.stop_exporter()


def test_healthy_job_warns_for_a_day(simulator, with_and_without_exporter):
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-01 12:00:01") == get_states(simulator, "03-02 11:59:59") == REMOVED
    assert get_states(simulator, "03-02 12:00:01") == {}


def test_failing_job_warns_until_acknowledged(simulator, with_and_without_exporter):
    simulator.advance_clock_to("03-01 03:00")
    simulator.report_run("failure")
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-01 12:00:01") == get_states(simulator, "06-01 00:00") == REMOVED_WHILE_FAILING
    add_action(simulator, "06-01 00:01", "ack")
    assert get_states(simulator, "06-01 00:02") == {}


def test_down_job_warns_across_restart_and_data_loss(simulator):
    register(simulator, "03-02 12:00")
    simulator.restart_exporter()
    expected_states = {"j": ("removed", "left the source web1 while down")}
    assert get_states(simulator, "03-05 00:00") == expected_states
    simulator.client.flushall()
    simulator.evaluate_at("03-05 00:00:01")
    simulator.restart_exporter()
    assert get_states(simulator, "03-06 00:00") == expected_states


@pytest.mark.parametrize("kind", ["ack", "forget"])
def test_action_ends_warning_only_after_removal(simulator, kind):
    add_action(simulator, "03-01 11:00", kind)
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-01 12:01") == REMOVED
    add_action(simulator, "03-01 12:02", kind)
    assert get_states(simulator, "03-01 12:03") == {}


def test_expired_warning_does_not_return_with_later_failure(simulator):
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-03 00:00") == {}
    send_reports(simulator.connection, [Report("j", "", "failure", "", simulator.now)], [("j", "")])
    simulator.restart_exporter()
    assert get_states(simulator, "03-03 00:01") == {}
    assert simulator.engine.read_snapshot().unclaimed_reporters == (("j", ""),)


def test_pause_hides_warning_and_postpones_its_day(simulator):
    add_action(simulator, "03-01 11:00", "pause", until="03-04 00:00")
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-03 23:59")["j"][0] == "paused"
    assert get_states(simulator, "03-04 00:01") == get_states(simulator, "03-04 23:59") == REMOVED
    assert get_states(simulator, "03-05 00:01") == {}


def test_extended_pause_postpones_warning(simulator):
    add_action(simulator, "03-01 11:00", "pause", until="03-01 13:00")
    register(simulator, "03-01 12:00")
    add_action(simulator, "03-01 12:30", "pause", until="03-05 13:00")
    assert get_states(simulator, "03-05 12:59")["j"][0] == "paused"
    assert get_states(simulator, "03-05 13:01") == get_states(simulator, "03-06 12:59") == REMOVED
    assert get_states(simulator, "03-06 13:01") == {}


def test_pause_does_not_erase_earlier_problem(simulator):
    simulator.advance_clock_to("03-01 03:00")
    simulator.report_run("failure")
    add_action(simulator, "03-01 11:00", "pause", until="03-01 13:00")
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-09 00:00") == REMOVED_WHILE_FAILING


def test_removed_source_raises_nothing_when_registered_again(simulator):
    job_definitions.remove_source(simulator.connection, "web1")
    job_definitions.publish_definitions(simulator.connection, "web1", DefinitionSet())
    assert get_states(simulator, "03-01 02:01") == {}


def test_job_removed_from_config_raises_nothing(simulator):
    simulator.configure_jobs({"name": "own", "every": "1h"})
    simulator.configure_jobs()
    assert get_states(simulator, "03-01 02:01").keys() == {"j"}


@pytest.mark.parametrize(
    "definition",
    [
        build_definition(disabled=True),
        build_definition(cron="0 0 2 1 3 ? 2027", dialect="quartz"),
        JobDefinition({"name": "j"}, is_on_demand=True),
    ],
    ids=["disabled", "no further fire time", "on demand"],
)
def test_job_with_no_due_run_raises_nothing(simulator, definition):
    job_definitions.remove_source(simulator.connection, "web1")
    register(simulator, "03-01 03:00", definition)
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-01 12:01") == {}


@pytest.mark.parametrize(("end_time", "expected_states"), [("03-02 01:59", {}), ("03-02 02:00", REMOVED)])
def test_job_with_end_date_warns_only_before_last_fire_time(simulator, end_time, expected_states):
    register(simulator, "03-01 03:00", JobDefinition(build_definition().settings, ends_at=parse_test_time(end_time)))
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-01 12:01") == expected_states


@pytest.mark.parametrize(
    ("definitions", "expected_states"),
    [((), REMOVED), ((build_definition(),), {"j": ("ok", "")})],
    ids=["gone", "valid"],
)
def test_invalid_definition_is_removed_only_when_gone(
    simulator, with_and_without_exporter, definitions, expected_states
):
    for timestamp in "03-01 11:00", "03-01 12:00":
        register(simulator, timestamp, problems=(DefinitionProblem("web1", "j", "unsupported trigger"),))
    assert get_states(simulator, "03-01 12:01") == {}
    register(simulator, "03-01 13:00", *definitions)
    assert get_states(simulator, "03-01 13:01") == expected_states


def test_job_of_another_source_is_not_removed(simulator):
    register(simulator, "03-01 11:00", build_definition(), source="web2")
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-01 12:01") == {"j": ("ok", "")}
    assert get_states(simulator, "03-02 02:04") == {"j": ("down", "")}
    job_definitions.remove_source(simulator.connection, "web2")
    assert get_states(simulator, "03-02 02:05") == {}


def test_only_the_shard_of_one_host_is_removed(simulator):
    register(simulator, "03-01 03:00", build_definition(shards=["a"]))
    register(simulator, "03-01 03:00", build_definition(shards=["b"]), source="web2")
    register(simulator, "03-01 12:00")
    assert get_states(simulator, "03-02 02:04") == {"j a": REMOVED["j"], "j b": ("down", "")}
    register(simulator, "03-02 03:00", build_definition(shards=["a"]))
    assert get_states(simulator, "03-02 03:01") == {"j a": ("waiting", ""), "j b": ("down", "")}


def test_one_of_two_lines_of_a_job_is_removed(simulator):
    register(simulator, "03-01 03:00", build_definition(shards=["a"]), build_definition(shards=["b"]))
    register(simulator, "03-01 12:00", build_definition(shards=["b"]))
    assert get_states(simulator, "03-01 12:01") == {"j a": REMOVED["j"], "j b": ("waiting", "")}


def test_resharding_is_not_a_removal(simulator):
    for minute, shards in enumerate([4, 2, 1, ["0=Beijing"], ["0=Shanghai"]]):
        register(simulator, f"03-01 03:0{minute}", build_definition(shards=shards))
    assert read_removals(simulator) is None


def test_shards_are_acknowledged_separately(simulator):
    register(simulator, "03-01 03:00", build_definition(shards=2))
    register(simulator, "03-01 12:00")
    add_action(simulator, "03-01 12:01", "ack", shard="0")
    assert get_states(simulator, "03-01 12:02") == {"j 1": REMOVED["j"]}


def test_config_entry_still_adjusts_removed_job(simulator):
    simulator.configure_jobs({"labels": {"team": "shop"}})
    register(simulator, "03-01 12:00")
    [shard_view] = simulator.get_shard_views()
    assert (shard_view.states, shard_view.job.labels) == (("removed",), (("team", "shop"),))
    assert simulator.engine.catalogue.problems == ()
    assert get_states(simulator, "03-03 00:00") == {}
    assert [problem.job_name for problem in simulator.engine.catalogue.problems] == ["j"]


@pytest.mark.parametrize("source", ["web1", "web2"])
@pytest.mark.parametrize("return_day", ["03-02", "03-09"])
def test_fire_times_are_excluded_until_return(simulator, return_day, source):
    register(simulator, "03-01 12:00")
    get_states(simulator, f"{return_day} 10:00")
    register(simulator, f"{return_day} 11:00", build_definition(), source=source)
    simulator.restart_exporter()
    assert get_states(simulator, f"{return_day} 23:00") == {"j": ("ok", "")}
    assert get_states(simulator, simulator.now + 4 * 3600) == {"j": ("down", "")}


@pytest.mark.parametrize("destination", ["source", "config"])
def test_move_during_restart_excludes_absence(simulator, destination):
    register(simulator, "03-01 12:00")
    get_states(simulator, "03-02 10:00")
    simulator.stop_exporter()
    if destination == "source":
        register(simulator, "03-02 11:00", build_definition(), source="web2")
        simulator.start_exporter()
    else:
        simulator.configure_jobs({"cron": "0 2 * * *"})
    assert get_states(simulator, "03-02 11:01") == {"j": ("ok", "")}
    assert get_states(simulator, "03-03 02:04") == {"j": ("down", "")}


def test_move_while_live_source_is_down_excludes_absence(simulator, monkeypatch):
    monkeypatch.setattr(KubernetesSource, "run_session", lambda source, sink: sink.stop_event.wait())
    simulator.configure_jobs(discovery={"kubernetes": [{"timezone": "UTC"}]})
    register(simulator, "03-01 12:00")
    register(simulator, "03-02 11:00", build_definition(), source="web2")
    for timestamp, expected_state in ("03-02 11:02", "ok"), ("03-03 02:04", "down"):
        register(simulator, timestamp, build_definition("other"), source="web3")  # causes a merge
        assert [view.states for view in simulator.get_shard_views() if view.job.name == "j"] == [(expected_state,)]
        job_definitions.remove_source(simulator.connection, "web3")


def test_absence_is_built_once_and_expires(simulator, monkeypatch):
    register(simulator, "03-01 12:00")
    register(simulator, "03-02 12:00", build_definition())
    expires_at = simulator.now + MAX_ABSENCE_RETENTION
    monkeypatch.setattr(JobDiscovery, "_build_removed_job", lambda *arguments: pytest.fail("the job is not cached"))
    register(simulator, expires_at - 1, build_definition(grace="5m"))
    assert len(read_removals(simulator)) == 1
    register(simulator, expires_at + 1, build_definition(grace="6m"))
    assert read_removals(simulator) == ()


def test_return_does_not_hide_earlier_miss(simulator):
    register(simulator, "03-02 02:01")
    register(simulator, "03-02 02:02", build_definition())
    assert get_states(simulator, "03-02 02:04") == {"j": ("down", "")}


def test_job_that_left_disabled_is_due_after_return(simulator):
    register(simulator, "03-01 12:00", build_definition(disabled=True))
    register(simulator, "03-05 12:00")
    register(simulator, "03-05 12:01", build_definition())
    assert get_states(simulator, "03-06 02:02") == {"j": ("ok", "")}
    assert get_states(simulator, "03-06 02:04") == {"j": ("down", "")}


def test_absence_without_fire_time_is_deleted(simulator):
    register(simulator, "03-01 12:00")
    register(simulator, "03-01 12:01", build_definition())
    assert len(read_removals(simulator)) == 1
    register(simulator, "03-01 14:00", build_definition(grace="5m"))
    assert read_removals(simulator) == ()


def test_exporter_records_removal_by_writer_of_release_0_2(simulator):
    for minute, definitions in enumerate([(), (build_definition("new"),)]):
        simulator.set_time(f"03-01 12:0{minute}")
        simulator.client.hset(keys.SOURCES, "web1", msgspec.json.encode({"definitions": definitions}))
        simulator.client.hset(keys.SOURCE_VERSIONS, "web1", int(simulator.now * 1000))
        simulator.advance_clock_to(simulator.now)
    simulator.stop_exporter()
    assert get_states(simulator, "03-01 12:05") == REMOVED | {"new": ("waiting", "")}


def test_stale_replica_does_not_overwrite_registration(simulator, stack):
    register(simulator, "03-01 12:00")
    replica = EngineHarness(load_config(simulator.config_path))
    stack.callback(replica.close)
    simulator.advance_clock_to("03-03 00:00")
    _, dismissal_writes = replica.run_cycle()
    register(simulator, "03-03 00:01", build_definition())
    replica.apply_writes(dismissal_writes)
    assert get_states(simulator, "03-03 00:02") == {"j": ("ok", "")}
    assert [shard_view.states for shard_view in replica.read_snapshot().shard_views] == [("ok",)]


def test_ack_ends_warning_after_clock_is_set_back(simulator):
    register(simulator, "03-01 12:00")
    simulator.step_redis_clock(-3600)
    assert simulator.get_alert_states() == ["removed"]
    simulator.advance_clock_to("03-01 12:01")
    add_actions(simulator.connection, [OperatorAction("ack", simulator.now - 3600, "ann", "j")])
    assert get_states(simulator, "03-01 12:02") == {}


def test_removals_are_bounded(simulator, monkeypatch):
    monkeypatch.setattr(removals, "MAX_PENDING_REMOVALS", 3)
    for index in range(20):
        register(simulator, f"03-01 03:{index:02}", build_definition(f"job-{index}"))
    assert len(read_removals(simulator)) == 7
    assert get_states(simulator, "03-01 04:00").keys() == {"job-16", "job-17", "job-18", "job-19"}


@pytest.mark.parametrize(
    ("command", "expected_text"), [("ack", "j: left the source web1"), ("forget", "Forgot j.\n")], ids=["ack", "forget"]
)
def test_commands_act_on_removed_job(simulator, capsys, command, expected_text):
    register(simulator, "03-01 12:00")
    simulator.advance_clock_to("03-01 12:01")
    config_option = ["--config", str(simulator.config_path)]
    assert main(["runs", "j", *config_option]) == 0
    assert "02:00:04" in capsys.readouterr().out
    assert main([command, "j", *config_option]) == 0
    output = capsys.readouterr().out
    assert (expected_text in output, "remain monitored" in output) == (True, False)
    assert get_states(simulator, "03-01 12:02") == {}


def test_history_lists_misses_only_while_job_existed(simulator, capsys):
    def list_missed_days():
        main(["runs", "j", "--json", "--config", str(simulator.config_path)])
        runs = json.loads(capsys.readouterr().out)
        missed_times = [run["start_timestamp_seconds"] for run in runs if run["outcome"] == "missed"]
        return [datetime.fromtimestamp(timestamp, UTC).day for timestamp in missed_times]

    register(simulator, "03-03 12:00")
    simulator.advance_clock_to("03-06 12:00")
    assert list_missed_days() == [3, 2]
    register(simulator, "03-06 12:00", build_definition())
    simulator.advance_clock_to("03-07 12:00")
    assert list_missed_days() == [7, 3, 2]
