"""The live source for Kubernetes CronJobs."""

from collections.abc import Hashable

from msgspec.structs import replace

from jobwatch_exporter.config.sources import KubernetesSettings
from jobwatch_exporter.model.job_definitions import DefinitionSet
from jobwatch_exporter.model.scan_result import SourceError
from jobwatch_exporter.sources.base import SourceSink


class KubernetesSource(KubernetesSettings):
    """Implements `Source` for the selected CronJobs of one cluster."""

    @property
    def has_run_history(self) -> bool:
        return True

    @property
    def connection_settings(self) -> Hashable:
        return self.kubeconfig, self.context  # a session's other settings are part of `name`

    def apply_settings(self, definition_set: DefinitionSet) -> DefinitionSet:
        """Apply `timezone` to the CronJobs that have no time zone of their own."""
        timezone_setting = {"timezone": self.timezone}
        definitions = (
            replace(definition, settings=timezone_setting | definition.settings)
            for definition in definition_set.definitions
        )
        return DefinitionSet(tuple(definitions), definition_set.problems)

    def run_session(self, sink: SourceSink) -> None:
        try:
            from jobwatch_exporter.sources.kubernetes.informer import run_session
        except ImportError:
            install_hint = "pip install 'jobwatch-exporter[kubernetes]'"
            raise SourceError(f"the Kubernetes client is not installed: {install_hint}") from None
        run_session(self, sink)
