"""The supervisor on a Cluster, through a Sentinel failover, and under its minimal ACL."""

import re
from contextlib import suppress

from redis import RedisCluster
from redis.crc import key_slot

from jobwatch_exporter.cli import main
from jobwatch_exporter.storage.connection import REDIS_ERRORS
from tests.supervisor.harness import KEYS, SqliteHarness, read_sent_messages, run_supervisor_process, sum_stage_field
from tests.support.helpers import get_acl_denials, read_doc_page, run_jobwatch, wait_until
from tests.support.topologies import create_admin_client, start_cluster, start_sentinel

ACLS = dict(re.findall(r"(?m)^\| `jobwatch (\w+)` \| `(~[^`]*)`", read_doc_page("tasks")))
SUPERVISOR_ACL = f"{ACLS['supervise']} (~work +xadd)"
OPERATOR_ACL = f"{ACLS['tasks']} +hset"


def run_retry_all(harness):
    return main(["tasks", f"--config={harness.config_path}", "--retry-all"])


def test_resend_and_retry_work_on_cluster(tmp_path, stack):
    url, (first_node, *_) = start_cluster(stack, tmp_path)
    harness = SqliteHarness(tmp_path, url, stack)
    harness.add_tasks([1])
    supervisor = harness.simulate_lost_tasks([2])
    harness.poll(supervisor, 1000)
    assert run_retry_all(harness) == 0
    harness.poll(supervisor, 1005)
    assert read_sent_messages(stack.enter_context(RedisCluster("127.0.0.1", first_node.port))) == [(2, 1), (1, 1)]


def test_only_owning_cluster_node_outage_suspends_polling(tmp_path, stack):
    def wait_for_new_polls():
        summaries = {read_raw_summary()}
        return wait_until(lambda: summaries.add(read_raw_summary()) or len(summaries) > 2)

    def read_raw_summary():
        with suppress(*REDIS_ERRORS):  # while it loads its data
            return owner_client.get(KEYS.summary)

    url, cluster = start_cluster(stack, tmp_path)
    harness = SqliteHarness(tmp_path, url, stack)
    harness.write_config(poll="50ms")
    owner_node = cluster.pop(key_slot(KEYS.summary.encode()) * 3 // 16384)
    owner_client = stack.enter_context(create_admin_client(owner_node))
    process = stack.enter_context(run_supervisor_process(harness.config_path))
    assert wait_for_new_polls()
    owner_node.kill()
    wait_until(lambda: "ERROR" in process.log.read_text())
    owner_node.start()
    assert wait_for_new_polls()
    for other_node in cluster:
        other_node.kill()
    assert wait_for_new_polls()


def test_supervisor_resumes_after_sentinel_failover(tmp_path, stack):
    url, servers = start_sentinel(stack, tmp_path)
    primary, replica = (stack.enter_context(create_admin_client(server)) for server in servers[:2])
    harness = SqliteHarness(tmp_path, url, stack)
    supervisor = harness.simulate_lost_tasks([1])
    harness.poll(supervisor, 1000)
    wait_until(lambda: get_replication_offset(replica) >= get_replication_offset(primary))
    servers[0].kill()

    def try_poll():
        with suppress(*REDIS_ERRORS):
            return harness.poll(supervisor, 1005)

    wait_until(try_poll)
    assert sum_stage_field(harness.poll_until(supervisor, 1500), "resends") == 2
    assert read_sent_messages(replica) == [(1, 1), (1, 2)]


def get_replication_offset(node):
    return node.info()["master_repl_offset"]


def test_documented_acls_are_sufficient(harness, client, redis_server):
    def switch_user(user, acl):
        client.execute_command("ACL", "SETUSER", user, "on", ">secret", *acl.split())
        harness.redis_url = f"redis://{user}:secret@{redis_server.address}"
        harness.write_config()

    switch_user("supervisor", SUPERVISOR_ACL)
    harness.add_tasks([1])
    supervisor = harness.simulate_lost_tasks([2])
    harness.poll(supervisor, 1000)
    switch_user("operator", OPERATOR_ACL)
    assert run_retry_all(harness) == 0
    assert main(["tasks", f"--config={harness.config_path}", "--history"]) == 0
    harness.poll(supervisor, 1005)
    supervisor.close()
    switch_user("live", SUPERVISOR_ACL)
    assert run_jobwatch("supervise", "--once", f"--config={harness.config_path}").returncode == 0
    assert (read_sent_messages(client), get_acl_denials(client)) == ([(2, 1), (1, 1)], [])
