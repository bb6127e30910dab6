"""Test the parsing of the arguments of `jobwatch run`."""

import shlex

import pytest

from jobwatch_exporter.protocol.run_arguments import RunOptions


def parse_options(command_line):
    return RunOptions(shlex.split(command_line))


def test_options_parse_in_both_syntaxes_and_any_order():
    options = parse_options(
        "--shard=eu backup --set grace=5m --set=labels.team=a=b --ok-exit-codes 1,24 "
        "--keep-output --skip -- rsync --shard -- x"
    )
    assert vars(options) == {
        "checks_each_command": False,
        "systemd_hook": "",
        "env_file": "",
        "name": "backup",
        "shard": "eu",
        "job_settings": {"grace": "5m", "labels.team": "a=b"},
        "ok_exit_codes": {0, 1, 24},
        "keep_output": True,
        "is_skip": True,
        "command": ["rsync", "--shard", "--", "x"],
        "errors": [],
    }


def test_option_without_value_does_not_consume_next_option():
    options = parse_options("job --shard --keep-output -- x")
    assert (options.shard, options.keep_output, options.errors) == ("", True, [])


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("--shrad", "--shrad is not an option"),
        ("extra", "'extra' is an unexpected argument"),
        ("--set grace", "--set takes KEY=VALUE, not 'grace'"),
        ("--ok-exit-codes 1,256", "--ok-exit-codes takes numbers from 0 to 255, not '256'"),
        ("--ok-exit-codes", "--ok-exit-codes takes numbers from 0 to 255, not ''"),
    ],
)
def test_invalid_argument_is_reported_and_parsing_continues(arguments, expected_error):
    options = parse_options(f"job {arguments} -- x")
    assert (options.name, options.command, options.errors) == ("job", ["x"], [expected_error])
