"""The result set of a statement, independent of SQLAlchemy."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from msgspec import Struct

from jobwatch_exporter.sql.errors import DatabaseError


class QueryResult(Struct, frozen=True):
    """A statement's lowercase column names, and its records as the driver returned them."""

    columns: Sequence[str]
    records: Sequence[Sequence[Any]]

    def require_columns(self, required_columns: Sequence[str], config_key: str) -> None:
        """Raise DatabaseError if a column is missing. `config_key` names the statement in the message."""
        for name in required_columns:
            if name not in self.columns:
                raise DatabaseError(f"{config_key} returns no column named {name}; name one with AS")

    def to_mapping(self, record: Sequence[Any]) -> dict[str, Any]:
        """Return the values of `record` by column name. If two columns share a name, the first is used."""
        return dict(zip(reversed(self.columns), reversed(record), strict=True))

    def select_columns(self, columns: Sequence[str]) -> QueryResult:
        """Return a result with only `columns`. If that is every column, return this result, in its own order."""
        if len(columns) == len(self.columns):
            return self
        get_columns = itemgetter(*map(self.columns.index, columns))
        return QueryResult(columns, list(map(get_columns, self.records)))
