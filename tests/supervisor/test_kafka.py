"""Resends to librdkafka's mock cluster."""

import logging
import signal

import pytest
from confluent_kafka import Producer

from jobwatch_exporter.demo.server_process import find_free_port
from jobwatch_exporter.sql.errors import SetupError
from jobwatch_exporter.supervisor.brokers import kafka
from tests.supervisor.harness import MESSAGE, sum_stage_field
from tests.supervisor.servers import open_kafka_consumer, start_mock_kafka
from tests.support.helpers import stop_child


def configure_kafka(harness, address, **settings):
    harness.write_config({"kafka": {"bootstrap.servers": address} | settings})


@pytest.mark.parametrize("payload", [b"\x00\xff caf\xe9", b""])
def test_resend_includes_payload_key_and_headers(harness, kafka_address, topic, payload):
    configure_kafka(harness, kafka_address)
    with open_kafka_consumer(kafka_address, topic) as consumer:
        summary = harness.poll(harness.simulate_lost_tasks([7], topic=topic, payload=payload), 1000)
        message = consumer.poll(30)
    assert (sum_stage_field(summary, "resends"), message.key(), message.value()) == (1, b"7", payload)
    assert dict(message.headers()) == {
        "jobwatch-attempt": b"1",
        "jobwatch-idempotency-key": b"orders:7:1",
    }


def test_resend_with_original_key_keeps_partition(harness, kafka_address, topic):
    columns = """payload, 'customer-' || (id % 2) AS key, '{"tenant": "a"}' AS headers"""
    message_query = MESSAGE.replace("payload", columns)
    harness.write_config({"kafka": {"bootstrap.servers": kafka_address}, "message": message_query})
    with open_kafka_consumer(kafka_address, topic) as consumer:
        harness.poll(harness.simulate_lost_tasks([1, 3, 5, 7], topic=topic), 1000)
        messages = consumer.consume(4, 30)
    assert [(message.key(), message.headers()[0]) for message in messages] == [(b"customer-1", ("tenant", b"a"))] * 4
    assert len({message.partition() for message in messages}) == 1


def test_oversized_message_does_not_block_other_tasks(harness, kafka_address, topic):
    configure_kafka(harness, kafka_address, **{"message.max.bytes": 1000})
    supervisor = harness.simulate_lost_tasks([1, 2], topic=topic)
    harness.sqlite_connection.execute("UPDATE task SET payload = zeroblob(5000) WHERE id = 1")
    summary = harness.poll(supervisor, 1000)
    assert (summary.resend_error, sum_stage_field(summary, "resends")) == ("kafka: MSG_SIZE_TOO_LARGE", 1)


def test_suspended_broker_consumes_no_attempts_and_resends_resume(harness, topic, monkeypatch):
    with start_mock_kafka() as (address, process):
        configure_kafka(harness, address, **{"message.timeout.ms": 1500})
        supervisor = harness.simulate_lost_tasks([1, 2], topic=topic)
        stop_child(process)
        summary = harness.poll(supervisor, 1000)
        assert "TIMED_OUT" in summary.resend_error
        assert [task.attempts for task in summary.stuck_tasks] == [0, 0]
        process.send_signal(signal.SIGCONT)
        # The failure discarded the producer. Its replacement must not time out on the healthy broker.
        monkeypatch.setattr(kafka, "Producer", lambda settings: Producer(settings | {"message.timeout.ms": 30_000}))
        assert sum_stage_field(harness.poll(supervisor, 1050), "resends") == 2


def test_broker_outage_leaks_no_settings(harness, topic, caplog, capfd):
    caplog.set_level(logging.DEBUG, "jobwatch")
    address = f"127.0.0.1:{find_free_port()}"
    configure_kafka(harness, address, **{"message.timeout.ms": 200, "sasl.password": "hunter2"})
    summary = harness.poll(harness.simulate_lost_tasks([1], topic=topic), 1000)
    assert summary.resend_error.startswith("kafka: _MSG_TIMED_OUT")
    output = f"{summary} {caplog.text} {capfd.readouterr()}"
    assert address not in output
    assert "hunter2" not in output


@pytest.mark.parametrize("name", ["security.protocol", "sasl.pasword", "acks"])
def test_invalid_setting_error_includes_name_but_not_value(harness, name):
    configure_kafka(harness, f"127.0.0.1:{find_free_port()}", **{name: "1" if name == "acks" else "hunter2"})
    with pytest.raises(SetupError, match=f"librdkafka does not accept {name}") as exc_info:
        harness.create_supervisor()
    assert "hunter2" not in str(exc_info.value)
