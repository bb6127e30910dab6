"""The interface of a message broker. Each implementation is one module of this package."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct, structs


class Message(Struct, frozen=True):
    """A task's message, as the `resend.message` query returns it."""

    task_id: str
    topic: str
    payload: bytes
    key: bytes | None
    headers: dict[str, bytes]

    def add_resend_headers(self, attempt: int, idempotency_key: str) -> Message:
        """Return a copy with the headers by which a consumer recognizes a duplicate."""
        resend_headers = {
            "jobwatch-attempt": str(attempt).encode(),
            "jobwatch-idempotency-key": idempotency_key.encode(),
        }
        return structs.replace(self, headers=self.headers | resend_headers)


class Broker(Protocol):
    """A destination for resent messages."""

    def send_messages(self, messages: Sequence[Message]) -> list[str]:
        """Send `messages`, and return for each one "" if it was acknowledged, or else a redacted error."""

    def check_topics(self, topics: Sequence[str]) -> list[str]:
        """Check `topics` without sending, and return warnings. Raise SetupError if sending would fail."""

    def poll_events(self) -> None:
        """Process the client's pending events. Called at every poll, even with nothing to send."""

    def close(self) -> None: ...
