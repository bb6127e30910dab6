"""Included files, calendars, ping key rotation, and secrets that a command does not use."""

from datetime import date

import pytest

from jobwatch_exporter.config.loader import ConfigError, load_config
from jobwatch_exporter.model.skip_dates import parse_skip_dates
from tests.support.helpers import fetch_url, run_jobwatch


@pytest.fixture
def load_files(tmp_path, write_config):
    def write_and_load(main_config, **files):
        (tmp_path / "teams").mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / f"teams/{name}.yaml").write_text(text)
        return load_config(write_config(main_config))

    return write_and_load


def test_included_file_defaults_override_main_defaults(load_files):
    config = load_files(
        "include: [teams/*.yaml, teams/a.yaml, '*.yaml']\n"
        "defaults: {grace: 1m, labels: {env: prod}}\njobs: [{name: main, every: 1h}]",
        a="defaults: {grace: 2m, labels: {team: a}}\njobs: [{name: a, every: 1h, skip_dates: off}]",
        b="calendars: {off: [2027-05-01]}\njobs: [{name: b, every: 1h}]\n"
        "pipelines: [{name: p, database: 'sqlite://', query: SELECT 1}]",
    )
    assert {name: (job.grace, dict(job.labels)) for name, job in config.jobs.items()} == {
        "main": (60, {"env": "prod"}),
        "a": (120, {"env": "prod", "team": "a"}),
        "b": (60, {"env": "prod"}),
    }
    assert [pipeline.name for pipeline in config.pipelines] == ["p"]


def test_included_defaults_do_not_override_source_settings(client, load_files, engine_factory, tmp_path):
    crontab = "0 3 * * * jobwatch run found -- true\n"
    run_jobwatch("register", "--source=s", "--timezone=Asia/Tokyo", "--crontab=-", input=crontab)
    load_files("include: teams/*", a="defaults: {timezone: UTC, grace: 9}\njobs: [{name: found}]")
    [shard_view] = engine_factory("include: teams/*").read_snapshot().shard_views
    assert (shard_view.job.schedule.timezone, shard_view.job.grace) == ("Asia/Tokyo", 9)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("jobs:\n- {name: a, every: soon}", r"teams/a.yaml:2: job 'a': every: 'soon' is not"),
        (
            "jobs:\n- {name: main, every: 1h}",
            r"a.yaml:2: .* on line 2 of .*config.yaml has the same",
        ),
        ("jobs:\n- {name: 'main:0', every: 1h}", r"a.yaml:2: .* shares the Redis key"),
        ("redis: {url: x}", r"a.yaml:1: unknown key 'redis'"),
        ("include: b.yaml", r"a.yaml:1: unknown key 'include'"),
        ("jobs: [", r"config.yaml:1: include: .*a.yaml:\d: not valid YAML"),
        ("", r"a.yaml:1: the file is empty"),
        ("jobs: [{name: a, every: 1h, skip_dates: [feast]}]", "no calendar is called 'feast'"),
        ("calendars: {c: [2027-02-30]}", r"a.yaml:1: calendars: c: '2027-02-30' is not a valid date"),
        ("calendars: {c: [01/02/2027]}", "is not a date such as 2027-12-24"),
        ("calendars: {c: [2027-02-03..2027-02-01]}", "ends before it begins"),
    ],
)
def test_error_in_included_file_reports_its_path(load_files, text, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        load_files("include: teams/*.yaml\njobs: [{name: main, every: 1h, shards: 2}]", a=text)


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [("teams/x.yaml", "No such file"), ("taems/*.yaml", "the directory .*taems does not exist")],
)
def test_missing_include_file_or_directory_is_rejected(load_files, pattern, expected_message):
    with pytest.raises(ConfigError, match=rf"config.yaml:1: include: .*{expected_message}"):
        load_files(f"include: [{pattern}]")
    assert load_files("include: teams/*.yaml").jobs == {}


@pytest.mark.parametrize(
    ("pattern", "expected_message"),
    [
        ("teams/*.yml", r"does not match .*teams/a.yaml; rename it, or include teams/\*.yaml too"),
        ("teams/*.{yaml,yml}", "write several patterns as a list"),
        ("teams/*.yaml, b.yaml", "write several patterns as a list"),
        ("teams/", r"is a directory; write teams/\*.yaml"),
    ],
)
def test_include_pattern_that_skips_files_is_rejected(load_files, pattern, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        load_files(f"include: {pattern}", a="jobs: [{name: a, every: 1h}]")
    assert list(load_files("include: [teams/*.yml, teams/*.yaml]").jobs) == ["a"]


@pytest.mark.parametrize(
    "value",
    [
        ["2027-01-01", "2027-12-24..2027-12-31", "bank"],
        [date(2027, 1, 1), "2027-12-24 to 2027-12-31", " bank "],
        "2027-1-1, 2027-12-24/2027-12-31,bank,",
    ],
)
def test_skip_dates_accepts_multiple_formats(value):
    assert parse_skip_dates(value) == ("2027-01-01", "2027-12-24..2027-12-31", "bank")


def test_discovered_job_with_unknown_calendar_reports_problem(client, engine_factory):
    crontab = "0 3 * * * jobwatch run j --set skip_dates=feast,2027-05-01 -- true\n"
    run_jobwatch("register", "--source=s", "--crontab=-", input=crontab)
    snapshot = engine_factory("jobs: []").read_snapshot()
    assert snapshot.shard_views[0].job.skip_dates == ("2027-05-01",)
    assert "no calendar is called 'feast'" in snapshot.catalogue.problems[0].cause


def test_all_ping_keys_are_accepted_during_rotation(client, exporter_factory):
    exporter = exporter_factory("ping: {key: [old, new]}\njobs: [{name: j, every: 1h}]")
    status_codes = [fetch_url(f"http://{exporter.address}/ping/{key}/j")[0] for key in ("old", "new", "o")]
    assert status_codes == [200, 200, 404]


CONFIG_WITH_UNSET_SECRETS = """
ping: {key: "${UNSET_PING}"}
jobs: [{name: j, every: 1h}]
pipelines: [{name: p, database: "sqlite:///${UNSET_DATABASE}", query: SELECT 1}]
"""


@pytest.mark.parametrize(
    ("command", "required_variables"),
    [
        ("status", []),
        ("ack j", []),
        ("sources", []),
        ("tasks", []),
        ("serve", ["UNSET_PING"]),
        ("supervise --once", ["UNSET_DATABASE"]),
        ("check", ["UNSET_DATABASE"]),
    ],
)
def test_command_requires_only_secrets_it_uses(client, write_config, command, required_variables):
    result = run_jobwatch(*command.split(), "--config", write_config(CONFIG_WITH_UNSET_SECRETS))
    assert [name for name in ("UNSET_PING", "UNSET_DATABASE") if name in result.stderr] == required_variables
    assert result.stdout or required_variables or "no poll has succeeded" in result.stderr


def test_status_without_ping_key_applies_ping_grace(client, write_config):
    result = run_jobwatch("status", "--json", "--config", write_config(CONFIG_WITH_UNSET_SECRETS))
    assert '"grace_seconds": 3780' in result.stdout
