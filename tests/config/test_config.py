import codecs
import resource
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobwatch_exporter.config.loader import ConfigError, load_config
from jobwatch_exporter.config.models.root import MainFileModel
from tests.support.helpers import run_jobwatch

VALID_CONFIG = """\
defaults:
  grace: 5m
  labels: {env: prod}
jobs:
  - name: 订单同步
    cron: "0 0/5 * * * ?"
    timezone: Asia/Shanghai
    shards: "0=北京,1=Shanghai"
  - name: backup
    cron: 30 2 * * *
    timeout: 1h30m
    grace: 90
    failure_threshold: 2
    labels: {team: storage}
  - name: poller
    every: 500ms
    disabled: true
"""


@pytest.fixture
def load_text(write_config):
    return lambda text, **environment: load_config(write_config(text), environment)


@pytest.fixture
def get_errors(load_text, tmp_path):
    def collect_errors(text, **environment):
        with pytest.raises(ConfigError) as exc_info:
            load_text(text, **environment)
        return str(exc_info.value).replace(f"{tmp_path}/", "").splitlines()

    return collect_errors


def test_job_keys_are_parsed_with_defaults(load_text):
    sync, backup, poller = load_text(VALID_CONFIG).jobs.values()
    assert (sync.name, sync.shards, sync.grace) == ("订单同步", ("0=北京", "1=Shanghai"), 300)
    assert (sync.schedule.dialect, sync.schedule.timezone) == ("quartz", "Asia/Shanghai")
    assert (backup.timeout, backup.grace, backup.failure_threshold) == (5400, 90, 2)
    assert backup.labels == (("env", "prod"), ("team", "storage"))
    assert (poller.schedule.period, poller.monitored_shards) == (0.5, ())


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + VALID_CONFIG.encode(),
        VALID_CONFIG.replace("\n", "\r\n").encode(),
        VALID_CONFIG.encode("utf-16"),
        f"---\n{VALID_CONFIG}...\n".encode(),
        f"{VALID_CONFIG}---\n".encode(),
        VALID_CONFIG.replace("\n", "  \n").rstrip().encode(),
        VALID_CONFIG.replace("0=北京,1=Shanghai", "0 = 北京, 1=Shanghai,").encode(),
    ],
    ids=["bom", "crlf", "utf-16", "markers", "last-marker", "trailing-spaces", "loose-shards"],
)
def test_encoding_and_whitespace_variants_load_identically(load_text, content):
    assert load_text(content).jobs == load_text(VALID_CONFIG).jobs


@pytest.mark.parametrize(
    ("shards_yaml", "expected_shards"),
    [
        ("3", ("0", "1", "2")),
        ("1", ("",)),
        ("0=only", ("",)),
        ("[no, 01, on, 1.10, 12:30]", ("no", "01", "on", "1.10", "12:30")),
        ("[eu]", ("eu",)),
        ("0=A, 1=B,", ("0=A", "1=B")),
    ],
)
def test_shard_names_are_not_coerced(load_text, shards_yaml, expected_shards):
    assert load_text(f"jobs:\n- name: a\n  every: 1m\n  shards: {shards_yaml}").jobs["a"].shards == expected_shards


def test_all_errors_are_reported_with_file_line_and_job(get_errors):
    actual = get_errors(
        """\
jobs:
  - name: a
    cron: "61 * * * *"
    timezone: Mars/Olympus
    grace: soon
    timout: 1h
  - name: b
    every: 1m
    every: 2m
    labels: {job: x}
    shards: 2
  - name: "b:1"
    every: 1m
  - name: a
    every: 1m
  - every: 1m
"""
    )
    expected = [
        "config.yaml:3: job 'a': cron: ",
        "config.yaml:4: job 'a': timezone: ",
        "config.yaml:5: job 'a': grace: 'soon' is not a duration",
        "config.yaml:6: job 'a': unknown key 'timout'; did you mean timeout?",
        "config.yaml:9: job 'b': duplicate key 'every'; first on line 8",
        "config.yaml:10: job 'b': labels: the label 'job' is reserved",
        "config.yaml:12: job 'b:1': shares the Redis key JobDownException:b:1 with job 'b' on",
        "config.yaml:14: job 'a': name: the job on line 2 has the same name",
        "config.yaml:16: job 5: name: this key is required",
    ]
    assert [line[: len(prefix)] for line, prefix in zip(actual, expected, strict=True)] == expected


