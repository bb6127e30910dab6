"""Name a crontab entry from its own line and comment, and detect different commands that get the same name."""

import re
from collections import defaultdict

from jobwatch_exporter.instrumentation.crontab.parser import CrontabEntry
from jobwatch_exporter.instrumentation.shell.job_names import derive_unique_job_name, sanitize_name
from jobwatch_exporter.instrumentation.wrapper_invocations import find_invocations
from jobwatch_exporter.protocol.shell.lexer import ShellVariables, tokenize_line

_MAX_COMMENT_NAME_LENGTH = 100
# Ansible writes `None` for a job that has no name.
_NAME_COMMENT = re.compile(r"\s*#\s*(jobwatch|Ansible|Puppet Name|Chef Name):(?!\s*None\s*$)(.*)")


def get_entry_name(entry: CrontabEntry, preceding_comment: str, crontab_owner: str) -> str:
    """Return the job name of `entry`. It includes the user, unless that is root or a `# jobwatch:` comment sets it."""
    user = (entry.user or crontab_owner).partition(":")[0]
    user = "" if user == "root" else user
    trailing_comments = [token.text for token in tokenize_line(entry.command) if token.kind == "comment"]
    for comment in (*trailing_comments, preceding_comment):
        if (match := _NAME_COMMENT.match(comment)) and (name := sanitize_name(match[2], _MAX_COMMENT_NAME_LENGTH)):
            return f"{name}-{sanitize_name(user)}" if user and match[1] != "jobwatch" else name
    return derive_unique_job_name(entry.command, user)


class NameCollisionDetector:
    """Find the new job names that different commands of one crontab would share."""

    def __init__(self) -> None:
        self._locations_by_name = defaultdict[str, dict[object, str]](dict)  # of each distinct command
        self._new_names: dict[str, tuple[str, object]] = {}  # the name and the command, by location

    def add_entry(self, location: str, entry: CrontabEntry, variables: ShellVariables, new_name: str = "") -> None:
        """Record the wrapped `entry`. `new_name` is empty if the input had it wrapped already."""
        command, invocations = entry.command, find_invocations(entry.command, variables)
        for invocation in invocations:
            command = command.replace(invocation.text, "")
        words = " ".join(token.text for token in tokenize_line(command) if token.kind != "comment").split()
        values = map(variables.get, ("CRON_TZ", *re.findall(r"\$\{?(\w+)", command)))
        identity = entry.user, entry.stdin, *words, *values
        if new_name:
            self._new_names[location] = new_name, identity
        for name in [new_name] if new_name else [invocation.options.name for invocation in invocations]:
            self._locations_by_name[name].setdefault(identity, location)

    def find_collisions(self) -> dict[str, str]:
        """Return a message, by location, for each newly wrapped line that shares a name with a different command."""
        collisions = {}
        for location, (name, identity) in self._new_names.items():
            other_locations = (value for key, value in self._locations_by_name[name].items() if key != identity)
            if other_location := next(other_locations, None):
                cause = f"a different command at {other_location} also has the name {name!r}"
                collisions[location] = f"{cause}; put a comment `# jobwatch: NAME` above each line"
        return collisions
