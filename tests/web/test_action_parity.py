"""The page's forms store the same actions, and give the same replies, as the commands."""

import html
import re
from typing import NamedTuple
from urllib.parse import urlencode

import pytest

from jobwatch_exporter.cli import main
from jobwatch_exporter.storage.action_log import read_actions
from tests.support.web_harness import build_auth_headers, build_hourly_job, hash_password, start_web_harness


class Case(NamedTuple):
    """An action on the job JOB. Each `*` in `expected_reply` matches any text within a line."""

    command: str  # without the job's name
    expected_reply: str
    expected_shards: tuple[str, ...] = ()  # of the stored actions; "" for the whole job
    shard_states: tuple[str, ...] = ("ok",)  # with more than one, the shards are 0=a, 1=b and 2=c
    earlier_command: str = ""
    page_query: str = ""  # the equivalent of `--shard`
    is_refused: bool = False


LONGER_PAUSE_REPLY = "An earlier pause lasts longer. To shorten it, resume and then pause again:\n"
INVALID_RECORD_REPLY = "NOT acknowledged. Fix the invalid run record*\n"
CASES = {
    "ack-failure": Case("ack", "Acknowledged JOB:\nJOB: the last run failed at *", ("",), ("failed",)),
    "ack-healthy": Case("ack", "Nothing to acknowledge: no active problem in JOB."),
    "ack-run-within-timeout": Case("ack", "Nothing to acknowledge: no active problem in JOB.", (), ("running",)),
    "ack-twice": Case("ack", "Nothing to acknowledge*", (), ("failed",), "ack"),
    "ack-one-of-two": Case("ack", "Acknowledged JOB, shard 0=a:\nJOB, shard 0=a: *", ("",), ("failed", "running")),
    "ack-invalid": Case("ack", f"{INVALID_RECORD_REPLY}JOB: *", (), ("invalid",), is_refused=True),
    "ack-paused-invalid": Case(
        "ack", f"{INVALID_RECORD_REPLY}JOB: *", (), ("invalid",), "pause --for 1h", is_refused=True
    ),
    "ack-partly-invalid": Case(
        "ack",
        f"Acknowledged JOB, shard 0=a:\n*\n{INVALID_RECORD_REPLY}JOB, shard 1=b: *",
        ("",),
        ("failed", "invalid"),
        is_refused=True,
    ),
    "ack-paused-failure": Case(
        "ack", "Acknowledged JOB:\nJOB: failed since *, hidden by a pause", ("",), ("failed",), "pause --for 1h"
    ),
    "ack-paused-healthy": Case("ack", "Nothing to acknowledge*", earlier_command="pause --for 1h"),
    "ack-filtered": Case(
        "ack --shard b", "Acknowledged JOB, shard 1=b:\n*", ("1=b",), ("failed", "failed"), page_query="q=1"
    ),
    "pause": Case("pause --for 2h", "Paused JOB until *.", ("",)),
    "pause-longer": Case("pause --for 2h", "Paused JOB until *.", ("",), earlier_command="pause --for 1h"),
    "pause-shorter": Case(
        "pause --for 1h",
        f"{LONGER_PAUSE_REPLY}JOB: paused by bob at * until *; to end it: jobwatch resume JOB",
        earlier_command="pause --for 2h",
    ),
    "pause-shorter-for-one-shard": Case(
        "pause --for 1h",
        f"Paused JOB, shard 0=a until *.\n{LONGER_PAUSE_REPLY}JOB, shard 1=b: *: jobwatch resume JOB --shard 1=b",
        ("",),
        ("ok", "ok"),
        "pause --shard 1 --for 2h",
    ),
    "pause-filtered": Case(
        "pause --shard 0 --shard c --shard a --for 1h",
        "Paused 2 shards of JOB until *.",
        ("0=a", "2=c"),
        ("failed", "ok", "failed"),
        page_query="state=failed",
    ),
    "pause-filter-matches-all": Case(
        "pause --for 1h", "Paused 2 shards of JOB until *.", ("",), ("failed", "failed"), page_query="state=failed"
    ),
    "pause-unsharded-ignores-filter": Case("pause --for 1h", "Paused JOB until *.", ("",), page_query="state=down"),
    "resume": Case("resume", "Resumed JOB.", ("",), earlier_command="pause --for 1h"),
    "resume-not-paused": Case("resume", "Not paused: JOB."),
    "resume-disabled": Case("resume", "Resumed JOB.", ("",), ("disabled",), "pause --for 1h"),
    "resume-disabled-not-paused": Case("resume", "Not paused: JOB.", (), ("disabled",)),
    "resume-filtered": Case(
        "resume --shard 1", "Resumed JOB, shard 1=b.", ("1=b",), ("ok", "ok"), "pause --for 1h", "shard=b"
    ),
}
INTERFACES = ("command", "page")


