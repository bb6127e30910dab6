"""Job definitions, problems and warnings from scanning a crontab."""

import shlex
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobwatch_exporter.discovery.merge import DefinitionMerger
from jobwatch_exporter.instrumentation.crontab.installed_cron import CronFeatures
from jobwatch_exporter.instrumentation.crontab.parser import MAX_CRONTAB_BYTES, MAX_LINE_LENGTH
from jobwatch_exporter.instrumentation.crontab.scanner import HostInfo, scan_crontab
from jobwatch_exporter.model.scan_result import SourceError
from jobwatch_exporter.storage.job_definitions import encode_definition_set
from jobwatch_exporter.storage.redis_url import parse_redis_url

HOST_INFO = HostInfo("db1.example.test", "Europe/Berlin")


def scan_text(text, host_info=HOST_INFO):
    return scan_crontab("host", text if isinstance(text, bytes) else text.encode(), host_info)


def scan_jobs(text, host_info=HOST_INFO):
    jobs, problems = DefinitionMerger({}, {}, {}).merge_definitions(
        {"host": scan_text(text, host_info).build_definition_set()}
    )
    assert problems == []
    return jobs


@pytest.mark.parametrize(
    "command",
    [
        "jobwatch run backup -- tar",
        "root jobwatch run backup -- tar",
        "jobwatch jobwatch run backup -- tar",
        "/opt/venv/bin/jobwatch run 'backup' -- tar --shard other",
        '"$HOME"/bin/jobwatch run backup -- tar',
        "cd /srv && flock -n /run/l nice -n 5 env A=b jobwatch run backup -- tar >/dev/null 2>&1",
        "test -x /bin/tar && (jobwatch run backup -- tar|logger)",
        "test -f /run/up-to-date && flock /run/logger jobwatch run backup -- tar",
        "python3 -m jobwatch_exporter run backup -- tar",
        "bash -lc 'cd /srv; jobwatch run backup -- tar'",
        'flock /run/l -c "jobwatch run backup -- tar"',
        r"jobwatch run backup -- tar -f $(date +\%F).tar",
        "jobwatch run backup -- mail me%jobwatch run input -- x",
        "jobwatch run backup -- tar # jobwatch run comment -- x",
        "sleep $((RANDOM / (3 + 4))); jobwatch run back\\up 2>&1 -- tar",
    ],
)
def test_scan_finds_job_in_any_command_form(command):
    [job] = scan_jobs(f"30 2 * * *\t{command}").values()
    assert (job.name, job.schedule.expression, job.shards) == ("backup", "30 2 * * *", ("",))


