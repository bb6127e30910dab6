"""Tokenize a shell command line and expand its statically known values, without executing anything.

shlex is not sufficient: it discards quotes, which determine whether `$(hostname -s)` is expanded, and it splits that
substitution at the space.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# Placeholder for a value that is known only at run time. A real argument cannot contain NUL.
UNKNOWN = "\0"
_WORD_SEPARATOR = "\1"
_MAX_WORD_LENGTH = 4096
_MAX_NESTING_DEPTH = 30

# Known values, keyed by variable name or by command substitution, such as `$(hostname -s)`.
ShellVariables = Mapping[str, str]

_CLOSING_DELIMITERS = {'"': '"', "`": "`", "${": "}", "$[": "]", **dict.fromkeys(("(", "$(", "<(", ">("), ")")}
# A word part that contains no other, or the opening delimiter of one that may. bash has `<(command)` and `array=(a b)`.
_WORD_PART_START = re.compile(
    r"""
    (?P<opening> ["`] | \$[({\[] | [<>]\( | (?<==)\( )
  | [^\s;&|()<>'"`$\\]+ | \\.? | '[^']*' | \$ (?: [A-Za-z_]\w* | [0-9@*?$!\#-] )?
    """,
    re.X | re.A,
)
# By closing delimiter, what is special before it. A match that is not a delimiter is skipped.
_NESTED_SYNTAX = {
    '"': re.compile(r"""\\.|\$\$|\$[({]|[`"]"""),
    "`": re.compile(r"\\.|`"),
    ")": re.compile(r"""\\.|'[^']*'|\$\$|\$\{|[`"()]"""),
    "}": re.compile(r"""\\.|\$\$|\$[({]|[`"}]"""),
    "]": re.compile(r"]"),
}
_QUOTED_EXPANSION_START = re.compile(r"""\\[$`"\\]|[$`]""")
_TOKEN_START = re.compile(
    r"""\s* (?:
    (?P<comment> \#.* )
  | (?P<redirection> [0-9&]? (?:[<>](?!\())+ [&|]? ) \s*
  | (?P<operator> && | \|[|&] | ;[;&] | [;&|()] )
  | (?P<word> (?=\S) ) )
    """,
    re.X | re.A,
)
_SPECIAL_CHARACTER = re.compile(r"""['"`$\\(]""")


class Token(NamedTuple):
    """A lexical token, with its offsets in the line."""

    kind: str  # "arithmetic", "unterminated", or the name of a group in _TOKEN_START
    text: str
    start: int
    end: int


class Word(NamedTuple):
    """One argument after expansion, with the text and offsets of the token that produced it."""

    value: str  # after expansion and quote removal
    text: str  # the source text
    start: int
    end: int


def tokenize_line(line: str) -> list[Token]:
    """Return the tokens of `line`. An unterminated quote or substitution is a token, and raises no error."""
    tokens, end = [], 0
    while match := _TOKEN_START.match(line, end):
        kind = match.lastgroup or ""
        start, end = match.start(kind), match.end()
        if kind in ("word", "redirection"):
            end += sum(map(len, _split_word(line, end)))
        elif line.startswith("((", start) and line.startswith(")", inner_end := _find_nested_end(line, start + 2, ")")):
            kind, end = "arithmetic", inner_end + 1
        if end == start:
            kind, end = "unterminated", len(line)
        tokens.append(Token(kind, line[start:end], start, end))
    return tokens


def expand_token(token: Token, variables: ShellVariables) -> list[Word]:
    """Return the words that `token` expands to. An unquoted variable can expand to several words, or to none."""
    _, text, start, end = token
    if not _SPECIAL_CHARACTER.search(text):
        return [Word(text, text, start, end)]
    value = "".join(_expand_word_part(word_part, variables) for word_part in _split_word(text))
    parts = [UNKNOWN] if len(value) > _MAX_WORD_LENGTH else value.split(_WORD_SEPARATOR)
    values = [part for part in parts if part] or ([""] if text[0] in "'\"" else [])
    return [Word(value, text, start, end) for value in values]


def find_command_substitutions(word: Word) -> Iterator[str]:
    """Yield the command inside each `$(...)` and each pair of backticks in `word`."""
    for word_part in _split_word(word.text):
        for expansion in _split_quoted_text(word_part)[1::2] if word_part[0] != "'" else ():
            if expansion.startswith(("$(", "`")):
                yield expansion.removeprefix("$")[1:-1]


def quote_word(text: str) -> str:
    r"""Quote `text` as one shell word. Unlike shlex.quote, escape a single quote in the conventional form `'\''`."""
    if re.fullmatch(r"[\w@+=:,./-]+", text):
        return text
    return "'" + text.replace("'", r"'\''") + "'"


def _split_word(text: str, index: int = 0) -> Iterator[str]:
    """Yield the literals, quoted strings and expansions of the word at `index`, up to one that is unterminated."""
    while match := _WORD_PART_START.match(text, index):
        end = _find_nested_end(text, match.end(), _CLOSING_DELIMITERS[match[0]]) if match["opening"] else match.end()
        if end > len(text):
            return
        yield text[index:end]
        index = end


def _split_quoted_text(text: str) -> list[str]:
    """Split `text` from inside double quotes. The odd items are its escapes and expansions, the even ones literal."""
    parts, index, search_index = [], 0, 0
    while match := _QUOTED_EXPANSION_START.search(text, search_index):
        part = match[0] if len(match[0]) == 2 else next(_split_word(text, match.start()), match[0])
        search_index = match.start() + len(part)
        if len(part) > 1:
            parts += [text[index : match.start()], part]
            index = search_index
    return [*parts, text[index:]]


def _find_nested_end(text: str, index: int, closing_delimiter: str) -> int:
    """Return the offset after the `closing_delimiter` that is open at `index`, or one past the end if there is none."""
    open_delimiters = [closing_delimiter]
    while len(open_delimiters) <= _MAX_NESTING_DEPTH and (
        match := _NESTED_SYNTAX[open_delimiters[-1]].search(text, index)
    ):
        index = match.end()
        if match[0] == open_delimiters[-1]:
            open_delimiters.pop()
            if not open_delimiters:
                return index
        elif match[0] in _CLOSING_DELIMITERS:
            open_delimiters.append(_CLOSING_DELIMITERS[match[0]])
    return len(text) + 1


def _expand_word_part(word_part: str, variables: ShellVariables) -> str:
    if len(word_part) == 1 or word_part[0] not in "\\'\"$`<>(":
        return UNKNOWN if word_part == "$" else word_part
    if word_part[0] == "\\":
        return word_part[1]
    if word_part[0] == "'":
        return word_part[1:-1]
    if word_part[0] == '"':
        parts = _split_quoted_text(word_part[1:-1])
        parts[1::2] = [part[-1] if part[0] == "\\" else _resolve_expansion(part, variables) for part in parts[1::2]]
        return "".join(parts)
    return re.sub(r"[ \t]+", _WORD_SEPARATOR, _resolve_expansion(word_part, variables))


def _resolve_expansion(expansion: str, variables: ShellVariables) -> str:
    if expansion.startswith(("$(", "`")):
        program, *arguments = expansion.strip("$()`").split() or [""]
        key = f"$({' '.join([program.rpartition('/')[2], *arguments])})"
    else:
        key = expansion.strip("${}")
    return variables.get(key, UNKNOWN)
