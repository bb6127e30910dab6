"""Parse a crontab as cron does, into variable assignments and entries."""

import pwd
import re
import shutil
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from jobwatch_exporter.model.scan_result import SourceError
from jobwatch_exporter.protocol.shell.classification import BUILTINS, INTERPRETER, LAUNCHERS
from jobwatch_exporter.protocol.shell.lexer import UNKNOWN, ShellVariables
from jobwatch_exporter.protocol.shell.parser import ShellSyntaxError, parse_shell
from jobwatch_exporter.schedule import ScheduleError
from jobwatch_exporter.schedule.dialects import parse_expression

MAX_CRONTAB_BYTES = 4 * 2**20
MAX_LINE_LENGTH = 4096
UNESCAPED_PERCENT_MESSAGE = r"a % ends the command early, because cron passes the rest as stdin; write it as \%"

CrontabFormat = Literal["user", "system", "supercronic"]

_VARIABLE = re.compile(r"""["']?([A-Za-z_][\w.-]*+)["']?[ \t]*+=[ \t]*+(.*)""")
# In cronie, a leading `-` disables logging of the run.
_TIME_FIELDS = re.compile(r"[ \t]*+-?(@\S++|[0-9*~]\S*+(?:[ \t]++[^ \t]++){4})[ \t]++(?=\S)")
# A period in days, a delay in minutes, and a job's name where a crontab has the day of the month.
_ANACRON_ENTRY = re.compile(r"[ \t]*+(?:[0-9]++|@\w++)[ \t]++[0-9]++[ \t]++(?![Ll][Ww]?\s)[A-Za-z]\S*+[ \t]++\S")
_USER = re.compile(r"([a-z_][\w.-]*+)(?::[\w/-]++)?[ \t]++(?![<>|&;#]|\d>|-(?!n ))(\S++)", re.A)
# cronie's -n mails only on failure; the BSDs also have -q and -s.
_CRON_OPTIONS = re.compile(r"(?:-[nqs]++[ \t]++)*+")
_BEFORE_PERCENT = re.compile(r"(?:\\.|[^%])*+")
_COMMAND_START = re.compile(r"cd$|test$|if$|for$|command$|sleep$|export$|source$|\.$|[\[({]")


class Variable(NamedTuple):
    """An environment variable assignment in a crontab."""

    name: str
    value: str


class CrontabEntry(NamedTuple):
    """A crontab line that schedules a command."""

    time_fields: str
    prefix: str  # the text before the command
    user: str  # empty in a user's crontab
    command: str  # as passed to the shell, with each \% unescaped
    stdin: str  # the text from the first unescaped % on, which cron writes to the command's stdin
    dialect: Literal["unix", "supercronic"] = "unix"  # supercronic gives % no special meaning

    def format_line(self, command: str) -> str:
        """Return this entry's line with `command` in place of its own, escaping each `%`."""
        return self.prefix + (command.replace("%", r"\%") if self.dialect == "unix" else command) + self.stdin

    def is_truncated_by_percent(self) -> bool:
        """Return whether the first unescaped `%` was meant for the shell, as in `date +%F`, and not to start stdin."""
        if not self.stdin:
            return False
        if re.search(r"\bdate\b.*\+\S*$|https?://\S*$", self.command):
            return True
        return not _is_valid_shell(self.command) and _is_valid_shell(self._get_untruncated_command())

    def undo_truncation(self) -> CrontabEntry:
        """Return the entry as its author intended it if `%` truncated the command, and otherwise unchanged."""
        if not self.is_truncated_by_percent():
            return self
        return self._replace(command=self._get_untruncated_command(), stdin="")

    def _get_untruncated_command(self) -> str:
        return self.command + self.stdin.replace(r"\%", "%")


class InvalidLine(NamedTuple):
    """A line that cron cannot parse."""

    cause: str


class CrontabLine(NamedTuple):
    """One line of a crontab, with its parsed content."""

    location: str
    text: str
    content: Variable | CrontabEntry | InvalidLine | None  # None for a comment or an empty line


