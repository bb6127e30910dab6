"""Discover the jobs that a Python package declares with `Monitor.job`."""

import os
import pkgutil
import re
import time
import traceback
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path

from jobwatch_exporter.model.job_declarations import JOB_DECLARATIONS
from jobwatch_exporter.model.job_settings import get_schedule_kinds, parse_settings
from jobwatch_exporter.model.scan_result import ScanResult, SourceError
from jobwatch_exporter.schedule import Schedule
from jobwatch_exporter.schedule.dialect_comparison import build_dialect_notes

_SETTINGS_MODULE_PATTERN = re.compile(rb"""DJANGO_SETTINGS_MODULE["']\s*,\s*["']([\w.]+)["']""")


def scan_packages(source: str, packages: Sequence[str], timezone: str | None = None) -> ScanResult:
    """Import every module of `packages`, and return the jobs that they declare. No job is called.

    `timezone` is the default for declarations that have a schedule. Raises SourceError if any import fails.
    """
    visited_paths: set[Path] = set()
    _detect_django_settings(Path("manage.py"))
    failures = [failure for package in packages for failure in _import_recursively(package, visited_paths)]
    if failures:
        raise SourceError("\n".join(failures))
    scan_result = ScanResult(source)
    prefixes = tuple(f"{package}." for package in packages)
    schedules: dict[str, Schedule] = {}
    for module, qualified_name, settings in list(JOB_DECLARATIONS.values()):
        location = f"{module}.{qualified_name}"
        if not f"{module}.".startswith(prefixes):
            scan_result.unmonitored_entries.append((location, "it is outside the package; add a --package for it"))
            continue
        if timezone and get_schedule_kinds(settings):
            settings = {"timezone": timezone} | settings
        scan_result.add_definition(location, settings)
        if schedule := parse_settings(settings)[0].get("schedule"):
            schedules[str(settings["name"])] = schedule
    scan_result.warnings += build_dialect_notes(schedules, time.time())
    return scan_result


def _detect_django_settings(manage_path: Path) -> None:
    """Set DJANGO_SETTINGS_MODULE from the manage.py at `manage_path`, unless it is already set."""
    if manage_path.is_file() and (match := _SETTINGS_MODULE_PATTERN.search(manage_path.read_bytes())):
        os.environ.setdefault("DJANGO_SETTINGS_MODULE", match[1].decode())


def _set_up_django() -> None:
    """Call `django.setup()` if DJANGO_SETTINGS_MODULE is set and the app registry is not ready.

    Django models cannot be imported before that. This runs before each import, because any imported module may set the
    variable.
    """
    try:
        if os.environ.get("DJANGO_SETTINGS_MODULE") and not import_module("django.apps").apps.ready:
            import_module("django").setup()
    except (Exception, SystemExit) as error:
        raise SourceError(f"cannot set up Django: {_format_error(error)}") from None


def _import_recursively(name: str, visited_paths: set[Path]) -> Iterator[str]:
    """Import the module `name` and its submodules, and yield an error message for each import that fails."""
    _set_up_django()
    try:
        module = import_module(name)
    except (Exception, SystemExit) as error:
        yield f"cannot import {name}: {_format_error(error)}"
        return
    for directory in map(Path, getattr(module, "__path__", ())):
        if directory.resolve() not in visited_paths:  # a symlink may form a cycle
            visited_paths.add(directory.resolve())
            for child in _list_submodules(directory):
                yield from _import_recursively(f"{name}.{child}", visited_paths)


def _list_submodules(directory: Path) -> list[str]:
    names = {module.name for module in pkgutil.iter_modules([str(directory)])}
    # pkgutil omits namespace packages, which have no __init__.py.
    names |= {
        path.name
        for path in directory.glob("*")
        if path.name.isidentifier() and path.is_dir() and any(path.rglob("*.py"))
    }
    # Importing __main__ would start the program.
    return sorted(names - {"__main__"})


def _format_error(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    location = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"
