"""Verify passwords with bcrypt, which is deliberately slow, without delaying scrapes."""

import asyncio
import hmac
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import bcrypt

MAX_PENDING_ATTEMPTS = 8  # per client address and user; more would exhaust the server's connections
_BCRYPT_MAX_PASSWORD_BYTES = 72  # bcrypt uses only this prefix of a password


class TooManyAttemptsError(Exception):
    """MAX_PENDING_ATTEMPTS password checks are already pending for this client address and user."""


@dataclass
class _AttemptQueue:
    """The pending password checks of one client address and user."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    pending_count: int = 0


class PasswordVerifier:
    """Runs bcrypt on one worker thread, and caches each successful verification."""

    def __init__(self) -> None:
        self._hmac_key = secrets.token_bytes(32)
        self._verified_digests: dict[bytes, bytes] = {}  # bcrypt hash -> HMAC of the matching password
        self._attempt_queues: dict[tuple[str, str], _AttemptQueue] = {}
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="bcrypt")

    async def verify_password(
        self, users: Mapping[str, bytes], user: str, password: bytes, client_address: str
    ) -> bool:
        """Return whether `password` matches the bcrypt hash of `user` in `users`.

        A correct password is cached, so later requests with it never wait. Other attempts wait in one queue per
        client address and user. The queues are served round-robin, so a flood of attempts delays only its own queue.

        Raises TooManyAttemptsError if the queue is full.
        """
        password = password[:_BCRYPT_MAX_PASSWORD_BYTES]
        digest = hmac.digest(self._hmac_key, password, "sha256")
        # Run bcrypt for an unknown user too. Otherwise the response time would reveal which users exist.
        password_hash = users.get(user) or next(iter(users.values()))

        def is_cached() -> bool:
            return user in users and hmac.compare_digest(self._verified_digests.get(password_hash, b""), digest)

        if is_cached():
            return True
        queue_key = client_address, user if user in users else ""
        attempt_queue = self._attempt_queues.setdefault(queue_key, _AttemptQueue())
        if attempt_queue.pending_count >= MAX_PENDING_ATTEMPTS:
            raise TooManyAttemptsError
        attempt_queue.pending_count += 1
        try:
            async with attempt_queue.lock:
                if not is_cached():
                    future = self._executor.submit(bcrypt.checkpw, password, password_hash)
                    if await asyncio.wrap_future(future):
                        self._verified_digests[password_hash] = digest
        finally:
            attempt_queue.pending_count -= 1
            if not attempt_queue.pending_count:
                del self._attempt_queues[queue_key]
        return is_cached()
