"""Inspect the SQL statements in a pipeline's config, and derive other statements from them."""

import re

from jobwatch_exporter.config.pipelines import Pipeline
from jobwatch_exporter.sql.errors import SetupError

LOCK_HINT = "resend.lock, such as SELECT 1 FROM task WHERE id = :id FOR UPDATE"

_LITERAL_OR_COMMENT_PATTERN = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/""", re.DOTALL)
_LIMIT_PATTERN = re.compile(r"\b(?:LIMIT|OFFSET|FETCH\s+(?:FIRST|NEXT))\s*(\b\d+|\(|\bROWS?\b)", re.I)
_EXPLAINABLE_PATTERN = re.compile(r"\s*(?:SELECT|INSERT|UPDATE|DELETE|REPLACE|MERGE|WITH)\b", re.I)


def build_single_task_query(query: str) -> str:
    """Return a query for the row of the task :id, as a poll would return it."""
    return f"SELECT * FROM (\n{_strip_semicolon(query)}\n) AS open_task WHERE id = :id"


def build_lock_statement(pipeline: Pipeline, dialect: str) -> str | None:
    """Return the statement that locks the row of the task :id, or None for SQLite, where a writer locks the file.

    Raise SetupError if none is configured and none can be derived.
    """
    resend = pipeline.resend
    assert resend
    if dialect == "sqlite":
        return None
    if resend.lock:
        return resend.lock
    if dialect == "postgresql":
        return f"{build_single_task_query(pipeline.query)} FOR UPDATE"
    if resend.message:  # in MySQL, FOR UPDATE does not lock the rows of a subquery
        return f"{_strip_semicolon(resend.message)}\nFOR UPDATE"
    raise SetupError(f"resend: on MySQL and MariaDB, sql needs {LOCK_HINT}")


def has_limit(query: str) -> bool:
    """Return whether `query` has a LIMIT, OFFSET or FETCH clause. A scalar subquery's LIMIT 1 does not count."""
    masked_sql = _mask_literals_and_comments(query)
    for match in _LIMIT_PATTERN.finditer(masked_sql):
        prefix = masked_sql[: match.start()]
        is_in_subquery = prefix.count("(") > prefix.count(")")
        if not (is_in_subquery and match[1].upper() in ("1", "ROW", "ROWS")):
            return True
    return False


def build_explain_statement(statement: str) -> str | None:
    """Return an EXPLAIN that checks the names and permissions of `statement`, or None if it cannot be explained."""
    return f"EXPLAIN {statement}" if _EXPLAINABLE_PATTERN.match(_mask_literals_and_comments(statement)) else None


def _mask_literals_and_comments(statement: str) -> str:
    """Replace the string literals, quoted identifiers and comments of `statement` with as many spaces."""
    return _LITERAL_OR_COMMENT_PATTERN.sub(lambda match: " " * len(match[0]), statement)


def _strip_semicolon(statement: str) -> str:
    masked_sql = _mask_literals_and_comments(statement).rstrip()
    return statement[: len(masked_sql) - 1] if masked_sql.endswith(";") else statement
