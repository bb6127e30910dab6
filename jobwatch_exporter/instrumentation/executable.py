"""Locate the installed `jobwatch` executable, which wrapped jobs must be able to start."""

import os
import stat
import sys
from pathlib import Path


def get_program_command() -> list[str]:
    """Return the command that starts jobwatch. Its path is absolute, because cron and systemd set a minimal PATH."""
    for script in Path(sys.argv[0]), Path(sys.executable).with_name("jobwatch"):
        if script.name == "jobwatch" and os.access(script, os.X_OK):
            return [os.path.abspath(script)]
    return [sys.executable, "-I", "-m", "jobwatch_exporter"]


def get_program_files() -> list[Path]:
    """Return the resolved paths of the jobwatch executable and of its Python interpreter."""
    return [Path(get_program_command()[0]).resolve(), Path(sys.executable).resolve()]


def is_program_world_executable() -> bool:
    """Return whether all users have execute permission on the program's files and their parent directories."""
    paths = {path for file in get_program_files() for path in (file, *file.parents)}
    return all(path.stat().st_mode & stat.S_IXOTH for path in paths)
