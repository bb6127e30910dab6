"""Avoid imports that a report does not need. This affects the whole process, so the library must not use it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# These modules and their submodules are imported at their first use, which for most of them never comes. The list
# includes those that the standard library marks as lazy, because the filter also decides for such imports.
_DEFERRED_MODULES = (
    "_colorize annotationlib ast asyncio base64 concurrent.futures copy email.base64mime email.charset email.header "
    "email.quoprimime encodings.idna heapq importlib.metadata inspect pathlib redis.asyncio secrets ssl tokenize "
    "traceback urllib.parse uuid"
)
_DEFERRED_PREFIXES = tuple(f"{module_name}." for module_name in _DEFERRED_MODULES.split())


@contextmanager
def defer_unused_imports() -> Iterator[None]:
    """Make the imports of _DEFERRED_MODULES lazy during the block. Does nothing before Python 3.15."""
    if not hasattr(sys, "set_lazy_imports"):
        yield
        return
    sys.set_lazy_imports_filter(_should_defer_import)
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)


def import_http_client() -> None:
    """Import `http.client` without `ssl`. `HttpTransport` starts TLS itself, and needs `ssl` only for an https URL."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]  # makes the import raise ImportError
        try:
            import http.client  # noqa: F401
        finally:
            del sys.modules["ssl"]


def _should_defer_import(_importer_name: str | None, module_name: str, imported_names: tuple[str, ...] | None) -> bool:
    # `from package import name` may import a submodule.
    return all(f"{module_name}.{name}.".startswith(_DEFERRED_PREFIXES) for name in imported_names or ("",))
