"""The exceptions of this package."""


class ScheduleError(ValueError):
    """An invalid expression, dialect, period or time zone. The message names the invalid part."""


class NonexistentDateError(ScheduleError):
    """A well-formed expression for a date that does not exist, such as 30 February."""
