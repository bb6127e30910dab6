"""Determine from /proc whether a detached process would outlive the job. Without /proc, it is assumed to."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from jobwatch_exporter.client.detached.handoff import COMMAND_PREFIX

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO, a constant of the kernel
# Daemons that outlive their jobs, and leave a job's remaining processes running.
_CRON_DAEMONS = {"cron", "crond", "atd", "fcron", "supercronic"}
# Programs that exit when their command does, even if the command has its own session.
_COMMAND_RUNNERS = {"sh", "ash", "bash", "dash", "dumb-init", "runuser", "script", "setsid", "su", "sudo"}
_SERVICE_CGROUP_PATTERN = re.compile(r"/(?!(?:cron|crond|cronie|atd)\.service$)[^/]+\.service$")
# Schedulers that kill a job's cgroup, and may run the job in the host's PID namespace.
_JOB_CGROUP_PATTERN = re.compile(r"kubepods|slurm|nomad")


class ProcessInfo(NamedTuple):
    pid: int
    name: str
    session_id: int


def can_outlive_job() -> bool:
    """Return whether a process that this one detaches would keep running after the job has ended."""
    is_in_container = False
    with suppress(OSError):
        is_in_container = os.readlink("/proc/self/ns/pid") != _HOST_PID_NAMESPACE
    return not is_killed_with_job(list(_read_ancestry()), _read_proc_file("self/cgroup"), is_in_container)


def is_killed_with_job(ancestry: Sequence[ProcessInfo], cgroups: str, is_in_container: bool) -> bool:
    """Return whether the job's container or cgroup ends with the job, which kills every process in it.

    `ancestry` starts with the reporting process, and `cgroups` is the content of its /proc/self/cgroup.
    """
    if any(process.name in _CRON_DAEMONS for process in ancestry[1:]):
        return False
    cgroup_paths = re.findall(r"(?m)^\d+:(?:name=systemd)?:(.*)$", cgroups)
    if any(_SERVICE_CGROUP_PATTERN.search(path) for path in cgroup_paths):
        return True
    if not is_in_container:
        return any(_JOB_CGROUP_PATTERN.search(path) for path in cgroup_paths)
    # A command of `docker exec` does not descend from PID 1. A daemon such as sshd starts a session for each command.
    return not ancestry or (
        ancestry[-1].pid == 1
        and all(
            parent.session_id == child.session_id or parent.name in _COMMAND_RUNNERS
            for child, parent in pairwise(ancestry)
        )
    )


def is_delivery_in_progress() -> bool:
    """Return whether a detached process is delivering the reports of an exited worker of this process."""
    with suppress(OSError):
        for pid in filter(str.isdigit, os.listdir("/proc")):
            arguments = _read_proc_file(f"{pid}/cmdline").rstrip("\0").split("\0")
            if (
                tuple(arguments[:-2]) == COMMAND_PREFIX
                and arguments[-1] == str(os.getpid())
                and not _read_proc_file(f"{arguments[-2]}/cmdline")
            ):
                return True
    return False


def _read_ancestry() -> Iterator[ProcessInfo]:
    """Yield this process and its ancestors, as far as they are visible."""
    pid = "self"
    while stat_match := re.match(r"(?s)(\d+) \((.*)\) \S (\d+) -?\d+ (-?\d+) ", _read_proc_file(f"{pid}/stat")):
        yield ProcessInfo(int(stat_match[1]), stat_match[2], int(stat_match[4]))
        pid = stat_match[3]


def _read_proc_file(relative_path: str) -> str:
    with suppress(OSError), open(f"/proc/{relative_path}", "rb") as file:
        return file.read().decode(errors="replace")
    return ""