def test_invalid_field_does_not_hide_cross_field_errors(get_errors):
    text = """\
redis: {cluster: true, sentinel: {master: m, nodes: a}, ulr: x}
discovery:
  kubernetes:
    - {context: prod, selector: []}
    - {}
pipelines:
  - {name: p, database: "sqlite://", query: ""}
  - name: p
    database: sqlite://
    query: q
    resend:
      max_attempts: 0
"""
    assert sorted(get_errors(text)) == [
        "config.yaml:11: pipeline 'p': resend: message: this key is required",
        "config.yaml:11: pipeline 'p': resend: set exactly one of kafka, redis_stream and sql",
        "config.yaml:12: pipeline 'p': resend: max_attempts: '0' is not a whole number from 1 to 999999999",
        "config.yaml:1: redis: sentinel: set either cluster or sentinel, not both",
        "config.yaml:1: redis: unknown key 'ulr'; did you mean url?",
        "config.yaml:4: kubernetes source 1: context: give the kubeconfig that defines this context",
        "config.yaml:4: kubernetes source 1: selector: expected text as for kubectl --selector, "
        'such as "team=shop,tier!=test"',
        "config.yaml:5: kubernetes source 2: kubernetes:* is listed twice",
        "config.yaml:7: pipeline 'p': query: the statement is empty",
        "config.yaml:8: pipeline 'p': name: another pipeline has this name",
    ]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("cron: */5 * * * *", "needs quotes"),
        ("cron: * * * * *", "needs quotes"),
        ("cron: @daily", "needs quotes"),
        ("cron: 0 0 9 ? * 2", "dialect"),
        ("dialect: jenkins", "must be one of unix, quartz, spring"),
        ("every: 0s", "longer than zero"),
        ("timeout:", "has no value"),
        ("disabled: maybe", "neither true nor false"),
        ("failure_threshold: 0", "whole number"),
        ("shards: eu,us", "a list such as [eu, us]"),
        ("shards: 0=A，1=B", "plain comma"),
        ("shards: [a, a]", "given twice"),
        ("shards: []", "empty"),
        ('shards: ["a{b}", c]', "may not contain '{'"),
        ('shards: ["a\\nb", c]', "may not contain '\\n'"),
        (f"shards: [{'x' * 201}]", "longer than 200"),
        ("shards: 100001", "at most 100,000"),
        ("labels: {team-name: x}", "not a label name"),
        ("labels: {__name__: x}", "reserved"),
        ("labels: {a: x, a: y}", "labels: duplicate key 'a'"),
        ("grace: ${UNSET}", "UNSET is not set"),
    ],
)
def test_invalid_job_setting_reports_line_and_message(get_errors, line, expected_message):
    [error] = get_errors(f"jobs:\n  - name: a\n    {line}\n")
    assert error.startswith("config.yaml:3: ")
    assert expected_message in error


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("# nothing\n", "config.yaml:1: the file is empty"),
        ("jobs:\n\t- name: a", "config.yaml:2: this line is indented with a tab; YAML requires spaces"),
        ("jobs: []\n---\njobs: []", "config.yaml:3: a second YAML document"),
        ("jobs:\n  name: a", "config.yaml:1: jobs: expected a list"),
        ("jobs:\n  - name: 订单".encode("gbk"), "save the file as UTF-8"),
        ("defaults: {cron: '@daily'}", "config.yaml:1: defaults: unknown key 'cron'"),
        ("ping: {key: ''}", "config.yaml:1: ping: key: must be 1 to 200"),
    ],
)
def test_malformed_file_is_rejected(get_errors, text, expected_message):
    assert expected_message in get_errors(text)[0]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ("every: 1m, dialect: jenkins", "dialect: must be one of"),
        ("every: 1m, cron: '@daily'", "every: give either cron or every"),
        ("fixed_delay: 1m, cron: '@daily'", "fixed_delay: give either cron or fixed_delay"),
        ("fixed_delay: 1m, every: 1m", "fixed_delay: give either every or fixed_delay"),
        ("cron: '@daily', timezone: Mars/Olympus", "timezone: unknown time zone"),
    ],
)
def test_conflict_is_reported_when_schedule_can_be_built(get_errors, settings, expected_message):
    [error] = get_errors(f"jobs: [{{name: a, {settings}}}]")
    assert expected_message in error


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("jobs: [{every: 1m, skip_dates: [holidays]}]", "'holidays'"),
        ("ping: {key:hunter2}", "a key needs a colon and a space before its value"),
        ("jobs: [{name: a, every: 1m, labels: {team: x, zone: [1]}}]", "labels: 'zone': expected a single value"),
    ],
)
def test_error_names_its_cause(load_text, text, expected_message):
    with pytest.raises(ConfigError, match=expected_message) as error:
        load_text(text)
    assert "hunter2" not in str(error.value)