def parse_crontab(content: bytes, format: CrontabFormat | None = None, allow_guess: bool = False) -> list[CrontabLine]:
    """Return the parsed lines of `content`. If `format` is None, infer it from the entries.

    Raise SourceError if `content` is too large, binary, empty or an anacrontab, or if the format is ambiguous and
    `allow_guess` is false.
    """
    if len(content) > MAX_CRONTAB_BYTES:
        raise SourceError(f"the crontab is larger than {MAX_CRONTAB_BYTES // 2**20} MiB")
    if b"\0" in content:
        raise SourceError("the crontab contains NUL bytes; save it as UTF-8")
    text = content.decode("utf-8-sig", errors="surrogateescape")
    if not text.strip():
        # The likely cause is a failed `crontab -l`, which must not unregister every job.
        raise SourceError("the crontab is empty; to unregister a source, use `jobwatch sources --remove`")
    raw_lines = re.sub("\r\n?", "\n", text).removesuffix("\n").split("\n")
    entry_lines = [line for line in raw_lines if re.match(r"[ \t]*+[0-9*@]", line)]
    if entry_lines and all(map(_ANACRON_ENTRY.match, entry_lines)):
        raise SourceError(
            "this is an anacrontab, which jobwatch does not read; put `jobwatch run NAME --` before each command, "
            "and give each job `every` in config.yaml"
        )
    if not format:
        remainders = (line[match.end() :] for line in raw_lines if (match := _TIME_FIELDS.match(line)))
        default_format = _infer_default_format({_detect_format_hint(remainder) for remainder in remainders})
        if not (default_format or allow_guess):
            raise SourceError("the word after the time fields may be a user or a program; pass --format user or system")
    return [
        CrontabLine(f"line {line_number}", line, _parse_line(line, format, format or default_format or "user"))
        for line_number, line in enumerate(raw_lines, 1)
    ]


def iter_with_variables(lines: list[CrontabLine], hostname: str) -> Iterator[tuple[CrontabLine, ShellVariables]]:
    """Yield each line with the variables in effect there. The same mapping is updated in place for every line."""
    variables = build_hostname_substitutions(hostname)

    def apply_line(line: CrontabLine) -> None:
        if isinstance(line.content, Variable):
            name, value = line.content
            variables[name] = re.sub("[$`]", UNKNOWN, value)
            if name == "SHELL" and value.endswith("bash"):
                variables.setdefault("HOSTNAME", hostname)

    # supercronic applies the last value of each variable to every entry, even to those above it.
    is_global = any(isinstance(line.content, CrontabEntry) and line.content.dialect != "unix" for line in lines)
    for line in lines if is_global else ():
        apply_line(line)
    for line in lines:
        if not is_global:
            apply_line(line)
        yield line, variables


def build_hostname_substitutions(hostname: str) -> dict[str, str]:
    """Return the output of the command substitutions that print the hostname, keyed as in ShellVariables."""
    short_name = hostname.partition(".")[0]
    return {
        **dict.fromkeys(("$(hostname)", "$(uname -n)"), hostname),
        **dict.fromkeys(("$(hostname -s)", "$(hostname --short)"), short_name),
    }


