"""The errors of a pipeline's setup and statements. Their messages contain no secret and no payload."""


class SetupError(Exception):
    """A pipeline cannot be supervised as it is configured."""


class DatabaseError(Exception):
    """A statement failed, or returned an unusable result."""


class RowLockedError(DatabaseError):
    """Another transaction holds a lock that the statement needs."""
