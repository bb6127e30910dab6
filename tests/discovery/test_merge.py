"""Merging of config.yaml's entries with the definitions of several sources."""

import pytest

from jobwatch_exporter.discovery.merge import DefinitionMerger
from jobwatch_exporter.model.job import MAX_SHARDS, build_job
from jobwatch_exporter.model.job_definitions import DefinitionProblem, DefinitionSet, JobDefinition
from jobwatch_exporter.model.job_settings import merge_settings
from jobwatch_exporter.model.scan_result import ScanResult
from jobwatch_exporter.model.setting_parsers import MAX_SHARDS_PER_JOB

HOURLY = {"name": "sync", "cron": "0 * * * *", "timezone": "UTC"}


def merge_sources(defaults=None, entries=(), **sources):
    """Merge `sources`, each a list of definitions or settings, with a config. Return the jobs and the problems."""
    configured_jobs = {
        entry["name"]: build_job(merge_settings(defaults or {}, entry))
        for entry in entries
        if "cron" in entry or "every" in entry
    }
    definition_sets = {
        source: DefinitionSet(tuple(item if isinstance(item, JobDefinition) else JobDefinition(item) for item in items))
        for source, items in sources.items()
    }
    merger = DefinitionMerger(defaults or {}, {entry["name"]: entry for entry in entries}, configured_jobs)
    return merger.merge_definitions(definition_sets)


def build_elasticjob_definition(**settings):
    return JobDefinition(HOURLY | settings, is_reporting_optional=True)


def test_precedence_per_key_is_config_discovery_defaults():
    jobs, problems = merge_sources(
        defaults={"grace": "1", "timeout": "1", "failure_threshold": "4", "labels": {"a": "1"}},
        entries=[{"name": "sync", "grace": "3", "labels": {"c": "3"}}],
        app=[HOURLY | {"grace": 2, "timeout": 2, "labels": {"b": "2"}}],
    )
    job = jobs["sync"]
    assert (job.grace, job.timeout, job.failure_threshold, job.source) == (3, 2, 4, "app")
    assert (dict(job.labels), problems) == ({"a": "1", "b": "2", "c": "3"}, [])


@pytest.mark.parametrize(
    ("discovered_schedule", "entry_schedule", "expression"),
    [
        ({"fixed_delay": 2}, {}, "fixed_delay 2s"),
        ({"fixed_delay": 2}, {"every": "1m"}, "every 60s"),
        ({"fixed_delay": 2}, {"cron": "0 * * * *"}, "0 * * * *"),
        ({"every": 2}, {"fixed_delay": "1m"}, "fixed_delay 60s"),
        ({"cron": "0 0 * * * ?", "dialect": "quartz"}, {"fixed_delay": "1m"}, "fixed_delay 60s"),
        ({"every": 2}, {}, "every 2s"),
    ],
    ids=str,
)
def test_fixed_delay_merges_as_schedule(discovered_schedule, entry_schedule, expression):
    jobs, problems = merge_sources(
        defaults={"fixed_delay": "1d"},
        entries=[{"name": "sync"} | entry_schedule],
        app=[{"name": "sync"} | discovered_schedule],
    )
    assert (jobs["sync"].schedule.expression, problems) == (expression, [])


def test_sources_differing_only_in_shards_merge_into_one_job():
    jobs, problems = merge_sources(**{f"h{index}": [HOURLY | {"shards": [f"{index}=x"]}] for index in range(5)})
    assert jobs["sync"].shards == ("0=x", "1=x", "2=x", "3=x", "4=x")
    assert (jobs["sync"].source, problems) == ("h0, h1, h2 and 2 more", [])


def test_unnamed_shard_merges_with_named_shards():
    jobs, _ = merge_sources(a=[HOURLY | {"shards": 1}], b=[HOURLY | {"shards": ["eu"]}])
    assert jobs["sync"].shards == ("", "eu")


def test_config_shards_override_discovered_shards():
    jobs, _ = merge_sources(entries=[{"name": "sync", "shards": ["eu"]}], a=[HOURLY | {"shards": 3}])
    assert jobs["sync"].shards == ("eu",)


def test_conflict_is_reported_and_first_source_is_selected():
    jobs, [problem] = merge_sources(b=[HOURLY | {"cron": "5 * * * *", "grace": 9}], a=[HOURLY])
    assert (jobs["sync"].source, jobs["sync"].schedule.expression) == ("a", "0 * * * *")
    assert (problem.source, problem.job_name) == ("b", "sync")
    assert "schedule (5 * * * * in UTC against 0 * * * * in UTC), grace with a" in problem.cause


