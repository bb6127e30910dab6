"""Give the reports of a `jobwatch run` that has no `--shard` this host's shard, if their job has shards."""

from collections.abc import Callable, Sequence

from jobwatch_exporter.client.transport import SendFailure
from jobwatch_exporter.client.warnings import log_warning
from jobwatch_exporter.protocol.report import Report
from jobwatch_exporter.storage.connection import REDIS_ERRORS, RedisConnection
from jobwatch_exporter.storage.errors import is_permanent_error
from jobwatch_exporter.storage.reports import send_reports
from jobwatch_exporter.storage.shard_lookup import UnverifiedShardError, find_default_shard


class DefaultShardResolver:
    """Looks up each job's shard in Redis once, so that the start and the finish of a run go to the same shard."""

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._shards_by_name: dict[str, str | SendFailure] = {}

    def resolve_and_send(
        self, reports: Sequence[Report], send: Callable[[Sequence[Report]], list[SendFailure | None]]
    ) -> list[SendFailure | None]:
        """Pass `reports` to `send` with their shards, and return the result of each. One with no shard to use fails."""
        try:
            results = [self._resolve_report(report) if report.should_resolve_shard else report for report in reports]
        except REDIS_ERRORS as error:
            return [SendFailure(self._connection.format_error(error), is_permanent_error(error))] * len(reports)
        send_results = iter(send([result for result in results if isinstance(result, Report)]))
        return [next(send_results) if isinstance(result, Report) else result for result in results]

    def _resolve_report(self, report: Report) -> Report | SendFailure:
        if report.name not in self._shards_by_name:
            self._shards_by_name[report.name] = self._find_shard(report)
        shard = self._shards_by_name[report.name]
        return report._replace(shard=shard, should_resolve_shard=False) if isinstance(shard, str) else shard

    def _find_shard(self, report: Report) -> str | SendFailure:
        try:
            return find_default_shard(self._connection, report.name, report.host)
        except UnverifiedShardError as error:
            log_warning(f"jobwatch run: {error}")
            return ""
        except ValueError as error:
            # Raise JobUnclaimed, as the exporter does for such a report, because nobody may be reading stderr.
            send_reports(self._connection, [], [(report.name, "")])
            return SendFailure(str(error), is_permanent=True)
