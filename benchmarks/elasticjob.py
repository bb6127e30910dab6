"""Benchmark of an ElasticJob registry of 10,000 shards, with and without stale servers."""

import json
import re
import subprocess
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import redis
from kazoo.client import KazooClient

from benchmarks.common import Measurement, create_workspace, measure_medians, read_memory_megabytes
from jobwatch_exporter.demo.servers import JOBWATCH_COMMAND, start_exporter, start_redis
from jobwatch_exporter.storage import keys
from tests.support.helpers import wait_until
from tests.support.zookeeper import send_admin_command, start_zookeeper

JOB_COUNT, SHARDS_PER_JOB, STALE_SERVER_COUNT = 100, 100, 1500
JOB_NAMES = [f"job-{index}" for index in range(JOB_COUNT)]
INSTANCE_ID = "10.0.0.1@-@7"


def run_benchmark() -> Iterator[Measurement]:
    with create_workspace() as (stack, directory):
        zookeeper = stack.enter_context(start_zookeeper(directory, heap_size="1g"))
        url = f"redis://{stack.enter_context(start_redis(directory)).address}"
        zookeeper_client = KazooClient(zookeeper.address)
        zookeeper_client.start()
        stack.callback(zookeeper_client.stop)
        config_paths = {}
        for namespace, stale_server_count in ("stale", STALE_SERVER_COUNT), ("clean", 0):
            _populate_registry(zookeeper_client, namespace, stale_server_count)
            entry = {"servers": zookeeper.address, "namespace": namespace, "timezone": "UTC"}
            config_paths[namespace] = directory / f"{namespace}.yaml"
            config_paths[namespace].write_text(
                json.dumps({"redis": {"url": url}, "discovery": {"elasticjob": [entry]}})
            )

        size_label = f"{JOB_COUNT * SHARDS_PER_JOB:,} shards and {JOB_COUNT * STALE_SERVER_COUNT:,} stale servers"
        baseline_name = "with no stale server"
        durations = measure_medians(
            3, lambda: _run_status_command(config_paths["stale"]), lambda: _run_status_command(config_paths["clean"])
        )
        yield f"`status`, {size_label}", durations[0], baseline_name, durations[1], "ms"

        redis_client = stack.enter_context(redis.Redis.from_url(url))
        memory_megabytes, watch_counts = {}, {}
        for namespace, config_path in config_paths.items():
            with start_exporter(config_path) as exporter:
                wait_until(partial(redis_client.hexists, keys.SOURCE_CHECKPOINTS, f"elasticjob:{namespace}"), 90)
                memory_megabytes[namespace] = read_memory_megabytes(exporter)
                server_stats = send_admin_command(zookeeper.port, "mntr")
                watch_counts[namespace] = int(re.findall(r"zk_watch_count\s+(\d+)", server_stats)[0])
                if namespace == "clean":
                    storage_delay = _simulate_shard_runs(zookeeper_client, namespace, redis_client)
        description = f"the exporter's memory, {size_label}"
        yield description, memory_megabytes["stale"], baseline_name, memory_megabytes["clean"], "MB"
        description = f"ZooKeeper's watches, {size_label}"
        yield description, watch_counts["stale"], baseline_name, watch_counts["clean"], "watches"
        description = f"until a run of each of {JOB_COUNT * SHARDS_PER_JOB:,} shards at once is stored"
        yield description, storage_delay, "the default grace", 180, "s"


def _populate_registry(zookeeper_client: Any, namespace: str, stale_server_count: int) -> None:
    zookeeper_client.create(f"/{namespace}")
    for name in JOB_NAMES:
        config = {"jobName": name, "cron": "0 0 2 * * ?", "shardingTotalCount": SHARDS_PER_JOB}
        nodes = dict.fromkeys(["", "/servers", "/instances", "/sharding"], "")
        nodes |= {"/config": json.dumps(config | {"monitorExecution": True})}
        nodes |= {f"/instances/{INSTANCE_ID}": "", "/servers/10.0.0.1": "ENABLED"}
        nodes |= {f"/servers/10.1.{index // 250}.{index % 250}": "ENABLED" for index in range(stale_server_count)}
        for shard in range(SHARDS_PER_JOB):
            nodes |= {f"/sharding/{shard}": "", f"/sharding/{shard}/instance": INSTANCE_ID}
        with zookeeper_client.transaction() as transaction:
            for path, value in nodes.items():
                transaction.create(f"/{namespace}/{name}{path}", value.encode())


def _run_status_command(config_path: Path) -> None:
    result = subprocess.run([*JOBWATCH_COMMAND, "status", f"--config={config_path}"], capture_output=True)
    if result.stderr:
        raise RuntimeError(result.stderr.decode())


def _simulate_shard_runs(zookeeper_client: Any, namespace: str, redis_client: Any) -> float:
    """Start and finish a run of every shard, and return the seconds until Redis has stored all of them."""
    start_time = time.perf_counter()
    for operation in ("create", "delete"):
        for name in JOB_NAMES:
            with zookeeper_client.transaction() as transaction:
                for shard in range(SHARDS_PER_JOB):
                    getattr(transaction, operation)(f"/{namespace}/{name}/sharding/{shard}/running")
    record_keys = [
        keys.get_scrape_keys(job_name, str(shard))[1] for job_name in JOB_NAMES for shard in range(SHARDS_PER_JOB)
    ]
    wait_until(lambda: _are_runs_finished(redis_client.mget(record_keys)), 90)
    return time.perf_counter() - start_time


def _are_runs_finished(records: Iterable[bytes | None]) -> bool:
    time.sleep(0.25)  # poll slowly, to leave CPU time for the exporter
    return all(record and b'"finish"' in record for record in records)
