"""The exporter's engine and discovery in the test's process, driven cycle by cycle and with no HTTP server."""

import time

from jobwatch_exporter.discovery.job_discovery import JobDiscovery
from jobwatch_exporter.engine.engine import EvaluationEngine
from jobwatch_exporter.engine.reconciler import Reconciler
from jobwatch_exporter.engine.redis_health import RedisHealth
from jobwatch_exporter.ingest.observed_run_writer import ObservedRunWriter
from jobwatch_exporter.ingest.run_writer import RunWriter
from jobwatch_exporter.storage.connection_manager import ConnectionManager


def start_observed_run_writer(connections, discovery):
    run_writer = RunWriter(connections, discovery.catalogue.index.find_job)
    writer = ObservedRunWriter(connections, run_writer, lambda: discovery.runners.values())
    writer.start()
    return writer


class EngineHarness:
    """Applies each cycle's pending writes, as EngineService does."""

    def __init__(self, config, persist=True):
        self._connections = ConnectionManager(config.redis)
        self.engine = EvaluationEngine(config, self._connections, is_read_only=not persist)
        self._writer = persist and start_observed_run_writer(self._connections, self.engine.discovery)
        self.plain_runs = []  # the runs of plain keys that EngineService would add to the history

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def read_snapshot(self, evaluation_time=None):
        snapshot, writes = self.engine.run_cycle(evaluation_time)
        self._apply_writes(writes)
        return snapshot

    def sync_state(self):
        """Run an idle cycle, and return whether a full cycle is due."""
        is_cycle_due, writes = self.engine.run_idle_cycle()
        self._apply_writes(writes)
        return is_cycle_due

    def _apply_writes(self, writes):
        self.engine.apply_writes(writes)
        self.plain_runs += writes.plain_runs

    def close(self):
        if self._writer:
            self._writer.close()
        self.engine.close()
        self._connections.close()


class CatalogueHarness:
    """Discovery without the rest of the engine. Its other attributes are those of the latest catalogue."""

    def __init__(self, config, persist=True):
        self._connections = ConnectionManager(config.redis)
        self._connections.clock.sync(time.time(), time.monotonic())  # the test's Redis uses this machine's clock
        self.discovery = JobDiscovery(config, self._connections.clock)
        self._reconciler = Reconciler()
        self._writer = persist and start_observed_run_writer(self._connections, self.discovery)
        self.apply_config = self.discovery.apply_config
        self.wait_for_sources = self.discovery.wait_for_sources

    def __getattr__(self, name):
        return getattr(self.discovery.catalogue, name)

    @property
    def jobs(self):
        """The jobs without the removed ones, which are in `removed_shards`."""
        return self.discovery.catalogue.get_defined_jobs()

    def refresh(self, connection):
        self.discovery.load(connection)
        if self._writer:
            self._reconciler.flush_caches(connection, RedisHealth(), [self.discovery.definition_cache])

    def close(self):
        if self._writer:
            self._writer.close()
        self.discovery.close()
        self._connections.close()