def _parse_line(
    line: str, format: CrontabFormat | None, default_format: CrontabFormat
) -> Variable | CrontabEntry | InvalidLine | None:
    """Parse one line. `default_format` applies if `format` is None and the line itself does not determine it."""
    stripped_line = line.strip()
    if not stripped_line or stripped_line.startswith("#"):
        return None
    if len(line) > MAX_LINE_LENGTH:
        return _build_invalid_line(line, f"the line is longer than {MAX_LINE_LENGTH} characters")
    if variable_match := _VARIABLE.fullmatch(stripped_line):
        name, value = variable_match.groups()
        # cron strips one pair of quotes, and expands nothing.
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        return Variable(name, value[1:-1] if is_quoted else value)
    if format == "supercronic":
        return _parse_supercronic_entry(line)
    times_match = _TIME_FIELDS.match(line)
    if not times_match or "jobwatch" in times_match[1]:
        return _build_invalid_line(line, "expected five time fields and a command")

    remainder, user = line[times_match.end() :], ""
    format_hint = format or _detect_format_hint(remainder)
    if format_hint == "system" or (format_hint != "user" and default_format == "system"):
        if len(parts := remainder.split(None, 1)) < 2:
            return InvalidLine("expected five time fields, a user and a command")
        user, remainder = parts
    remainder = remainder[len(_CRON_OPTIONS.findall(remainder)[0]) :]
    command = _BEFORE_PERCENT.findall(remainder)[0]
    prefix = line[: len(line) - len(remainder)]
    return CrontabEntry(times_match[1], prefix, user, command.replace(r"\%", "%"), remainder[len(command) :])


def _parse_supercronic_entry(line: str) -> CrontabEntry | InvalidLine:
    """Parse `line` as supercronic does: the time fields are the longest start of it that is a valid expression."""
    words = list(re.finditer(r"\S+", line))
    cause = "expected 5, 6 or 7 time fields and a command"
    for field_count in (1,) if words[0][0].startswith("@") else (7, 6, 5):
        if len(words) > field_count:
            time_fields, command_start = " ".join(word[0] for word in words[:field_count]), words[field_count].start()
            try:
                parse_expression(time_fields, "supercronic")
            except ScheduleError as error:
                cause = str(error)
            else:
                return CrontabEntry(time_fields, line[:command_start], "", line[command_start:], "", "supercronic")
    return _build_invalid_line(line, cause)


def _is_valid_shell(command: str) -> bool:
    try:
        parse_shell(command, {})
    except ShellSyntaxError:
        return False
    return True


def _build_invalid_line(line: str, cause: str) -> InvalidLine:
    if invalid_whitespace := re.search(r"[^\S \t]", line):
        cause += f"; cron does not accept {invalid_whitespace[0]!r} as a field separator"
    return InvalidLine(cause)


def _infer_default_format(format_hints: set[str]) -> CrontabFormat | None:
    """Return the format for lines that do not determine their own, or None if `format_hints` are inconclusive.

    A wrong guess would treat a user name as the program, and break the wrapped job.
    """
    if "system" in format_hints:
        return "system"
    if "user" in format_hints or not format_hints:
        return "user"
    if ("likely user" in format_hints) == ("likely system" in format_hints):
        return None
    return "user" if "likely user" in format_hints else "system"


def _detect_format_hint(remainder: str) -> str:
    """Return the format that `remainder`, the text after the time fields, indicates.

    The result is "user", "system", "likely user", "likely system" or "ambiguous".
    """
    if not (match := _USER.match(remainder)):
        return "user"
    first_word, second_word = match.groups()
    if first_word == "root" or first_word == second_word == "jobwatch":
        return "system"
    if first_word in BUILTINS or first_word in LAUNCHERS or INTERPRETER.fullmatch(first_word) or second_word == "run":
        return "user"
    is_user, is_program = _look_up_user_and_program(first_word)
    if is_user != is_program:
        return "likely system" if is_user else "likely user"
    if _COMMAND_START.match(second_word) and not is_program:
        return "likely system"
    is_command_like = (
        re.search("[/=$]", second_word) or second_word in BUILTINS or _look_up_user_and_program(second_word)[1]
    )
    return "ambiguous" if is_command_like or INTERPRETER.fullmatch(second_word) else "likely user"


@lru_cache(maxsize=1024)
def _look_up_user_and_program(word: str) -> tuple[bool, bool]:
    """Return whether `word` is a user on this host, and whether it is a program."""
    is_program = word == "jobwatch" or shutil.which(word) is not None
    try:
        pwd.getpwnam(word)
    except KeyError, UnicodeError:
        return False, is_program
    return True, is_program
