"""The mock cluster's tests on real Kafka brokers, and the tests that need real brokers."""

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from jobwatch_exporter.cli import main
from tests.interop.kafka.cluster import PASSWORD
from tests.supervisor.harness import sum_stage_field
from tests.supervisor.servers import open_kafka_consumer
from tests.supervisor.test_end_to_end import STAGES, KafkaClient, run_message_loss_scenario
from tests.supervisor.test_kafka import (  # noqa: F401
    configure_kafka,
    test_oversized_message_does_not_block_other_tasks,
    test_resend_includes_payload_key_and_headers,
    test_resend_with_original_key_keeps_partition,
)
from tests.support.helpers import resume_process, suspend_process, wait_until


@pytest.fixture
def run_check(harness, capsys):
    def run_check():
        return main(["check", f"--config={harness.config_path}"]), "".join(capsys.readouterr())

    return run_check


def configure_sasl(harness, cluster, password=PASSWORD, **settings):
    sasl_settings = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN"}
    sasl_settings |= {"sasl.username": "shop", "sasl.password": password}
    configure_kafka(harness, cluster.sasl_address, **sasl_settings | settings)


def grant_permission(cluster, topic, operation):
    acl = AclBinding(
        *(ResourceType.TOPIC, topic, ResourcePatternType.LITERAL),
        *("User:shop", "*", operation, AclPermissionType.ALLOW),
    )
    cluster.admin.create_acls([acl])[acl].result(30)


def test_message_rejected_by_topic_does_not_fail_batch(harness, cluster):
    cluster.create_topics("small", **{"max.message.bytes": "2000"})
    message = "SELECT stage, topic, payload, 'same' AS key FROM task WHERE id = :id"
    harness.write_config({"kafka": {"bootstrap.servers": cluster.address}, "message": message})
    supervisor = harness.simulate_lost_tasks([1, 2, 3], topic="small")
    harness.sqlite_connection.execute("UPDATE task SET payload = randomblob(5000) WHERE id = 2")
    summary = harness.poll(supervisor, 1000)
    assert (summary.resend_error, sum_stage_field(summary, "resends")) == ("kafka: MSG_SIZE_TOO_LARGE", 2)


def test_missing_topic_is_reported_and_other_tasks_resent(harness, kafka_address, topic):
    configure_kafka(harness, kafka_address)
    supervisor = harness.simulate_lost_tasks([1, 2], topic=topic)
    harness.sqlite_connection.execute("UPDATE task SET topic = 'mistyped' WHERE id = 1")
    summary = harness.poll(supervisor, 1000)
    assert (summary.resend_error, sum_stage_field(summary, "resends")) == ("kafka: UNKNOWN_TOPIC_OR_PART", 1)


def test_check_warns_about_missing_topic(harness, kafka_address, run_check):
    configure_kafka(harness, kafka_address)
    harness.add_tasks([1], topic="mistyped")
    exit_code, output = run_check()
    assert (exit_code, "the topic 'mistyped' does not exist" in output) == (0, True)


def test_check_reports_wrong_password_redacted(harness, cluster, run_check):
    configure_sasl(harness, cluster, "hunter3", **{"message.timeout.ms": 3000})
    exit_code, output = run_check()
    assert (exit_code, "_AUTHENTICATION" in output, "hunter3" in output) == (1, True, False), output


def test_check_reports_missing_acl_and_resends_resume_after_grant(harness, cluster, topic, run_check):
    configure_sasl(harness, cluster)
    grant_permission(cluster, topic, AclOperation.DESCRIBE)
    supervisor = harness.simulate_lost_tasks([1, 2, 3], topic=topic)
    wait_until(lambda: "may not write to" in run_check()[1])
    for elapsed in range(1000, 1300, 50):  # the fatal error races with the delivery reports
        assert "AUTHORIZATION_FAILED" in harness.poll(supervisor, elapsed).resend_error
    grant_permission(cluster, topic, AclOperation.WRITE)
    wait_until(lambda: run_check()[0] == 0)
    wait_until(lambda: sum_stage_field(harness.poll(supervisor, harness.elapsed + 10), "resends") == 3)


def test_broker_killed_midway_tasks_finish_or_are_reported(harness, connection, cluster, topic, stack):
    cluster.create_topics(*(f"{topic}-{stage}" for stage in STAGES))
    killed_broker = cluster.brokers[0]
    try:
        broker_client = KafkaClient(cluster.address, stack)
        run_message_loss_scenario(harness, connection, broker_client, topic, stack, on_midpoint=killed_broker.kill)
    finally:
        killed_broker.kill()
        killed_broker.start()


def test_lost_quorum_consumes_no_attempts_and_resends_resume(harness, cluster, topic):
    configure_kafka(harness, cluster.address, **{"message.timeout.ms": 3000})
    supervisor = harness.simulate_lost_tasks([1, 2], topic=topic)
    for broker in cluster.brokers[1:]:
        suspend_process(broker)
    try:
        summary = harness.poll(supervisor, 1000)
    finally:
        for broker in cluster.brokers[1:]:
            resume_process(broker)
    assert (bool(summary.resend_error), [task.attempts for task in summary.stuck_tasks]) == (True, [0, 0])
    wait_until(lambda: sum_stage_field(harness.poll(supervisor, harness.elapsed + 10), "resends") == 2, timeout=90)
    with open_kafka_consumer(cluster.address, topic) as consumer:
        keys = set()
        wait_until(lambda: keys.update(message.key() for message in consumer.consume(9, 1)) or len(keys) == 2)
