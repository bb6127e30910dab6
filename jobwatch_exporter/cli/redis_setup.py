"""The Redis files of `jobwatch init`: a config with a password, a private data directory, and the env files."""

import json
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from jobwatch_exporter import resources
from jobwatch_exporter.protocol import env_file

CONFIG_FILENAME = "redis.conf"
ENV_FILENAME = "redis.env"
DATA_PATH = "data/redis"

# A Redis without a password accepts any password for the user `default`, but rejects one with no username. So this
# URL does not interrupt the reports to a Redis that already runs on the default port.
_URL_TEMPLATE = "redis://default:{password}@127.0.0.1:6379/0"
_GENERATED_URL_PATTERN = re.compile(r"redis://default:([0-9a-f]{64})@127\.0\.0\.1:\d+/0")
_DEFAULT_DATA_NAMES = ("appendonlydir", "appendonly.aof", "dump.rdb")  # what Redis writes to its working directory

_PRIVATE_SETTINGS = """
# Redis stores the output of jobs, so only this account may read this file or the data directory.
# {env_filename} has the same password, for the commands and the jobs.
bind 127.0.0.1
requirepass {password}
dir {data_directory}
"""


class RedisSetup(NamedTuple):
    """What `init` must create for Redis. Only the owner may have access to any of it."""

    files: dict[Path, str]  # the text of each file, in the order of creation; an existing file is kept
    data_directory: Path | None = None
    notice: str = ""  # a step that is left to the user


def plan_redis_setup(output_directory: Path) -> RedisSetup:
    """Return the Redis files for the absolute path `output_directory`, without writing any.

    The plan never changes an existing installation's password, its data directory, or the URL that its jobs use.
    """
    config_path, env_path = output_directory / CONFIG_FILENAME, output_directory / ENV_FILENAME
    if os.path.lexists(config_path):
        return RedisSetup({config_path: ""}, notice=_check_existing_config(config_path))
    data_directory = output_directory / DATA_PATH
    if data_names := [name for name in _DEFAULT_DATA_NAMES if (output_directory / name).exists()]:
        notice = (
            f"{config_path} was not written, because Redis would start without the data in {', '.join(data_names)}. "
            f"Stop Redis, move that data to {data_directory}, and run `jobwatch init` again."
        )
        return RedisSetup({}, notice=notice)

    default_paths = [Path(env_file.get_user_path()), Path(env_file.get_system_path())]
    existing_paths = [path for path in default_paths if os.path.lexists(path)]
    password = _read_generated_password(env_path)
    if not password and os.path.lexists(env_path):
        return RedisSetup({}, notice=f"{config_path} was not written, because {env_path} has no password from `init`.")
    active_password = _read_generated_password(existing_paths[0]) if existing_paths else ""
    password = password or active_password or secrets.token_hex(32)
    env_text = f"{env_file.REDIS_URL_VARIABLE}={_URL_TEMPLATE.format(password=password)}\n"
    files, notice = {env_path: env_text}, ""

    # `init /etc/jobwatch` is for the systemd units, which read the system's file.
    default_path = default_paths[1] if output_directory == default_paths[1].parent else default_paths[0]
    variables = (*env_file.URL_VARIABLES, env_file.ENV_FILE_VARIABLE)
    if variable := next((name for name in variables if os.environ.get(name, "").strip()), ""):
        notice = f"${variable} is set, so {default_path} was not written. {_format_env_hint(env_path, default_path)}"
    elif existing_paths and password != active_password:
        notice = f"{existing_paths[0]} exists, and was not changed. {_format_env_hint(env_path, existing_paths[0])}"
    elif not existing_paths and (output_directory / "config.yaml").exists():
        notice = f"config.yaml exists, so {default_path} was not written. {_format_env_hint(env_path, default_path)}"
    elif not os.path.lexists(default_path) and not _can_create_file(default_path):  # as in a container
        notice = f"This account cannot write {default_path}. The Redis URL is in {env_path}."
    else:
        files[default_path] = env_text
    files[config_path] = resources.REDIS_CONFIG.read_text() + _PRIVATE_SETTINGS.format(
        env_filename=ENV_FILENAME, password=password, data_directory=json.dumps(str(data_directory), ensure_ascii=False)
    )
    return RedisSetup(files, data_directory, notice)


def _check_existing_config(path: Path) -> str:
    """Return a notice if the Redis config at `path` certainly sets no password, or else ""."""
    if not os.access(path, os.R_OK) or re.search(rb"(?mi)^\s*(requirepass|user|aclfile|include)\s", path.read_bytes()):
        return ""
    return (
        f"{path} sets no password, so every local account can read job output from that Redis. "
        f"To add one, stop Redis, delete the file, move Redis's data to {path.parent / DATA_PATH}, "
        "and run `jobwatch init` again."
    )


def _read_generated_password(path: Path) -> str:
    """Return the password that an earlier `init` wrote to the env file at `path`, or "" if there is none."""
    try:
        url = env_file.read_env_file(str(path)).values.get(env_file.REDIS_URL_VARIABLE, "")
    except env_file.EnvFileError:
        return ""
    return match[1] if (match := _GENERATED_URL_PATTERN.fullmatch(url)) else ""


def _can_create_file(path: Path) -> bool:
    existing_parent = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    return existing_parent.is_dir() and os.access(existing_parent, os.W_OK | os.X_OK)


def _format_env_hint(env_path: Path, default_path: Path) -> str:
    return f"To use the Redis of {CONFIG_FILENAME}, copy the line in {env_path} to {default_path}, with mode 600."
