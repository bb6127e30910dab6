"""The exception that commands raise for expected errors."""


class CommandError(Exception):
    """Ends the command with exit status 2. The message is printed to stderr, without a traceback."""