@pytest.mark.parametrize(
    ("arguments", "shard"),
    [
        ("backup --shard eu", "eu"),
        ("--shard=eu backup", "eu"),
        ("backup --shard 0=Beijing", "0=Beijing"),
        ('backup --shard "$(hostname)"', "db1.example.test"),
        ("backup --shard $(hostname -s)", "db1"),
        ("backup --shard `/bin/hostname  -s`-a", "db1-a"),
        ("backup --shard $HOSTNAME", "db1.example.test"),
        ('backup --shard "${REGION}/1"', "eu west/1"),
        ('backup --shard ""', ""),
        ("$BOTH", "us"),
    ],
)
def test_shard_matches_shell_expansion(arguments, shard):
    variables = "SHELL=/bin/bash\nREGION = 'eu west'\nBOTH=backup --shard us\n"
    jobs = scan_jobs(f"{variables}@daily jobwatch run {arguments} -- tar")
    assert jobs["backup"].shards == (shard,)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("61 * * * * jobwatch run a -- x", "bad minute '61'"),
        ("30~0 * * * * jobwatch run a -- x", "must not exceed its end"),
        ("0 0 2 * * * jobwatch run a -- x", "more than five time fields"),
        ("0 2 * jobwatch run a -- x", "expected five time fields"),
        ("0\xa02\xa0*\xa0*\xa0*\xa0jobwatch run a -- x", "does not accept '\\xa0' as a field separator"),
        ("@daily jobwatch run a x", "expected jobwatch run NAME"),
        ("@daily jobwatch run a --", "expected jobwatch run NAME"),
        ("@daily jobwatch run a{1} -- x", "may not contain '{'"),
        ("@daily jobwatch run $UNSET -- x", "name is known only at run time"),
        ("@daily jobwatch run a --shard $HOSTNAME -- x", "shard is known only"),
        ("@daily jobwatch run a --shard '$(hostname)' -- x", "shard is known only"),
        ("@daily S=new; jobwatch run a --shard $S -- x", "shard is known only"),
        ("@daily for S in 1 2; do jobwatch run a --shard $S -- x; done", "shard is known only"),
        (r'@daily [ "$(date +\%u)" = 1 ] && jobwatch run a -- x', "a date test"),
        ("@daily jobwatch run a -- " + "x" * MAX_LINE_LENGTH, "longer than 4096"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_line_is_reported_and_isolated(line, cause):
    scan_result = scan_text(f"S=old\n{line}\n@daily jobwatch run good -- x\n")
    [problem] = scan_result.problems
    assert problem.cause.startswith("line 2: ")
    assert cause in problem.cause
    assert scan_result.build_definition_set().job_names == {"good"}


@pytest.mark.parametrize(
    ("line", "expected_reason"),
    [
        ("@daily tar", "does not use `jobwatch run`"),
        ("@daily echo jobwatch run a -- x", "does not use `jobwatch run`"),
        ("@daily jobwatch register --source a --crontab -", "does not use `jobwatch run`"),
        ("no crontab for root", "expected five time fields"),
    ],
)
def test_unmonitored_line_is_listed_with_reason(line, expected_reason):
    scan_result = scan_text(f"# a comment\n\nMAILTO=me\n{line}")
    [(location, reason)] = scan_result.unmonitored_entries
    assert (location, scan_result.definitions, scan_result.problems) == ("line 4", [], [])
    assert expected_reason in reason


@pytest.mark.parametrize(
    ("time_fields", "expected_reason"), [("@reboot", "@reboot has no schedule"), ("0 0 31 2 *", "date does not exist")]
)
def test_line_without_fire_times_defines_on_demand_job(time_fields, expected_reason):
    scan_result = scan_text(f"{time_fields} sleep $RANDOM; jobwatch run a --shard b -- x")
    [definition], [(_, reason)] = scan_result.definitions, scan_result.unmonitored_entries
    assert (definition.settings, definition.is_on_demand) == ({"name": "a"}, True)
    assert (expected_reason in reason, scan_result.problems) == (True, [])


def test_scan_executes_no_commands(tmp_path):
    touch_command = f"touch {tmp_path}/ran"
    scan_result = scan_text(
        f"A=$({touch_command})\n@daily {touch_command}; jobwatch run `{touch_command}` --shard $({touch_command}) -- x"
    )
    assert len(scan_result.problems) == 1
    assert list(tmp_path.iterdir()) == []


def test_scan_result_omits_command_text():
    scan_result = scan_text("@daily mysql -phunter2\n61 * * * * jobwatch run a -- mysql -phunter2")
    assert len(scan_result.problems) == len(scan_result.unmonitored_entries) == 1
    assert "hunter2" not in repr(scan_result)


def test_job_on_multiple_lines_merges_schedules():
    jobs = scan_jobs("0 9 * * 1-5 jobwatch run a -- x\n0 12 * * 6 jobwatch run a -- y")
    assert jobs["a"].schedule.expression == "0 12 * * 6; 0 9 * * 1-5"


def test_lines_with_different_shards_merge_into_one_job():
    jobs = scan_jobs("".join(f"@hourly jobwatch run a --shard {index}=x -- x\n" for index in range(3)))
    assert jobs["a"].shards == ("0=x", "1=x", "2=x")


def test_scan_finds_multiple_jobs_on_one_line():
    assert scan_jobs("@daily jobwatch run a -- x; jobwatch run b -- y").keys() == {"a", "b"}


CRON_TZ_CRONTAB = """
TZ=Asia/Tokyo
@daily jobwatch run before -- x
CRON_TZ="Asia/Shanghai"
@daily jobwatch run under -- x
CRON_TZ=
@daily jobwatch run after -- x
"""


def test_cron_tz_applies_to_later_lines_and_tz_is_ignored():
    timezones = {name: job.schedule.timezone for name, job in scan_jobs(CRON_TZ_CRONTAB).items()}
    assert timezones == {"before": "Europe/Berlin", "under": "Asia/Shanghai", "after": "Europe/Berlin"}


def test_cron_tz_emits_debian_warning():
    [warning] = scan_text(CRON_TZ_CRONTAB).warnings
    assert warning.startswith("line 4")
    assert "--ignore-cron-tz" in warning


def test_cron_tz_is_ignored_without_host_support():
    jobs = scan_jobs(CRON_TZ_CRONTAB, HOST_INFO._replace(cron_features=CronFeatures(has_cron_tz=False)))
    assert jobs["under"].schedule.timezone == "Europe/Berlin"


def test_different_redis_url_emits_warning():
    host_info = HOST_INFO._replace(redis=parse_redis_url("redis://local"))
    assert scan_text("JOBWATCH_REDIS_URL=redis://local", host_info).warnings == []
    [warning] = scan_text("JOBWATCH_REDIS_URL=redis://:hunter2@remote", host_info).warnings
    assert "register with the same URL" in warning
    assert "hunter2" not in warning


def test_invalid_cron_tz_is_rejected():
    scan_result = scan_text("CRON_TZ=Asia/Beijing\n@daily jobwatch run a -- x")
    assert scan_result.definitions == []
    assert "CRON_TZ: 'Asia/Beijing'" in scan_result.problems[0].cause


def test_scan_accepts_bom_crlf_and_non_utf8_comment():
    content = "\ufeff@daily jobwatch run 备份 -- x\r\n".encode() + "# 备份\r\n".encode("gbk")
    assert scan_jobs(content).keys() == {"备份"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b" \n", "empty"), ("@daily x".encode("utf-16"), "UTF-8"), (b"#" * (MAX_CRONTAB_BYTES + 1), "4 MiB")],
    ids=["empty", "utf-16", "too-large"],
)
def test_invalid_crontab_content_raises_source_error(content, cause):
    with pytest.raises(SourceError, match=cause):
        scan_text(content)


