"""Parsers for a pipeline's SQL statements and other values. Each raises ValueError with a message for the user."""

import re

from jobwatch_exporter.model.setting_parsers import parse_text, parse_text_mapping
from jobwatch_exporter.protocol.names import validate_name

# A bound parameter, as SQLAlchemy's text() matches it.
_PARAMETER_PATTERN = re.compile(r"(?<![:\w\\]):(\w+)(:?)")


def parse_database_url(value: object) -> str:
    if not re.match(r"(postgresql|mysql|mariadb|sqlite)(\+\w+)?://", url := parse_text(value)):
        raise ValueError(
            "expected a SQLAlchemy URL for PostgreSQL, MySQL, MariaDB or SQLite, "
            "such as postgresql+psycopg://user@host/database"
        )
    return url


def _parse_statement(value: object, allowed_parameters: tuple[str, ...]) -> str:
    """Parse a non-empty SQL statement that binds only `allowed_parameters`."""
    if not (statement := parse_text(value)):
        raise ValueError("the statement is empty")
    for name, cast in _PARAMETER_PATTERN.findall(statement):
        if name not in allowed_parameters:
            raise ValueError(f"there is no parameter :{name[:40]}; write a literal colon as \\:")
        if cast:
            raise ValueError(f"write CAST(:{name} AS type) instead of :{name}::type")
    return statement


def parse_query(value: object) -> str:
    return _parse_statement(value, allowed_parameters=())


def parse_task_statement(value: object, allowed_parameters: tuple[str, ...] = ("id",)) -> str:
    """Parse a statement for a single task, which must bind `:id`."""
    statement = _parse_statement(value, allowed_parameters)
    if ("id", "") not in _PARAMETER_PATTERN.findall(statement):
        raise ValueError("the statement must select its task with :id")
    return statement


def parse_write_statement(value: object) -> str:
    return parse_task_statement(value, allowed_parameters=("id", "stage"))


def parse_lock_statement(value: object) -> str:
    statement = parse_task_statement(value)
    if not re.search(r"(?i)\bFOR\s+UPDATE\b", statement):
        raise ValueError("the statement must lock the task's row with FOR UPDATE")
    return statement


def parse_stream_field(value: object) -> str:
    return validate_name(parse_text(value), "field")


def parse_cleanup_stages(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError('expected a statement for each stage, such as {2: "DELETE FROM ..."}')
    statements = {}
    for stage, statement in value.items():
        try:
            statements[stage] = parse_write_statement(statement)
        except ValueError as error:
            raise ValueError(f"stage {stage[:40]!r}: {error}") from None
    return statements


def parse_kafka_settings(value: object) -> dict[str, str]:
    """Parse librdkafka settings, and reject those that conflict with idempotent, acknowledged delivery."""
    if not isinstance(value, dict):
        raise ValueError('expected librdkafka settings, such as {bootstrap.servers: "host:9092"}')
    settings = parse_text_mapping(value)
    if not settings.get("bootstrap.servers"):
        raise ValueError("bootstrap.servers is required")
    for name in ("enable.idempotence", "transactional.id", "delivery.report.only.error"):
        if name in settings and (name, settings[name].lower()) != ("enable.idempotence", "true"):
            raise ValueError(f"remove {name}: each resend is idempotent and acknowledged")
    return settings


def parse_rate(value: object) -> float:
    text = parse_text(value)
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,3})?", text) or float(text) == 0:
        raise ValueError(f"{text[:40]!r} is not a number from 0.001 to 999999")
    return float(text)
