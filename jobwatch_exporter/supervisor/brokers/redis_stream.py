"""Send messages to Redis Streams. A message's topic is the key of its stream."""

from collections.abc import Sequence
from contextlib import suppress

from redis import ResponseError
from redis.exceptions import NoPermissionError

from jobwatch_exporter.config.pipelines import RedisStreamConfig
from jobwatch_exporter.sql.errors import SetupError
from jobwatch_exporter.storage.connection import REDIS_ERRORS, RedisConnection
from jobwatch_exporter.supervisor.brokers import Message


class RedisStreamBroker:
    """A `Broker` for Redis Streams, on `default_connection` unless `settings` has an endpoint."""

    def __init__(self, settings: RedisStreamConfig, default_connection: RedisConnection) -> None:
        self._settings = settings
        self._connection = RedisConnection(settings.endpoint) if settings.endpoint else default_connection

    def send_messages(self, messages: Sequence[Message]) -> list[str]:
        errors: list[str] = []
        for message in messages:
            fields = {self._settings.field: message.payload, "jobwatch-task-id": message.task_id}
            try:
                self._connection.client.xadd(message.topic, message.headers | fields)
                errors.append("")
            except REDIS_ERRORS as error:
                errors.append(f"redis_stream: {_format_error(error)}")
                if not isinstance(error, ResponseError):  # each remaining message would time out too
                    return errors + errors[-1:] * (len(messages) - len(errors))
        return errors

    def check_topics(self, topics: Sequence[str]) -> list[str]:
        try:
            with suppress(NoPermissionError):  # the ACL may allow only XADD
                self._connection.client.ping()
            return list(filter(None, map(self._check_stream, topics)))
        except REDIS_ERRORS as error:
            raise SetupError(f"resend.redis_stream: {self._connection.format_error(error)}") from None

    def _check_stream(self, stream: str) -> str:
        """Return a warning about `stream`, or "". Raise SetupError or a Redis error if XADD would fail."""
        try:
            # Redis checks the ACL, and then rejects this id before it accesses the key.
            self._connection.client.xadd(stream, {"jobwatch": "check"}, id="0-0")
        except ResponseError as error:
            if "0-0" not in str(error):
                raise
        try:
            key_type = self._connection.client.type(stream)
        except NoPermissionError:
            return f"resend.redis_stream: the ACL needs +type to check whether {stream!r} exists"
        if key_type not in (b"stream", b"none"):
            raise SetupError(f"resend.redis_stream: the key {stream!r} is not a stream")
        return f"resend.redis_stream: the stream {stream!r} does not exist" if key_type == b"none" else ""

    def poll_events(self) -> None:
        pass

    def close(self) -> None:
        if self._settings.endpoint:
            self._connection.close()


def _format_error(error: Exception) -> str:
    # Some of Redis's errors include the command's arguments.
    is_wrong_type = str(error).startswith("WRONGTYPE")
    return "the topic's key is not a stream" if is_wrong_type else type(error).__name__
