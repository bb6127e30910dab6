"""The validated settings of the live sources. config/models/discovery.py describes each key."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ElasticJobSettings:
    """One entry under `discovery.elasticjob`."""

    servers: str
    namespace: str
    timezone: str
    exclude: tuple[str, ...] = ()
    digest: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return f"elasticjob:{self.namespace}"


@dataclass(frozen=True)
class KubernetesSettings:
    """One entry under `discovery.kubernetes`."""

    namespaces: tuple[str, ...] = ()  # empty for all namespaces
    selector: str = ""
    timezone: str = "UTC"
    kubeconfig: str | None = None  # None for the service account of the exporter's own pod
    context: str | None = None
    cluster: str = ""

    @property
    def name(self) -> str:
        selector_suffix = f"[{self.selector}]" if self.selector else ""
        return f"kubernetes:{self.job_name_prefix}{','.join(self.namespaces) or '*'}{selector_suffix}"

    @property
    def job_name_prefix(self) -> str:
        return f"{self.cluster}/" if self.cluster else ""


type SourceSettings = ElasticJobSettings | KubernetesSettings
