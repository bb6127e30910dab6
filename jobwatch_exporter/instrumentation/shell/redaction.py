"""Remove from a shell command what a job name must not depend on: possible secrets and release IDs."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from jobwatch_exporter.protocol.release_ids import RELEASE_ID_PATTERN
from jobwatch_exporter.protocol.shell.lexer import tokenize_line

SCRIPT_EXTENSION = re.compile(r"\.(?:sh|bash|py|php|pl|rb|m?js|jar|R|phar|cgi)$")

_SECRET_KEY = r"(?i:pass|pwd|pw\b|secret|token|key|auth|cred|sig)[\w.-]{0,40}+"
_SECRET_OPTION = re.compile(rf"-[pPawk]|-(?!-no-|p(?!ass))[\w-]*{_SECRET_KEY}|(?i:password|token|bearer|by)")
_CREDENTIAL_OPTION = re.compile("-[uUH]|--(?:proxy-)?user|--header|--cookie")  # takes `name:secret`
_INLINE_SECRET = re.compile(
    rf"""
    ( ^-[pPaw] | ^(?:-[uUH]|--user=|--header=)[^:,]*+[:,] | ^[\w.-]*{_SECRET_KEY}= ) .+
  | ( {_SECRET_KEY} (?: = | ["']\s*: ) ) [^&]+  # in a query string or JSON
  | (?<=[:/]) (?!/) \S{{0,200}} @  # the user information of a URL or DSN
    """,
    re.X,
)
_PIPED_TEXT = re.compile(r"""\b(?:echo|printf) (?:'[^']*+'|"[^"]*+"|[^|;&'"])++(?=\|(?!\|))""")
_FILE_OR_CODE = re.compile(r"[\d&]?[<>]|[/.~$]|[A-Z]\w++(?:\.|::)[A-Za-z]")
# Six or more letters and digits, mixed other than as in `tenant12`.
_RANDOM_TOKEN = re.compile(r"(?<![^\W_])(?![a-z]*+\d*+(?![^\W_]))(?=[A-Za-z]*+\d)[^\W_]{6}")
_IMAGE_TAG = re.compile(r":v?\d+(?:\.\d+)+$")


def redact_command(line: str) -> str:
    """Return `line` with `*` for each possible secret and release ID, and without its comment and quotes."""
    tokens = tokenize_line(_PIPED_TEXT.sub("echo ", line))
    return " ".join(redact_arguments([token.text for token in tokens if token.kind != "comment"]))


def redact_arguments(texts: list[str]) -> Iterator[str]:
    """Yield the unquoted and redacted form of each token in `texts`. Variables are not expanded."""
    for previous_text, text in pairwise([";", *texts]):
        value = text
        with suppress(ValueError):  # shlex does not parse the quotes inside `$(...)`
            value = " ".join(shlex.split(text))
        if text.startswith("<<<") or (_SECRET_OPTION.fullmatch(previous_text) and text[0] not in "-/~;&|<>"):
            yield "*"
        elif _CREDENTIAL_OPTION.fullmatch(previous_text):
            yield re.sub("[:,%=].*", "*", value)
        elif text[0] in "'\"" and " " in value and value != text and not value.startswith("{"):  # a nested command
            yield redact_command(value)
        else:
            yield _redact_word(value, is_program=previous_text[-1] in ";&|(")


def _redact_word(word: str, *, is_program: bool) -> str:
    word = _INLINE_SECRET.sub(lambda match: f"{key}*" if (key := match[1] or match[2]) else "", word)
    if "://" not in word and "/" in word:
        path_index = word.index("/")
        word = word[:path_index] + RELEASE_ID_PATTERN.sub("*", word[path_index:])
    if "://" not in word and (is_program or _FILE_OR_CODE.match(word) or SCRIPT_EXTENSION.search(word)):
        return word
    return re.sub(
        "[^/?&=:.]+", lambda match: "*" if _RANDOM_TOKEN.search(match[0]) else match[0], _IMAGE_TAG.sub(":*", word)
    )