def test_yaml_anchors_and_merge_keys_share_settings(load_text):
    jobs = load_text("jobs:\n- &a {name: a, every: 1m, grace: 1h}\n- {<<: *a, name: b, grace: 2}").jobs
    assert (jobs["b"].schedule.period, jobs["b"].grace, jobs["a"].grace) == (60, 2, 3600)


def test_environment_variable_is_expanded_as_literal_text(load_text):
    text = "jobs: [{name: a, every: 1m, labels: {x: '${A}', y: '$${A}'}}]"
    assert load_text(text, A="b: [${C}").jobs["a"].labels == (("x", "b: [${C}"), ("y", "${A}"))


def test_redis_url_defaults_to_environment_variable(load_text):
    assert str(load_text("jobs: []", JOBWATCH_REDIS_URL="redis://db:1/2").redis) == "db:1"
    assert str(load_text("redis: {url: 'redis://own'}", JOBWATCH_REDIS_URL="x").redis) == "own:6379"


@pytest.mark.parametrize(
    "text",
    [
        "redis: {url: 'redis://:hunter2/x@host'}",
        "redis: {url: 'redis://host:hunter2'}",
        "redis: {url: 'redis://host?hunter2=1'}",
        "redis: {url:redis://:hunter2@host}",
        "redis:\n  url: 'redis://:hunter2@host",
        "ping: {key: hunter2/}",
        "ping: {key:hunter2}",
        "ping: {key:hunter2, key:hunter2}",
        "redis: hunter2",
        "discovery: {elasticjob: hunter2}",
    ],
)
def test_error_messages_and_tracebacks_omit_secrets(load_text, text):
    with pytest.raises(ConfigError) as exc_info:
        load_text(text)
    assert "hunter2" not in "".join(traceback.format_exception(exc_info.value))


def test_config_repr_omits_secrets(load_text):
    assert "hunter2" not in repr(load_text("redis: {url: 'redis://:hunter2@h'}\nping: {key: hunter2}"))


BILLION_LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{index}: &a{index} [{f'*a{index - 1},' * 50}]\n" for index in range(1, 9)
)
ALIAS_CHAIN = "a0: &a0 [x]\n" + "".join(f"a{index}: &a{index} [*a{index - 1}]\n" for index in range(1, 2000))
MANY_SHARDS = "jobs:\n" + "".join(f"- {{name: j{index}, every: 1, shards: 100000}}\n" for index in range(999))
LONG_ALIAS = f"defaults: {{labels: &l {{a: {'x' * 999_999}}}}}\njobs: [{'*l,' * 99_999}]"


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (BILLION_LAUGHS, "counting aliases in full"),
        (LONG_ALIAS, "counting aliases in full"),
        (ALIAS_CHAIN, "nested more than 20"),
        ("jobs: " + "[" * 100_000, "nest"),
        ("jobs: [" + "{x: 1}," * 50_000 + "]", "stopped after 1000 errors"),
        ("".join(f"k{index}: 1\n" for index in range(200_000)), "stopped after 1000 errors"),
        ("calendars:\n" + "".join(f" c{index}: x\n" for index in range(200_000)), "stopped after 1000 errors"),
        ("jobs: &a [*a]", "no such anchor"),
        ("#" * (33 << 20), "larger than 32 MiB"),
        (MANY_SHARDS, "more than 500,000 shards"),
    ],
    ids=["aliases", "long-alias", "alias-depth", "depth", "errors", "keys", "calendars", "cycle", "size", "shards"],
)
def test_oversized_input_is_rejected_within_resource_limits(write_config, text, expected_message):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    result = run_jobwatch("check", "--config", write_config(text), preexec_fn=set_resource_limits)
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert "Traceback" not in result.stderr


CONFIG_KEYS = st.sampled_from(
    [
        *sorted(MainFileModel.get_keys() - {"include"}),
        "name",
        "cron",
        "every",
        "shards",
        "labels",
        "sentinel",
        "nodes",
        "1",
    ]
)
CONFIG_VALUES = st.recursive(
    CONFIG_KEYS | st.text(max_size=8) | st.none(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(CONFIG_KEYS, children, max_size=4),
    max_leaves=10,
)


@given(st.dictionaries(CONFIG_KEYS, CONFIG_VALUES, max_size=3).map(repr) | st.binary(max_size=30))
def test_arbitrary_content_loads_or_raises_config_error(write_config, content):
    path = write_config(content)
    try:
        assert load_config(path, {}).redis.nodes
    except ConfigError as error:
        assert all(line.startswith(f"{path}:") for line in str(error).split("\n"))
