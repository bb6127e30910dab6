"""Run one ZooKeeper session, which reads a namespace and then rereads the znodes that change.

kazoo's TreeCache is unsuitable: it creates its root node if that is missing, and it watches every stale server node.
"""

import logging
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any

from kazoo.client import KazooClient
from kazoo.exceptions import AuthFailedError, ConnectionLoss, NoAuthError, NoNodeError

from jobwatch_exporter.config.sources import ElasticJobSettings
from jobwatch_exporter.model.scan_result import SourceError
from jobwatch_exporter.sources.base import SourceSink
from jobwatch_exporter.sources.elasticjob.namespace_tracker import NamespaceTracker
from jobwatch_exporter.sources.elasticjob.znode_reader import SESSION_TIMEOUT_SECONDS, ZnodeReader

CONNECT_TIMEOUT_SECONDS = 4
# Events that arrive within this interval are processed as one batch.
_DEBOUNCE_SECONDS = 0.05
_POLL_INTERVAL_SECONDS = 0.25
_MAX_STALE_WATCHES = 5000  # at this count the session ends, which clears them

# kazoo logs every failed connection attempt, and at its lowest log level every request, including the password.
_NULL_LOGGER = logging.Logger("kazoo", logging.CRITICAL + 1)


def run_session(settings: ElasticJobSettings, sink: SourceSink) -> None:
    """Publish the namespace's jobs and runs to `sink` until it is stopped or too many watches are stale.

    Raises SourceError on any failure, including a disconnection.
    """
    client = KazooClient(
        settings.servers,
        timeout=SESSION_TIMEOUT_SECONDS,
        auth_data=[("digest", settings.digest)] if settings.digest else None,
        logger=_NULL_LOGGER,
    )
    disconnect_event = threading.Event()
    try:
        # With several servers, allow enough time to fail over from one that hangs.
        connect_timeout = SESSION_TIMEOUT_SECONDS if "," in settings.servers else CONNECT_TIMEOUT_SECONDS
        if not client.start_async().wait(connect_timeout):
            raise ConnectionLoss
        client.add_listener(lambda _: disconnect_event.set())
        _watch_namespace(client, settings, sink, disconnect_event)
    except Exception as error:
        raise SourceError(_describe_error(error, settings)) from None
    finally:
        # client.stop() blocks on a hung server, which must not delay the error.
        threading.Thread(target=_close_client, args=[client], daemon=True).start()


def _watch_namespace(
    client: Any, settings: ElasticJobSettings, sink: SourceSink, disconnect_event: threading.Event
) -> None:
    events: SimpleQueue[tuple[str | None, float]] = SimpleQueue()
    reader = ZnodeReader(client, lambda event: events.put((event.path, sink.now())))
    root = f"/{settings.namespace}"
    tracker = NamespaceTracker(reader, settings.name, root, sink.now)
    event_times = {root: 0.0}
    while not sink.stop_event.is_set() and tracker.stale_watch_count < _MAX_STALE_WATCHES:
        if disconnect_event.is_set() or not client.connected:
            raise ConnectionLoss
        if event_times:
            runs = tracker.process_events(event_times)
            sink.publish_update(tracker.definition_set, runs)
        event_times = _collect_events(events)


def _collect_events(events: SimpleQueue[tuple[str | None, float]]) -> dict[str, float]:
    """Wait for a batch of events, and return the time of the first event for each path. Empty on a timeout."""
    try:
        event_batch = [events.get(timeout=_POLL_INTERVAL_SECONDS)]
    except Empty:
        return {}
    time.sleep(_DEBOUNCE_SECONDS)
    event_batch += [events.get() for _ in range(events.qsize())]
    return {path: notified_at for path, notified_at in reversed(event_batch) if path}


def _close_client(client: Any) -> None:
    client.stop()
    client.close()


def _describe_error(error: Exception, settings: ElasticJobSettings) -> str:
    server_description = f"ZooKeeper at {settings.servers}"
    if isinstance(error, NoNodeError):
        return f"{server_description} has no namespace {settings.namespace!r}"
    if isinstance(error, NoAuthError | AuthFailedError):
        return f"{server_description} denies read access to namespace {settings.namespace!r}; check digest"
    return f"{server_description} is unreachable ({type(error).__name__})"
