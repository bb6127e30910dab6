"""What `register` and `wrap` make of the installed cron, the machine's zone, supercronic and anacron."""

import os

import pytest

from jobwatch_exporter.instrumentation.crontab.installed_cron import CronFeatures
from jobwatch_exporter.instrumentation.crontab.parser import parse_crontab
from jobwatch_exporter.instrumentation.crontab.scanner import HostInfo, scan_crontab
from jobwatch_exporter.model.scan_result import SourceError
from tests.support.helpers import run_jobwatch

CRON_TZ_CRONTAB = "CRON_TZ=Pacific/Chatham\n0 2 * * * jobwatch run backup -- true\n"


def register_crontab(tmp_path, text, *options, **variables):
    (tmp_path / "crontab").write_text(text)
    arguments = "register", "--source=a", "--dry-run", "--crontab", tmp_path / "crontab", *options
    return run_jobwatch(*arguments, env=os.environ | variables)


def scan_settings(text, format=None):
    scan_result = scan_crontab("host", text.encode(), HostInfo("db1", "UTC"), format)
    return [definition.settings for definition in scan_result.definitions]


@pytest.mark.parametrize(
    ("executable", "options", "is_honoured"),
    [
        (b"CRON_TZ", [], True),
        (b"Debian", [], False),
        (b"CRON_TZ", ["--ignore-cron-tz"], False),
        (b"Debian", ["--no-ignore-cron-tz"], True),
        (b"Debian", ["--hostname=other"], True),
    ],
)
def test_cron_tz_follows_installed_cron(tmp_path, executable, options, is_honoured):
    (tmp_path / "crond").write_bytes(executable)
    (tmp_path / "crond").chmod(0o755)
    result = register_crontab(tmp_path, CRON_TZ_CRONTAB, *options, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert (result.returncode, "Pacific/Chatham" in result.stdout) == (0, is_honoured)


def test_timezone_of_shell_is_ignored(tmp_path):
    result = register_crontab(tmp_path, "0 2 * * * jobwatch run backup -- true\n", TZ="Pacific/Chatham")
    assert (result.returncode, "Pacific/Chatham" in result.stdout) == (0, False)
    assert "not this shell's TZ=Pacific/Chatham" in result.stderr


def test_url_in_busybox_crontab_is_a_problem():
    host_info = HostInfo("db1", "UTC", CronFeatures(has_cron_tz=False, has_variables=False))
    [problem] = scan_crontab("host", b"JOBWATCH_URL=http://host/ping/hunter2\n", host_info).problems
    assert ("BusyBox" in problem.cause, "hunter2" in problem.cause) == (True, False)


@pytest.mark.parametrize(
    "program",
    [
        "$(command -v jobwatch)",
        '"$(which jobwatch)"',
        "`which jobwatch`",
        "$JOBWATCH",
        "${JOBWATCH_BIN:-/opt/jw}",
        "j=/opt/jobwatch; $j",
        "flock -n /run/l $(which jobwatch)",
    ],
)
def test_program_from_expansion_is_recognized(program):
    assert [settings["name"] for settings in scan_settings(f"0 2 * * * {program} run backup -- true")] == ["backup"]


@pytest.mark.parametrize(
    ("prefix", "expected_names", "warning_count"), [("", [], 1), ("jobwatch run site -- ", ["site"], 0)]
)
def test_other_program_from_expansion_is_no_call(prefix, expected_names, warning_count):
    text = f"0 2 * * * {prefix}$NPM run build -- --prod"
    scan_result = scan_crontab("host", text.encode(), HostInfo("db1", "UTC"))
    assert [definition.name for definition in scan_result.definitions] == expected_names
    assert len(scan_result.warnings) == warning_count


def test_supercronic_crontab_is_wrapped_and_registered(tmp_path):
    lines = ["*/10 * * * * * * /opt/poll", "0 1 * * * /opt/dump $(date +%F)", "0 4 L * * 2099 /opt/report"]
    (tmp_path / "crontab").write_text("\n".join([*lines, "CRON_TZ=America/Chicago\n"]))
    result = run_jobwatch("wrap", "--crontab", tmp_path / "crontab", "--format=supercronic")
    assert (result.returncode, " $(date +%F)" in result.stdout) == (0, True)
    assert [(job["cron"], job["dialect"], job["timezone"]) for job in scan_settings(result.stdout, "supercronic")] == [
        (expression, "supercronic", "America/Chicago")
        for expression in ("*/10 * * * * * *", "0 1 * * *", "0 4 L * * 2099")
    ]


def test_anacrontab_is_named():
    with pytest.raises(SourceError, match="this is an anacrontab"):
        parse_crontab(b"RANDOM_DELAY=30\n1\t5\tcron.daily\tcd / && run-parts x\n@monthly 45 monthly nice true\n")