def test_staggered_hosts_split_into_separate_jobs():
    hosts = {f"h{index}": [HOURLY | {"cron": f"{index} * * * *", "shards": [f"h{index}"]}] for index in range(3)}
    jobs, problems = merge_sources(entries=[{"name": "sync", "grace": "7"}], **hosts)
    assert [(job.name, job.shards, job.schedule.expression, job.grace) for job in jobs.values()] == [
        ("sync", ("h0",), "0 * * * *", 7),
        ("sync:h1", ("",), "1 * * * *", 7),
        ("sync:h2", ("",), "2 * * * *", 7),
    ]
    assert [problem.cause.rpartition(" as ")[2] for problem in problems] == ["sync:h1", "sync:h2"]


def test_split_includes_only_enabled_unique_shards():
    larger_definition = JobDefinition(HOURLY | {"shards": 4}, disabled_shards=(3,), is_reporting_optional=True)
    disabled_definition = build_elasticjob_definition(shards=9, disabled=True)
    jobs, _ = merge_sources(a=[build_elasticjob_definition(shards=2)], b=[larger_definition], c=[disabled_definition])
    assert (jobs.keys(), jobs["sync:2"].is_reporting_optional) == ({"sync", "sync:2"}, True)


def test_config_overrides_split_shard():
    hosts = {"a": [HOURLY], "b": [HOURLY | {"grace": 9, "shards": ["eu", "us"]}]}
    entries = [{"name": "sync:eu", "disabled": True}, {"name": "sync:us", "every": "5m"}]
    jobs, _ = merge_sources(entries=entries, **hosts)
    assert (jobs["sync:eu"].disabled, jobs["sync:us"].schedule.period) == (True, 300)


def test_conflicting_unnamed_shard_is_reported_unmonitored():
    _, [problem] = merge_sources(a=[HOURLY | {"shards": ["eu"]}], b=[HOURLY | {"cron": "@daily"}])
    assert problem.cause.endswith("its runs with no shard are not monitored")


def test_config_schedule_resolves_conflict():
    jobs, problems = merge_sources(
        entries=[{"name": "sync", "every": "1h"}], a=[HOURLY], b=[HOURLY | {"cron": "@daily"}]
    )
    assert (jobs["sync"].schedule.period, problems) == (3600, [])


def test_enabled_definition_overrides_disabled_duplicate():
    jobs, problems = merge_sources(a=[build_elasticjob_definition(disabled=True)], b=[build_elasticjob_definition()])
    assert (jobs["sync"].disabled, len(problems)) == (False, 1)


def test_duplicate_name_across_namespaces_is_reported():
    _, [problem] = merge_sources(a=[build_elasticjob_definition()], b=[build_elasticjob_definition()])
    assert "same name" in problem.cause


def test_elasticjob_reporting_is_optional_unless_also_declared():
    def is_reporting_optional(**arguments):
        return merge_sources(registry=[build_elasticjob_definition()], **arguments)[0]["sync"].is_reporting_optional

    assert is_reporting_optional(entries=[{"name": "sync", "grace": "1m"}])
    assert not is_reporting_optional(entries=[HOURLY])
    assert not is_reporting_optional(app=[HOURLY])


def test_disabled_shard_stays_disabled_after_rename():
    definition = JobDefinition(HOURLY | {"shards": 2}, disabled_shards=(1,))
    jobs, _ = merge_sources(entries=[{"name": "sync", "shards": "0=A,1=B"}], a=[definition])
    assert jobs["sync"].monitored_shards == ("0=A",)


def test_declaration_without_schedule_creates_no_job():
    assert merge_sources(app=[{"name": "sync", "shards": ["eu"]}]) == ({}, [])


def test_declaration_without_schedule_extends_existing_job():
    declarations = [{"name": "sync", "shards": ["eu"], "timeout": 5}]
    for other_source in ({"host": [HOURLY]}, {"entries": [HOURLY]}):
        jobs, problems = merge_sources(app=declarations, **other_source)
        assert (jobs["sync"].shards, jobs["sync"].timeout, problems) == (("eu",), 5, [])


def test_invalid_definition_does_not_affect_other_jobs():
    invalid_settings = [HOURLY | {"name": "a", "cron": "61 * * * *"}, HOURLY | {"name": "b", "shards": ["{"]}]
    jobs, problems = merge_sources(app=[*invalid_settings, HOURLY])
    assert jobs.keys() == {"sync"}
    assert [problem.job_name for problem in problems] == ["a", "b"]


def test_invalid_definition_keeps_config_job_monitored():
    jobs, [problem] = merge_sources(entries=[{"name": "sync", "every": 60}], app=[HOURLY | {"timezone": 7}])
    assert (jobs["sync"].source, problem.is_unmonitored) == ("config", False)


