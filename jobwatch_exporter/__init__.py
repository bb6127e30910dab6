"""A Prometheus exporter that alerts when a scheduled job stops, overruns or fails."""

# Import nothing at module level, not even `typing`: under `jobwatch run`, sys.path may still contain the job's
# directories, whose modules could shadow the standard library.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from jobwatch_exporter.client.monitor import Monitor
    from jobwatch_exporter.schedule import Schedule, ScheduleError

__version__ = "0.2.0"
__all__ = ["Monitor", "Schedule", "ScheduleError", "__version__"]

_LAZY_EXPORTS = {"Monitor": "client.monitor", "Schedule": "schedule", "ScheduleError": "schedule"}


def __getattr__(name: str) -> object:
    # Import each export on first use, so that a job loads only the modules that it needs.
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
