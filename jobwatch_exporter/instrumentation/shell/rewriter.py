"""Put `jobwatch run` before a shell command, preserving its behavior.

One program is wrapped directly. Any other line runs whole in its shell, where `--each-command` observes every command.
"""

import re

from jobwatch_exporter.protocol.shell.classification import (
    BUILTINS,
    find_inline_script,
    find_shell_script,
    is_nonblocking_flock,
)
from jobwatch_exporter.protocol.shell.lexer import UNKNOWN, ShellVariables, quote_word, tokenize_line
from jobwatch_exporter.protocol.shell.parser import ShellCommand, ShellSyntaxError, parse_shell

_DEFAULT_SHELL = "/bin/sh"
# Any other redirection can fail. The shell would then not start the wrapper, so it belongs inside.
_INFALLIBLE_REDIRECTION = re.compile(r"[012&]?(?:[<>]+\s*/dev/null|>&\s*[12])")


def wrap_command(line: str, variables: ShellVariables, invocation: str) -> str:
    """Return `line` wrapped in `invocation`, which is `jobwatch run NAME --` with any options."""
    try:
        pipelines = parse_shell(line, variables)
    except ShellSyntaxError:  # the shell reports the error, and the run fails
        pipelines = []
    last_token = tokenize_line(line)[-1]
    end = len(line[: last_token.start if last_token.kind == "comment" else None].rstrip(" \t"))
    end += line[:end].endswith("\\")  # an escaped space is part of the command
    is_one_list = bool(pipelines) and all(pipeline.preceding_operator for pipeline in pipelines[1:])
    if is_one_list and pipelines[-1].following_operator == "&":  # the wrapper goes to the background with the job
        end = pipelines[-1].end
    observing_invocation = invocation
    if "--each-command" not in invocation:
        observing_invocation = f"{invocation.removesuffix('--')}--each-command --"
    match pipelines:
        case [pipeline] if len(pipeline.commands) == 1 and not pipeline.is_negated:
            command = pipeline.commands[0]
            if _can_spawn_directly(command, variables):
                if find_shell_script(command.words):
                    return f"{observing_invocation} {line}"
                if not (find_inline_script(command.words) or _has_nonblocking_flock(command)):
                    return f"{invocation} {line}"
    shell = quote_word(variables.get("SHELL", _DEFAULT_SHELL).replace(UNKNOWN, "$"))
    return f"{observing_invocation} {shell} -c {quote_word(line[:end])}{line[end:]}"


def _can_spawn_directly(command: ShellCommand, variables: ShellVariables) -> bool:
    """Return whether `command` is a program with arguments, and the shell cannot fail before it starts that."""
    if command.keyword or command.assignments or not command.words:
        return False
    if not all(map(_INFALLIBLE_REDIRECTION.fullmatch, command.redirections)):
        return False
    path = command.words[0].value
    # With BASH_ENV, the name could be that of a shell function.
    return "/" in path or not (UNKNOWN in path or path in BUILTINS or "BASH_ENV" in variables)


def _has_nonblocking_flock(command: ShellCommand) -> bool:
    """Return whether `command` is `flock -n`, possibly after a launcher such as `nice`."""
    return any(is_nonblocking_flock(ShellCommand(0, words=command.words[index:])) for index in range(8))
