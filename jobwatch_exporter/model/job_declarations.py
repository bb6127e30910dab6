"""The jobs that this process has declared with `Monitor.job`, which `jobwatch register` reads.

This is a registry, not an attribute of the function, because an outer decorator such as Celery's replaces the function
with another object.
"""

from typing import Any, NamedTuple


class JobDeclaration(NamedTuple):
    """The location and the settings of one `Monitor.job` declaration."""

    module: str
    qualified_name: str
    settings: dict[str, Any]  # with the keys of config.yaml; not yet validated


# Keyed by (module, qualified name, job name), so that a repeated declaration adds no entry.
JOB_DECLARATIONS: dict[tuple[str, str, str], JobDeclaration] = {}
