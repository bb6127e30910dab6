"""Expands the patterns under `include` to file paths."""

import glob
from collections.abc import Container, Sequence
from pathlib import Path

MAX_FILES = 1000

_ALTERNATE_SUFFIXES = {".yaml": ".yml", ".yml": ".yaml"}


def find_included_files(patterns: Sequence[str], config_path: Path) -> list[Path]:
    """Return the files that `patterns` match, in order, without duplicates and without `config_path` itself.

    Relative patterns start at the directory of `config_path`. Raises ValueError for a likely mistake in a pattern.
    """
    paths_by_real_path = {config_path.resolve(): config_path}
    for pattern in patterns:
        for path in _expand_pattern(config_path.parent, pattern):
            paths_by_real_path.setdefault(path.resolve(), path)
            if len(paths_by_real_path) > MAX_FILES + 1:
                raise ValueError(f"matches more than {MAX_FILES:,} files")
    for pattern in patterns:
        _reject_alternate_suffix(config_path.parent, pattern, paths_by_real_path)
    return list(paths_by_real_path.values())[1:]


def _expand_pattern(directory: Path, pattern: str) -> list[Path]:
    if not _is_glob(pattern):
        if (directory / pattern).is_dir():
            raise ValueError(f"{pattern} is a directory; write {Path(pattern, '*.yaml')}")
        return [directory / pattern]
    if "," in pattern:  # as in *.{yaml,yml}, which would silently match nothing
        raise ValueError(f"{pattern!r} has a comma; write several patterns as a list, in [ ]")
    # A misspelt or unmounted directory must not be mistaken for an empty one.
    literal_prefix = next(part for part in Path(pattern).parents if not _is_glob(str(part)))
    if not (directory / literal_prefix).is_dir():
        raise ValueError(f"the directory {directory / literal_prefix} does not exist")
    paths = (directory / name for name in glob.glob(pattern, root_dir=directory, recursive=True))
    return sorted(path for path in paths if not path.is_dir())


def _reject_alternate_suffix(directory: Path, pattern: str, included_paths: Container[Path]) -> None:
    """Raise ValueError if `*.yaml` skips a `.yml` file, or the reverse, since its jobs would be unmonitored."""
    if _is_glob(pattern) and (suffix := _ALTERNATE_SUFFIXES.get(Path(pattern).suffix)):
        alternate_pattern = str(Path(pattern).with_suffix(suffix))
        for path in _expand_pattern(directory, alternate_pattern):
            if path.resolve() not in included_paths:
                raise ValueError(f"{pattern} does not match {path}; rename it, or include {alternate_pattern} too")


def _is_glob(pattern: str) -> bool:
    return glob.escape(pattern) != pattern
