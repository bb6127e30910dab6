"""Expands `${NAME}` in config values from the environment."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote

_VARIABLE_PATTERN = re.compile(r"\$(\$?)\{([A-Za-z_][A-Za-z0-9_]*)\}")
_URL_PATTERN = re.compile(r"\s*[^\s/]+://")
# The userinfo before the @, or a query parameter such as password=.
_URL_CREDENTIALS_PATTERN = re.compile(r"(?<=://)[^/?]*@|[?&]\w*(?:password|username)=[^&]*")


@dataclass(frozen=True)
class UnsetVariable:
    """Replaces a value that references an unset variable, until the value's field is validated."""

    name: str
    is_required: bool  # false for a secret that the current command does not use


def expand_variables(text: str, environment: Mapping[str, str]) -> str:
    """Replace each `${NAME}` in `text`, and unescape `$${NAME}`. Raises KeyError(NAME) for an unset variable."""

    def expand_variable(match: re.Match[str]) -> str:
        escape_prefix, name = match.groups()
        if escape_prefix:
            return match.group()[1:]
        credential_matches = _URL_CREDENTIALS_PATTERN.finditer(text) if _URL_PATTERN.match(text) else ()
        if any(credentials.start() <= match.start() < credentials.end() for credentials in credential_matches):
            # An unencoded @ or / in a password would end the userinfo, and a % would be decoded.
            return quote(environment[name], safe=":", errors="surrogateescape")
        return environment[name]

    return _VARIABLE_PATTERN.sub(expand_variable, text)
