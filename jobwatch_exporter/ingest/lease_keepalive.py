"""Renew the run leases of reporters that are alive, but too busy to renew them.

Native code that holds Python's GIL, or a blocking call under gevent, stops a reporter's thread. Its connection to
Redis or to this exporter stays open until the process dies, so an open connection is evidence that it is alive.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

from jobwatch_exporter.error_tracker import ErrorTracker
from jobwatch_exporter.ingest.run_writer import RunWriter
from jobwatch_exporter.model.run_record import OpenRun
from jobwatch_exporter.protocol.constants import CONNECTION_PREFIX, IDLE_THRESHOLD, REPORTER_ID_LENGTH
from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.cluster import list_nodes
from jobwatch_exporter.storage.connection import REDIS_ERRORS
from jobwatch_exporter.storage.connection_manager import ConnectionManager
from jobwatch_exporter.storage.errors import is_permanent_error

KEEPALIVE_INTERVAL = 5.0

log = logging.getLogger(__name__)


class LeaseKeepalive:
    def __init__(
        self,
        connections: ConnectionManager,
        run_writer: RunWriter,
        get_open_runs: Callable[[], Iterable[tuple[str, str, OpenRun]]],
        get_http_reporter_ids: Callable[[], Iterable[str]],
    ) -> None:
        """`get_open_runs` gives each run with its job name and shard, as last read from Redis."""
        self._connections = connections
        self._run_writer = run_writer
        self._get_open_runs = get_open_runs
        self._get_http_reporter_ids = get_http_reporter_ids
        self._error_tracker = ErrorTracker(log)

    async def run_forever(self) -> None:
        while True:
            await asyncio.sleep(KEEPALIVE_INTERVAL)
            try:
                await self._renew_leases()
            except Exception:
                log.exception("cannot renew the leases of busy reporters")

    async def _renew_leases(self) -> None:
        """Renew each lease that has been idle for IDLE_THRESHOLD and whose reporter is still connected."""
        cutoff_millis = (self._connections.clock.now() - IDLE_THRESHOLD) * 1000
        renewals = [
            Report(name, shard, "alive", run.id, time.monotonic())
            for name, shard, run in self._get_open_runs()
            if run.renewed_at and run.renewed_at < cutoff_millis
        ]
        if renewals:
            reporter_ids = await asyncio.to_thread(self._list_redis_reporter_ids)
            reporter_ids.update(self._get_http_reporter_ids())
            await self._run_writer.submit_reports(
                [report for report in renewals if report.run_id[:REPORTER_ID_LENGTH] in reporter_ids]
            )

    def _list_redis_reporter_ids(self) -> set[str]:
        """Return the ids of the reporters that are connected to any reachable node. Blocks."""
        connection = self._connections.get_connection("keepalive")
        client_names: list[str] = []
        # Reconnect each time: commands for a specific node never make redis-py notice a failover.
        with closing(connection), suppress(*REDIS_ERRORS):  # the engine logs an unreachable Redis
            for node in list_nodes(connection):
                try:
                    client_names += [client["name"] for client in node.get_client(connection).client_list("normal")]
                except REDIS_ERRORS as error:
                    if is_permanent_error(error):
                        message = f"a busy process may count as killed: {connection.format_error(error)}"
                        self._error_tracker.record_error(node, message)
                else:
                    self._error_tracker.record_success(node)
        return {name.removeprefix(CONNECTION_PREFIX) for name in client_names if name.startswith(CONNECTION_PREFIX)}