@pytest.mark.parametrize("fragment", ["$(", '"$(', "${", '"', "`", "\\", "1>", "a=", 'sh -c "$A";'])
def test_unterminated_syntax_is_scanned_within_time_limit(fragment):
    repeated_text = fragment * (4000 // len(fragment))
    start_time = time.process_time()
    assert scan_text(f"A={repeated_text}\n@daily {repeated_text}").definitions == []
    assert time.process_time() - start_time < 2


CRONTAB_FRAGMENTS = ["@daily ", "1 2 * * * ", "jobwatch run ", "a ", "--shard ", "-- ", "sh -c ", "A=", "$A"]
CRONTAB_FRAGMENTS += [*"'\"`\\%#;&|()<>{}$\n \udcff", "$(hostname)", "CRON_TZ="]


@settings(max_examples=300)
@given(st.binary() | st.lists(st.sampled_from(CRONTAB_FRAGMENTS), max_size=20).map("".join))
def test_arbitrary_content_is_encodable_or_raises_source_error(content):
    if isinstance(content, str):
        content = f"@daily jobwatch run {content} -- x".encode(errors="surrogateescape")
    try:
        definition_set = scan_text(content).build_definition_set()
    except SourceError as error:
        assert str(error).startswith("the crontab")
    else:
        jobs, _ = DefinitionMerger({}, {}, {}).merge_definitions({"host": definition_set})
        assert jobs.keys() <= definition_set.job_names
        assert encode_definition_set(definition_set)


name_strategy = st.text(
    st.characters(categories=["L", "N", "P", "S"], exclude_characters="{}$`\\") | st.just(" "),
    min_size=1,
    max_size=20,
).filter(lambda name: name == name.strip() and not name.startswith("-"))


@given(name_strategy, name_strategy)
def test_name_and_shard_round_trip_through_quoting(name, shard):
    command = shlex.join(["jobwatch", "run", name, "--shard", shard, "--", "x"])
    [job] = scan_jobs("@daily " + command.replace("%", "\\%")).values()
    assert (job.name, job.shards) == (name, (shard,))
