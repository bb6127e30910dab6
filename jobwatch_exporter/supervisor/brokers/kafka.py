"""Send messages to Kafka with an idempotent producer."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicCollection
from confluent_kafka.admin import AdminClient

from jobwatch_exporter.sql.errors import SetupError
from jobwatch_exporter.supervisor.brokers import Message

DELIVERY_TIMEOUT_MS = "10000"
MAX_BLOCKING_SECONDS = 30.0  # caps the configured timeouts, because polling stops while a send blocks

_DEFAULT_SETTINGS = {
    "client.id": "jobwatch",
    "partitioner": "murmur2_random",  # a key goes to the partition that Java's producer picks
    # A broker rejects a batch as a whole, so one oversized message would fail the others.
    "batch.num.messages": "1",
    # By default, the producer waits for a missing topic until the message times out, which hides the cause.
    "topic.metadata.propagation.max.ms": "2000",
}

# librdkafka's log lines include its settings and the brokers' addresses.
_null_logger = logging.Logger("librdkafka", logging.CRITICAL + 1)


class KafkaBroker:
    """A `Broker` for Kafka. `settings` are librdkafka's, and no error message includes their values."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self._settings = {**_DEFAULT_SETTINGS, **settings, "enable.idempotence": "true"}
        if not settings.keys() & {"message.timeout.ms", "delivery.timeout.ms"}:
            self._settings["message.timeout.ms"] = DELIVERY_TIMEOUT_MS
        self._last_error = ""
        self._producer: Producer | None = self._create_producer()

    def send_messages(self, messages: Sequence[Message]) -> list[str]:
        try:
            producer = self._producer if self._producer is not None else self._create_producer()
        except SetupError as error:
            return [str(error)] * len(messages)
        errors = ["no acknowledgement"] * len(messages)

        def record_delivery(index: int, error: KafkaError | None, _: object = None) -> None:
            errors[index] = error.name() if error else ""

        for index, message in enumerate(messages):
            try:
                producer.produce(
                    message.topic,
                    message.payload,
                    key=message.key,
                    headers=list(message.headers.items()),
                    on_delivery=partial(record_delivery, index),
                )
            except KafkaException as error:
                record_delivery(index, error.args[0])
            except BufferError:
                errors[index] = "the producer's queue is full"
        self._try_producer_call(partial(producer.flush, MAX_BLOCKING_SECONDS))
        error_messages = [error and self._format_error(error) for error in errors]
        self._producer, self._last_error = producer, ""
        if any(error_messages):
            # Its queued messages would be delivered later without being counted, and it may have failed fatally.
            self.close()
        return error_messages

    def check_topics(self, topics: Sequence[str]) -> list[str]:
        admin = AdminClient(self._build_client_settings())
        timeout = self._settings.get("message.timeout.ms") or self._settings["delivery.timeout.ms"]
        timeout_seconds = min(float(timeout) / 1000 or MAX_BLOCKING_SECONDS, MAX_BLOCKING_SECONDS)
        try:
            # Requesting one topic by name would make some brokers create it.
            existing_topics = admin.list_topics(timeout=timeout_seconds).topics
        except KafkaException as error:
            admin.poll(0)  # runs the error callback, which records the cause
            raise SetupError(f"resend.{self._format_error(error.args[0].name())}") from None
        missing_topic_template = "resend.kafka: the topic {!r} does not exist, or is not visible to this user"
        warnings = [missing_topic_template.format(topic) for topic in topics if topic not in existing_topics]
        try:
            _check_write_permissions(admin, [topic for topic in topics if topic in existing_topics], timeout_seconds)
        except KafkaException as error:  # not every Kafka-compatible broker reports permissions
            warnings.append(f"resend.kafka: cannot read the permissions: {error.args[0].name()}")
        return warnings

    def poll_events(self) -> None:
        """Process the producer's log and error events, which would otherwise accumulate."""
        if self._producer is not None and not self._try_producer_call(partial(self._producer.poll, 0)):
            self.close()
        self._last_error = ""

    def close(self) -> None:
        """Discard the producer and its undelivered messages. The next send creates a new producer."""
        if self._producer is not None:
            self._try_producer_call(partial(self._producer.purge, blocking=False))
            self._try_producer_call(partial(self._producer.poll, 0))  # releases the messages' callbacks
            self._producer = None

    def _try_producer_call(self, operation: Callable[[], object]) -> bool:
        """Call `operation`. Return False if it raises a fatal error, from which the producer cannot recover."""
        try:
            operation()
        except (KafkaException, SystemError) as error:
            # The library wraps it in a SystemError for each Python callback that it runs afterwards.
            root_cause: BaseException | None = error
            while isinstance(root_cause, SystemError):
                root_cause = root_cause.__cause__
            if not isinstance(root_cause, KafkaException):
                raise
            self._record_error(root_cause.args[0])
            return False
        return True

    def _format_error(self, error: str) -> str:
        return f"kafka: {error}" + (f", after {self._last_error}" if self._last_error else "")

    def _build_client_settings(self) -> dict[str, Any]:
        return {**self._settings, "logger": _null_logger, "error_cb": self._record_error}

    def _record_error(self, error: KafkaError) -> None:
        # "All brokers down" must not overwrite the earlier error, which has the cause.
        if error.code() != KafkaError._ALL_BROKERS_DOWN or not self._last_error:
            self._last_error = error.name()

    def _create_producer(self) -> Producer:
        try:
            return Producer(self._build_client_settings())
        except (KafkaException, TypeError, ValueError) as error:
            # The exception's message may include a secret value.
            invalid_names = [name for name in self._settings if name in str(error)]
            setting_names = " with ".join(invalid_names) or "these settings"
            raise SetupError(f"resend: kafka: librdkafka does not accept {setting_names}") from None


def _check_write_permissions(admin: AdminClient, topics: list[str], timeout_seconds: float) -> None:
    """Raise SetupError if the broker reports that the user may not write to one of `topics`."""
    if not topics:
        return
    topic_futures = admin.describe_topics(
        TopicCollection(topics), include_authorized_operations=True, request_timeout=timeout_seconds
    )
    for topic, future in topic_futures.items():
        allowed_operations = {operation.name for operation in future.result().authorized_operations or ()}
        if allowed_operations and "WRITE" not in allowed_operations:
            raise SetupError(f"resend.kafka: this user may not write to {topic!r}")
