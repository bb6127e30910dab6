"""Recognize the parts of a path that differ between the releases of one application."""

import re

RELEASE_ID_PATTERN = re.compile(
    r"""
    (?<=/releases/) [^/]+
    | (?<![a-z0-9]) (?=[a-z]*[0-9]) (?: [0-9a-f]{6,} | [0-9a-z]{32} ) (?![a-z0-9])  # a timestamp, commit or Nix hash
    | [0-9]+ (?: [.-][0-9]+ )+  # a version or a date
    """,
    re.VERBOSE,
)
