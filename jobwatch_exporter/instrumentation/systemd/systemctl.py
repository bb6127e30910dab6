"""Query the running systemd manager through `systemctl`."""

import re
import subprocess
from collections import defaultdict
from typing import NamedTuple

from jobwatch_exporter.model.scan_result import SourceError

_SYSTEMCTL_TIMEOUT_SECONDS = 60
_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
_SECONDS_PER_UNIT |= {"month": 2_629_800, "y": 31_557_600}


class Unit(NamedTuple):
    """A unit's properties as loaded by systemd, with defaults and drop-ins applied."""

    properties: dict[str, list[str]]

    @property
    def name(self) -> str:
        return self.get("Id")

    def get(self, name: str) -> str:
        """Return the values of the property `name` joined by spaces, or "" if it is not set."""
        return " ".join(self.properties.get(name, ()))


class SystemctlClient(NamedTuple):
    """Run read-only systemctl commands. Every method raises SourceError if systemctl fails."""

    is_user_scope: bool = False  # query the user's service manager instead of the system's

    @property
    def scope(self) -> str:
        return "--user" if self.is_user_scope else "--system"

    def list_timers(self) -> list[Unit]:
        """Return all timers, sorted by name.

        The pattern `*.timer` matches only loaded units, so unit files are listed too, to find timers that never
        started.
        """
        unit_files = re.findall(r"(?m)^\S*[^@\s]\.timer(?= )", self._run_systemctl("list-unit-files", "--full"))
        timers = {timer.name: timer for timer in self.show_units("*.timer", *unit_files)}
        return [timer for _, timer in sorted(timers.items()) if timer.get("LoadState") != "not-found"]

    def show_units(self, *patterns: str) -> list[Unit]:
        """Return the units that match `patterns`, which are names or globs."""
        units = []
        for block in self._run_systemctl("show", "--all", "--", *patterns).split("\n\n") if patterns else ():
            properties = defaultdict(list)
            for name, value in re.findall(r"(?m)^(\w+)=(.*)", block):
                properties[name].append(value)
            units.append(Unit(properties))
        return [unit for unit in units if unit.name]

    def find_service(self, name: str) -> Unit:
        """Return the unit `name`, or the unit that it activates if it is a timer."""
        units = self.show_units(name)
        if len(units) != 1 or units[0].get("LoadState") != "loaded":
            raise SourceError(f"systemd has no loaded unit {name!r}; `systemctl list-timers` lists the timers")
        return self.find_service(units[0].get("Unit")) if units[0].get("Unit") else units[0]

    def read_settings(self, name: str, *, include_drop_in: bool = True) -> dict[str, list[str]]:
        """Return the values of each key in the unit `name` and its drop-ins, optionally without our jobwatch.conf.

        This parses `systemctl cat`, because `systemctl show` drops the quotes in commands, and omits conditions.
        """
        text = self._run_systemctl("cat", "--", name)
        text = text if include_drop_in else re.sub(r"(?ms)^# /[^\n]*\.d/jobwatch\.conf$.*?(?=^# /|\Z)", "", text)
        text = re.sub(r"(?<!\\)((?:\\\\)*)\\\n", r"\1 ", re.sub(r"(?m)^[ \t]*[#;].*\n", "", text))
        settings: dict[str, list[str]] = defaultdict(list)
        for key, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=(.*)", text):
            settings[key] = [*settings[key], value.strip()] if value.strip() else []  # an empty value resets the list
        return settings

    def _run_systemctl(self, *arguments: str) -> str:
        command = ["systemctl", self.scope, "--no-pager", *arguments]
        try:
            result = subprocess.run(
                command, capture_output=True, errors="surrogateescape", timeout=_SYSTEMCTL_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SourceError(f"systemctl could not be run: {error}") from None
        if result.returncode:
            raise SourceError(f"systemctl {arguments[0]} failed: {result.stderr.strip()}")
        return result.stdout


def parse_time_span(time_span: str) -> float:
    """Return the seconds in a time span as `systemctl show` prints it, such as `1h 30min`."""
    parts = re.findall(r"([0-9.]+)([a-z]+)", time_span)
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
