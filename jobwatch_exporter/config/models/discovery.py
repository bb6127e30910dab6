"""The models of the `discovery` section."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, SkipValidation

from jobwatch_exporter.config.models.base import ConfigModel, KeyErrors
from jobwatch_exporter.config.models.fields import SCALAR_OR_LIST, ParsedBy, TextList, parse_text_list
from jobwatch_exporter.config.sources import ElasticJobSettings, KubernetesSettings
from jobwatch_exporter.model.setting_parsers import parse_text, parse_timezone
from jobwatch_exporter.protocol.names import validate_name
from jobwatch_exporter.storage.redis_url import parse_node


def _parse_servers(value: object) -> str:
    servers, slash, chroot = ",".join(parse_text_list(value)).partition("/")
    for server in servers.split(","):
        parse_node(server, default_port=2181)
    return servers.replace(" ", "") + slash + chroot


def _parse_zookeeper_namespace(value: object) -> str:
    return validate_name(parse_text(value).strip("/"), "namespace")


def _parse_digest(value: object) -> str:
    if ":" not in (digest := parse_text(value)):
        raise ValueError("expected user:password")
    return digest


def _parse_dns_label(value: object) -> str:
    if not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name := parse_text(value)):
        raise ValueError(f"{name[:70]!r} is not a name of up to 63 lowercase letters, digits and -")
    return name


def _parse_kubernetes_namespaces(value: object) -> tuple[str, ...]:
    if value == []:
        raise ValueError("the list is empty; leave the key out for all namespaces")
    return tuple(sorted(set(map(_parse_dns_label, parse_text_list(value)))))


def _parse_selector(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[-\w./=!,()<> ]*", value.strip(), re.A):
        raise ValueError('expected text as for kubectl --selector, such as "team=shop,tier!=test"')
    return value.strip()


def _parse_kubeconfig_path(value: object) -> str:
    if not (path := parse_text(value)):
        raise ValueError("is empty; leave the key out to use the pod's service account")
    return os.path.expanduser(path)


class ElasticJobModel(ConfigModel):
    """One namespace of an ElasticJob registry."""

    servers: Annotated[str, ParsedBy(_parse_servers, SCALAR_OR_LIST, placeholder="")] = Field(
        description="The ZooKeeper servers, each as host:port. The last may end in a chroot: zk1:2181/apps."
    )
    namespace: Annotated[str, ParsedBy(_parse_zookeeper_namespace, placeholder="")] = Field(
        description="The ElasticJob namespace."
    )
    timezone: Annotated[str, ParsedBy(parse_timezone, placeholder="")] = Field(
        description="The time zone of the jobs' JVMs, for jobs without a timeZone."
    )
    exclude: TextList = Field((), description="Job names to ignore, with * and ? as wildcards.")
    digest: Annotated[str | None, ParsedBy(_parse_digest)] = Field(None, description="ZooKeeper's user:password.")

    def build_settings(self) -> ElasticJobSettings:
        return ElasticJobSettings(**dict(self))


class KubernetesModel(ConfigModel):
    """A selection of one cluster's CronJobs."""

    namespaces: Annotated[tuple[str, ...], ParsedBy(_parse_kubernetes_namespaces, SCALAR_OR_LIST)] = Field(
        (), description="A namespace or a list of them. Default: all."
    )
    selector: Annotated[str, ParsedBy(_parse_selector)] = Field(
        "", description="A label selector, as for kubectl --selector."
    )
    timezone: Annotated[str, ParsedBy(parse_timezone)] = Field(
        KubernetesSettings.timezone,
        description="The time zone of kube-controller-manager, for CronJobs without a timeZone.",
    )
    kubeconfig: Annotated[str | None, ParsedBy(_parse_kubeconfig_path)] = Field(
        None, description="The path of a kubeconfig file. Default: the pod's service account."
    )
    context: Annotated[str | None, ParsedBy(parse_text)] = Field(
        None, description="A context in `kubeconfig`. Default: its current-context."
    )
    cluster: Annotated[str, ParsedBy(_parse_dns_label)] = Field(
        "", description="A prefix for job names, if several clusters share one Redis."
    )

    @classmethod
    def find_cross_field_errors(cls, data: Mapping[str, Any]) -> KeyErrors:
        if "context" in data and "kubeconfig" not in data:
            yield "context", "give the kubeconfig that defines this context"

    def build_settings(self) -> KubernetesSettings:
        return KubernetesSettings(**dict(self))


SOURCE_MODELS: Mapping[str, type[ElasticJobModel | KubernetesModel]] = {
    "elasticjob": ElasticJobModel,
    "kubernetes": KubernetesModel,
}


class DiscoveryModel(ConfigModel):
    """The schedulers whose jobs the exporter discovers."""

    elasticjob: list[SkipValidation[ElasticJobModel]] | None = Field(None, description="ElasticJob registries.")
    kubernetes: list[SkipValidation[KubernetesModel]] | None = Field(None, description="Kubernetes clusters.")
