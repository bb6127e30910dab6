"""Fault injection during continuous reporting and scraping. docs/operations.md lists the expected behaviour."""

import signal
import threading
import time
from contextlib import contextmanager

import pytest
from redis.crc import key_slot

from jobwatch_exporter import Monitor
from jobwatch_exporter.storage.connection import RedisConnection
from jobwatch_exporter.storage.redis_url import parse_redis_url
from tests.support.faults import FAULT_INJECTORS, restart_redis
from tests.support.helpers import get_past_epoch_ms, scrape_metrics, wait_until
from tests.support.topologies import create_admin_client, start_cluster, start_sentinel, wait_for_cluster
from tests.system.alerting_stack import AlertingStack

# Each fault lasts longer than this grace, so only the outage's exclusion window keeps the healthy job from alerting.
GRACE = 3
CONFIG = f"""
jobs:
  - {{name: healthy, every: 500ms, grace: {GRACE}, timeout: 1m, shards: 6}}
  - {{name: monthly, cron: "@monthly"}}
  - {{name: broken, every: 1d}}
"""
EXPECTED_ALERTS = {("JobDown", "monthly"), ("JobFailed", "broken")}


class FaultScenario:
    """A healthy, a down and a failed job, with an exporter, Prometheus and Alertmanager."""

    def __init__(self, url, stack, exporter_factory, directory):
        self.connection = RedisConnection(parse_redis_url(url))
        stack.callback(self.connection.close)
        self.connection.client.set("JobDownException:monthly", get_past_epoch_ms(70 * 86400))
        self.monitor, self.report_latencies, stop_event = Monitor(url), [], threading.Event()
        with pytest.raises(KeyError), self.monitor.run("broken"):
            raise KeyError
        job_thread = threading.Thread(target=self._run_job, args=[stop_event])
        job_thread.start()
        stack.callback(job_thread.join)
        stack.callback(stop_event.set)
        self.exporter = exporter_factory(f"redis: {{url: '{url}'}}\n{CONFIG}")
        self.alerting = AlertingStack(stack, directory, [self.exporter])
        wait_until(lambda: self.alerting.get_firing_start_times().keys() == EXPECTED_ALERTS, 60)
        self._firing_start_times = self.alerting.get_firing_start_times()

    def _run_job(self, stop_event):
        while not stop_event.wait(0.3):
            for shard in range(6):
                start_time = time.monotonic()
                with self.monitor.run("healthy", shard):
                    pass
                self.report_latencies.append(time.monotonic() - start_time)

    def wait_past_grace(self, fault_query):
        """Wait until the PromQL `fault_query` has a result and the grace period has passed."""
        start_time = time.monotonic()
        wait_until(lambda: self.alerting.run_query(fault_query))
        time.sleep(max(start_time + GRACE + 1 - time.monotonic(), 0))

    @contextmanager
    def assert_alerts_unchanged(self):
        """After the block, wait for recovery, and assert that no critical alert began or resolved."""
        yield
        recovered_at = time.time()
        recovery_query = f'count(job_last_success_timestamp_seconds{{job_name="healthy"}} > {recovered_at}) == 6'
        wait_until(lambda: self.alerting.run_query(recovery_query))
        wait_until(lambda: self.alerting.run_query(f"timestamp(ALERTS) > {time.time() - 0.4}"))
        assert self._firing_start_times.items() <= self.alerting.get_firing_start_times().items()
        critical_alerts = self.alerting.run_query(
            'count_over_time(ALERTS{severity="critical", alertstate="firing"}[1h])'
        )
        assert {alert["metric"].get("job_name") for alert in critical_alerts} == {"monthly", "broken"}
        assert not any(name in ("JobDown", "JobFailed") for name, *_ in self.alerting.get_received_alerts("resolved"))
        assert max(self.report_latencies) < 1


@pytest.fixture
def scenario_factory(stack, exporter_factory, tmp_path):
    return lambda url: FaultScenario(url, stack, exporter_factory, tmp_path)


def test_alerts_survive_single_redis_faults_and_reloads(scenario_factory, redis_url, redis_server, client):
    scenario = scenario_factory(redis_url)
    metric_suffix_by_fault = {"kill": "up", "suspend": "up", "exhaust_memory": "writable", "wipe": "up"}
    for fault, metric_suffix in metric_suffix_by_fault.items():
        assert scrape_metrics(scenario.exporter)("jobwatch_data_lost_timestamp_seconds") is None
        with scenario.assert_alerts_unchanged(), FAULT_INJECTORS[fault](redis_server, client):
            scenario.wait_past_grace(f"jobwatch_redis_{metric_suffix} == 0 or up == 0")
    assert wait_until(lambda: ("JobwatchDataLost", "", "") in scenario.alerting.get_received_alerts())

    with scenario.assert_alerts_unchanged():
        client.script_flush()
    with scenario.assert_alerts_unchanged():
        for _ in range(20):
            scenario.exporter.process.send_signal(signal.SIGHUP)
            assert len(scrape_metrics(scenario.exporter).get_samples("job_grace_seconds")) == 8


def test_alerts_survive_exporter_kill_and_sentinel_failover(scenario_factory, stack, tmp_path):
    url, (primary, replica, _) = start_sentinel(stack, tmp_path)
    scenario = scenario_factory(url)
    with scenario.assert_alerts_unchanged():
        scenario.exporter.kill()
        scenario.wait_past_grace("up == 0")
        scenario.exporter.start()
    with scenario.assert_alerts_unchanged():
        primary.kill()
        with create_admin_client(replica) as node:
            wait_until(lambda: node.info("replication")["role"] == "master")


def test_alerts_survive_cluster_node_failure(scenario_factory, stack, tmp_path):
    def get_node_index(suffix):
        return key_slot(f"JobDownException:{suffix}".encode()) * 3 // 16384

    url, nodes = start_cluster(stack, tmp_path)
    scenario = scenario_factory(url)
    failed_node = nodes[get_node_index("monthly")]
    unaffected_shards = {
        str(index) for index in range(6) if get_node_index(f"healthy:{index}") != get_node_index("monthly")
    }
    with scenario.assert_alerts_unchanged():
        failed_node.kill()
        scenario.wait_past_grace("jobwatch_redis_nodes_down == 1")
        metrics = scrape_metrics(scenario.exporter)
        samples = metrics.get_samples("job_seconds_since_last_run", job_name="healthy")
        assert {sample.labels["shard"] for sample in samples if sample.value < GRACE} == unaffected_shards
        assert (metrics("jobwatch_redis_up"), metrics("job_grace_seconds", "monthly")) == (1, None)
        with create_admin_client(failed_node) as node:
            restart_redis(failed_node, node)
        wait_for_cluster(failed_node)
    assert scrape_metrics(scenario.exporter)("jobwatch_data_lost_timestamp_seconds") is None
