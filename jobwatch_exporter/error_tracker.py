"""Log a persistent error once, and not at each retry."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager


class ErrorTracker:
    """The current error of each repeated operation, by a key that names the operation.

    An error is logged when its operation starts to fail, and not again until the operation has recovered. With
    `log_changes`, it is also logged whenever its message changes.
    """

    def __init__(
        self, logger: logging.Logger | logging.LoggerAdapter[logging.Logger], *, log_changes: bool = False
    ) -> None:
        self.errors: dict[Hashable, str] = {}  # the latest message of each failing operation
        self._logger = logger
        self._log_changes = log_changes

    def record_error(self, key: Hashable, message: str, level: int = logging.WARNING, exc_info: bool = False) -> None:
        """Record that the operation `key` has failed. `message` must contain no secret."""
        previous_message = self.errors.get(key)
        self.errors[key] = message
        if previous_message is None or (self._log_changes and message != previous_message):
            self._logger.log(level, "%s", message, exc_info=exc_info)

    def record_success(self, key: Hashable, recovery_message: str = "") -> None:
        """Clear the error of the operation `key`, and log `recovery_message` if it had one."""
        if self.errors.pop(key, None) is not None and recovery_message:
            self._logger.info("%s", recovery_message)

    def replace_errors(self, messages: Mapping[Hashable, str], level: int = logging.WARNING) -> None:
        """Record each of `messages` as an error, and every other operation as recovered."""
        for key in self.errors.keys() - messages.keys():
            self.record_success(key)
        for key, message in messages.items():
            self.record_error(key, message, level)

    @contextmanager
    def catch_errors(
        self,
        key: Hashable,
        error_types: tuple[type[Exception], ...],
        format_error: Callable[[Exception], str],
        level: int = logging.WARNING,
    ) -> Iterator[None]:
        """Record the block's outcome under `key`. An exception of `error_types` is recorded and suppressed."""
        try:
            yield
        except error_types as error:
            self.record_error(key, format_error(error), level)
        else:
            self.record_success(key)