def get_shard_names(case):
    return ["0=a", "1=b", "2=c"][: len(case.shard_states)] if len(case.shard_states) > 1 else [""]


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    jobs = [
        build_hourly_job(f"{case_name}-{interface}", disabled="disabled" in case.shard_states)
        | ({"shards": shard_names} if (shard_names := ",".join(get_shard_names(case))) else {})
        for case_name, case in CASES.items()
        for interface in INTERFACES
    ]
    web_config = {"basic_auth_users": {"ana": hash_password("secret")}}
    with start_web_harness(tmp_path_factory.mktemp("harness"), {"jobs": jobs}, web_config=web_config) as harness:
        yield harness


def store_state(harness, job_name, shard, state):
    if state == "invalid":
        harness.client.set(f"JobDownException:{job_name}:{shard}".removesuffix(":"), "not a time")
    elif state == "running":
        harness.report_run(job_name, "start", 10, None, shard)
    else:
        harness.report_run(job_name, "failure" if state == "failed" else "success", 10, shard=shard)


def run_command(harness, capsys, job_name, command, author):
    """Return whether the action was refused, and the lines of the reply."""
    kind, *options = command.split()
    exit_status = main(
        [kind, job_name, *options, f"--by={author}", "--reason= why ", f"--config={harness.config_path}"]
    )
    return {0: False, 1: True}[exit_status], [line.strip() for line in capsys.readouterr().out.splitlines()]


def submit_form(harness, job_name, case):
    """Return whether the action was refused, and the lines of the reply."""
    kind, *options = case.command.split()
    form = urlencode({"do": kind, "reason": " why ", "for": options[-1] if kind == "pause" else ""})
    headers = build_auth_headers("ana", "secret") | {"Sec-Fetch-Site": "same-origin"}
    path = f"/job?name={job_name}&{case.page_query}"
    status, body = harness.fetch_path(path, method="POST", data=form.encode(), headers=headers)
    [reply] = re.findall(r'(?s)data-key="action-reply".*?</section>', body.decode())
    return {200: False, 409: True}[status], list(map(html.unescape, re.findall("<(?:b|li)>(.*?)</", reply)))


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("case_name", CASES)
def test_action_stores_and_replies_as_expected(harness, capsys, monkeypatch, case_name, interface):
    monkeypatch.setenv("JOBWATCH_REDIS_URL", harness.redis_url)
    case, job_name = CASES[case_name], f"{case_name}-{interface}"
    for shard, state in zip(get_shard_names(case), case.shard_states, strict=True):
        store_state(harness, job_name, shard, state)
    if case.earlier_command:
        run_command(harness, capsys, job_name, case.earlier_command, "bob")
    _, last_score = read_actions(harness.connection)

    if interface == "page":
        is_refused, lines = submit_form(harness, job_name, case)
    else:
        is_refused, lines = run_command(harness, capsys, job_name, case.command, "ana")

    reply_pattern = re.escape(case.expected_reply.replace("JOB", job_name)).replace(r"\*", ".*")
    assert re.fullmatch(reply_pattern, "\n".join(lines)), lines
    assert is_refused == case.is_refused
    actions, _ = read_actions(harness.connection, last_score)
    assert [(action.kind, action.job, action.shard, action.author, action.reason) for action in actions] == [
        (case.command.split()[0], job_name, shard, "ana", "why") for shard in case.expected_shards
    ]
