"""Recover the environment and the ignored signals that the wrapper inherited. Both sh and Python change them."""

import os
import signal
from contextlib import suppress

# Set by launcher.sh: its mask of ignored signals and its original environment, both in hex.
_STATE_VARIABLE = "JOBWATCH_LAUNCHER_STATE"
# Programs whose children inherit the set of signals that they ignore.
_SIGNAL_PRESERVING_PARENTS = b"sh ash bash dash ksh zsh flock run-parts time timeout systemd".split()


class InheritedState:
    """The `environment` that the bare command would have, and the `default_signals` to reset to their default action.

    Python ignores SIGPIPE and SIGXFSZ at startup. In the C locale, as under cron, it also sets LC_CTYPE.
    """

    def __init__(self) -> None:
        mask_hex, _, environment_hex = os.environ.pop(_STATE_VARIABLE, "").partition(" ")
        self.environment = _parse_environment(read_file_or_empty("/proc/self/environ")) or dict(os.environb)
        self.environment.pop(_STATE_VARIABLE.encode(), None)
        if environment_hex:
            self.environment = _restore_environment(bytes.fromhex(environment_hex), self.environment)
        ignored_mask = int(mask_hex, 16) if mask_hex else _infer_ignored_mask()
        self.default_signals = [
            number for number in (signal.SIGPIPE, signal.SIGXFSZ) if not ignored_mask & (1 << (number - 1))
        ]


def read_file_or_empty(path: str) -> bytes:
    """Return the contents of `path`, or b"" if it cannot be read, as on a system without /proc."""
    with suppress(OSError), open(path, "rb") as file:
        return file.read()
    return b""


def _parse_environment(data: bytes) -> dict[bytes, bytes]:
    return dict(entry.partition(b"=")[::2] for entry in data.split(b"\0") if entry.find(b"=") > 0)


def _restore_environment(data: bytes, current_environment: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Decode the launcher's `data`, in which a name without `=` stands for its value in `current_environment`."""
    environment = {}
    for entry in data.split(b"\0"):
        name, equals_sign, value = entry.partition(b"=")
        if name and (equals_sign or name in current_environment):
            environment[name] = value if equals_sign else current_environment[name]
    return environment


def _infer_ignored_mask() -> int:
    """Return the parent's mask of ignored signals if its children inherit that, or else 0."""
    lines = read_file_or_empty(f"/proc/{os.getppid()}/status").splitlines()
    parent_status = dict(line.partition(b":\t")[::2] for line in lines)
    is_mask_inherited = parent_status.get(b"Name") in _SIGNAL_PRESERVING_PARENTS
    return int(parent_status.get(b"SigIgn", b"0"), 16) if is_mask_inherited else 0
