"""Find the `jobwatch run` invocations in a shell command, including those behind launchers or in nested scripts."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jobwatch_exporter.instrumentation.shell.control_flow import (
    ROOT_CONTEXT,
    CommandVisit,
    ExecutionContext,
    get_leading_sleep_seconds,
    walk_commands,
)
from jobwatch_exporter.protocol.run_arguments import RunOptions
from jobwatch_exporter.protocol.shell.classification import (
    INTERPRETER,
    MAX_NESTED_SHELLS,
    PRINT_COMMANDS,
    WRAPPER_PROGRAMS,
)
from jobwatch_exporter.protocol.shell.lexer import (
    UNKNOWN,
    ShellVariables,
    Word,
    expand_token,
    find_command_substitutions,
    tokenize_line,
)
from jobwatch_exporter.protocol.shell.parser import ShellCommand, ShellSyntaxError, parse_shell

INVOCATION_PATTERN = re.compile(r"""jobwatch(?:\.pyz|_exporter)?["']?\s+run\b""")

_ASSIGNED_VARIABLE = re.compile(r"\b(?:for +(\w++)|(\w++)=)")
# The program's name other than in a literal invocation, or an option that only `jobwatch run` has.
_WRAPPER_EVIDENCE = re.compile(r"(?i)jobwatch(?![\w.]*+\s++run\b)|\$\{?jobwatch|--(?:ok-exit-codes|keep-output)\b")
_HOSTNAME = re.compile(r"\$\(|HOSTNAME$")


class WrapperInvocation(NamedTuple):
    """One `jobwatch run` in a command line, with the context in which it executes."""

    options: RunOptions
    text: str  # the source text, from the program name through `--`
    arguments: list[Word]  # all the words after `run`
    launchers: list[str]  # the words before the program name, such as `sudo -u backup`
    context: ExecutionContext = ROOT_CONTEXT
    is_after_or: bool = False  # whether it directly follows `||`
    preceding_visits: tuple[CommandVisit, ...] = ()  # the earlier commands on the line
    subsequent_visits: tuple[CommandVisit, ...] = ()  # the later commands on the line
    syntax_error: str = ""  # the parse error of the enclosing line, if any

    @property
    def sleep_seconds(self) -> float:
        """The maximum time that the line sleeps before the run starts, without a sleep of unknown length."""
        script_delay = get_leading_sleep_seconds(ShellCommand(0, words=self.command))
        outer_delay = self.context.delay if math.isfinite(self.context.delay) else 0
        return outer_delay + (script_delay if self.options.checks_each_command else 0)

    @property
    def command(self) -> list[Word]:
        """The words after `--`."""
        return self.arguments[len(self.arguments) - len(self.options.command) :]


def find_invocations(line: str, variables: ShellVariables) -> list[WrapperInvocation]:
    """Return the invocations in `line`. If it has a syntax error, they have `syntax_error` set."""
    return list(_find_in_line(line, variables, ROOT_CONTEXT, [], 0))


def _find_in_line(
    line: str, variables: ShellVariables, outer_context: ExecutionContext, launchers: list[str], depth: int
) -> Iterator[WrapperInvocation]:
    # A variable that the line reassigns no longer has its value from the crontab.
    if "=" in line or "for " in line:
        assigned_names = {"".join(names) for names in _ASSIGNED_VARIABLE.findall(line)} & variables.keys()
        variables = {**variables, **dict.fromkeys(assigned_names, UNKNOWN)} if assigned_names else variables
    try:
        visits = list(walk_commands(parse_shell(line, variables), line, outer_context))
    except ShellSyntaxError as error:
        words = [word for token in tokenize_line(line) for word in expand_token(token, variables)]
        for invocation in _find_in_words(words, line, launchers):
            yield invocation._replace(syntax_error=str(error))
        return
    for index, (pipeline, command, context, _) in enumerate(visits):
        words = command.words
        if command.program not in PRINT_COMMANDS:
            for invocation in _find_in_words(words, line, launchers):
                yield invocation._replace(
                    context=context,
                    is_after_or=pipeline.preceding_operator == "||",
                    preceding_visits=tuple(visits[:index]),
                    subsequent_visits=tuple(visits[index + 1 :]),
                )
        if depth < MAX_NESTED_SHELLS:
            for script, prefix_tokens in _find_nested_scripts(words, command.assignments):
                if "ssh" in prefix_tokens:  # the remote hostname is unknown
                    variables = {name: text for name, text in variables.items() if not _HOSTNAME.match(name)}
                yield from _find_in_line(script, variables, context, launchers + prefix_tokens, depth + 1)


def _find_nested_scripts(words: list[Word], assignments: list[Word]) -> Iterator[tuple[str, list[str]]]:
    """Yield each quoted script or command substitution that may contain an invocation, with its launcher tokens."""
    for word in (*assignments, *words):
        if "run" in word.text and word.value != "run":
            yield from ((script, []) for script in find_command_substitutions(word))
    if words and _get_basename(words[0]) not in PRINT_COMMANDS:
        for index, word in enumerate(words):
            if " run " in word.value and re.search(r"(?i)jobwatch|\$\w+\W* run ", word.value):
                yield word.value, _get_launcher_tokens(words[:index])


def _find_in_words(words: list[Word], line: str, launchers: list[str]) -> Iterator[WrapperInvocation]:
    for index, word in enumerate(words[:-1]):
        if words[index + 1].value == "run" and _is_wrapper_program(word, line):
            start_index = _find_program_start(words, index)
            arguments = words[index + 2 :]
            last_word = next((word for word in arguments if word.value == "--"), words[index + 1])
            yield WrapperInvocation(
                RunOptions([argument.value for argument in arguments]),
                line[words[start_index].start : last_word.end],
                arguments,
                launchers + _get_launcher_tokens(words[:start_index]),
            )


def _is_wrapper_program(word: Word, line: str) -> bool:
    """Return whether `word` is jobwatch. An expansion, such as `$(command -v jobwatch)`, is if `line` shows that."""
    basename = _get_basename(word)
    return basename in WRAPPER_PROGRAMS or (basename == UNKNOWN and bool(_WRAPPER_EVIDENCE.search(line)))


def _find_program_start(words: list[Word], index: int) -> int:
    """Return the index of the interpreter in `python3 -m jobwatch_exporter`, or `index` if there is none."""
    start_index = index
    while start_index and words[start_index - 1].value.startswith("-"):
        start_index -= 1
    return start_index - 1 if start_index and INTERPRETER.fullmatch(_get_basename(words[start_index - 1])) else index


def _get_launcher_tokens(words: list[Word]) -> list[str]:
    return [word.value if "=" in word.value else _get_basename(word) for word in words]


def _get_basename(word: Word) -> str:
    return word.value.rpartition("/")[2]