@pytest.mark.parametrize("invalid_settings", [{"novel": 1}, {"grace": "soon"}, {"disabled": []}, {"labels": 7}])
def test_invalid_optional_key_is_reported_and_ignored(invalid_settings):
    for declarations in (
        [HOURLY | {"timeout": 5} | invalid_settings],
        [HOURLY, {"name": "sync", "timeout": 5} | invalid_settings],
    ):
        jobs, [problem] = merge_sources(defaults={"grace": "7"}, app=declarations)
        assert (jobs["sync"].grace, jobs["sync"].timeout, jobs["sync"].disabled) == (7, 5, False)
        assert (problem.cause.partition(":")[0], problem.is_unmonitored) == (*invalid_settings, False)


def test_config_override_resolves_invalid_key():
    entries = [{"name": "sync", "grace": "9"}]
    assert merge_sources(entries=entries, app=[HOURLY | {"grace": "soon"}])[1] == []


@pytest.mark.parametrize(
    "overrides",
    [
        {"name": "other", "cron": "never"},
        {"name": "other", "timezone": "Mars"},
        {"name": "other", "shards": None},
        {"name": "{"},
        {"name": "sync:eu"},
        {"shards": ["us"], "dialect": "novel"},
        {"cron": "@daily"},
    ],
)
def test_problem_flags_unmonitored_job_or_shard(overrides):
    _, [problem] = merge_sources(a=[HOURLY | {"shards": ["eu"]}], b=[HOURLY | overrides])
    assert problem.is_unmonitored


def test_differing_runbook_url_is_conflict():
    _, [problem] = merge_sources(a=[HOURLY], b=[HOURLY | {"runbook_url": "https://wiki.example/sync"}])
    assert ("runbook_url" in problem.cause, problem.is_unmonitored) == (True, False)


def test_invalid_key_keeps_previous_value_while_others_update():
    def register_job(previous_set, **settings):
        scan_result = ScanResult("app")
        scan_result.add_definition("line 1", HOURLY | settings)
        return scan_result.build_definition_set().merge_last_valid(previous_set)

    definition_set = register_job(register_job(None, grace="1h"), grace="2 moons", cron="5 * * * *")
    jobs, [problem] = DefinitionMerger({}, {}, {}).merge_definitions({"app": definition_set})
    assert (jobs["sync"].grace, jobs["sync"].schedule.expression) == (3600, "5 * * * *")
    assert problem.cause.startswith("line 1: grace:")


def test_config_job_suppresses_source_problem():
    definition_sets = {"host": DefinitionSet(problems=(DefinitionProblem("host", "sync", "its shard is unknown"),))}
    merger = DefinitionMerger({}, {"sync": HOURLY}, {"sync": build_job(HOURLY)})
    assert merger.merge_definitions(definition_sets)[1] == []


def test_discovered_job_with_key_collision_is_dropped():
    jobs, [problem] = merge_sources(entries=[HOURLY | {"name": "a:eu"}], app=[HOURLY | {"name": "a", "shards": ["eu"]}])
    assert jobs.keys() == {"a:eu"}
    assert "JobDownException:a:eu" in problem.cause


def test_shard_limit_rejects_large_jobs_and_keeps_small_ones():
    accepted_count = MAX_SHARDS // MAX_SHARDS_PER_JOB
    large_jobs = [HOURLY | {"name": f"big{index:03}", "shards": MAX_SHARDS_PER_JOB - 1} for index in range(200)]
    jobs, problems = merge_sources(app=[*large_jobs, HOURLY])
    assert (len(jobs), len(problems)) == (accepted_count + 1, 200 - accepted_count)
    assert "limit of 500,000 shards for all jobs" in problems[0].cause


@pytest.mark.parametrize(("entries", "grace"), [([], 670), ([{"name": "sync", "grace": 5}], 5)])
def test_max_start_delay_extends_grace_unless_configured(entries, grace):
    hosts = {
        f"h{index}": [JobDefinition(HOURLY | {"shards": [f"h{index}"]}, max_start_delay=index)] for index in (9, 70)
    }
    jobs, problems = merge_sources({"grace": "10m"}, entries, **hosts)
    assert (jobs["sync"].grace, problems) == (grace, [])


def test_invalid_schedule_is_unmonitored_without_previous_value():
    scan_result = ScanResult("app")
    scan_result.add_definition("line 1", HOURLY | {"shards": ["eu"]})
    scan_result.add_definition("line 2", HOURLY | {"shards": ["us"], "cron": "never"})
    previous_set = DefinitionSet((JobDefinition(HOURLY | {"shards": ["us"]}),))
    for definition_set, is_unmonitored in (
        (scan_result.build_definition_set(), True),
        (scan_result.build_definition_set().merge_last_valid(previous_set), False),
    ):
        _, [problem] = DefinitionMerger({}, {}, {}).merge_definitions({"app": definition_set})
        assert problem.is_unmonitored is is_unmonitored
