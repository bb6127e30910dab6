"""The model of the `redis` section."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from jobwatch_exporter.config.models.base import ConfigModel
from jobwatch_exporter.config.models.fields import NULL_AS_EMPTY, SCALAR_OR_LIST, Boolean, ParsedBy, Text
from jobwatch_exporter.model.setting_parsers import parse_text
from jobwatch_exporter.storage.redis_url import (
    DEFAULT_URL,
    RedisEndpoint,
    get_default_url,
    parse_node,
    parse_redis_url,
)

RedisUrl = Annotated[RedisEndpoint | None, ParsedBy(lambda value: parse_redis_url(parse_text(value)))]


def _parse_sentinel_nodes(value: object) -> tuple[tuple[str, int], ...]:
    nodes = value if isinstance(value, list) else parse_text(value).split(",")
    if not nodes:
        raise ValueError("the list is empty")
    return tuple(parse_node(parse_text(node), default_port=26379) for node in nodes)


class SentinelModel(ConfigModel):
    """A Redis Sentinel group. `url` then provides only the credentials, database and TLS."""

    master: Text = Field(description="The name of the monitored master.")
    nodes: Annotated[tuple[tuple[str, int], ...], ParsedBy(_parse_sentinel_nodes, SCALAR_OR_LIST)] = Field(
        description="The Sentinels, each as host:port."
    )
    username: Text = Field("", description="The username for the Sentinels.")
    password: Text = Field("", description="The password for the Sentinels.")


class RedisModel(ConfigModel):
    """The Redis that jobs report to."""

    url: RedisUrl = Field(None, description="A Redis URL. Default: $JOBWATCH_REDIS_URL, the env file, or localhost.")
    cluster: Boolean = Field(False, description="Whether `url` is a node of a Redis Cluster.")
    sentinel: Annotated[SentinelModel | None, NULL_AS_EMPTY] = Field(None, description="Connect through Sentinel.")

    def build_endpoint(
        self, environment: Mapping[str, str], add_error: Callable[[str | None, str], None]
    ) -> RedisEndpoint:
        """Return the endpoint, and call `add_error(key, message)` for each conflict with the effective URL."""
        try:
            endpoint = self.url or parse_redis_url(get_default_url(environment))
        except ValueError as error:
            add_error(None, str(error))
            endpoint = parse_redis_url(DEFAULT_URL)
        if self.cluster and self.sentinel:
            add_error("sentinel", "set either cluster or sentinel, not both")
        elif (self.cluster or self.sentinel) and not endpoint.nodes:
            add_error("url", "a Unix socket cannot be used with cluster or sentinel")
        elif self.cluster and endpoint.options.get("db"):
            add_error("url", "a Redis Cluster has only database 0")
        if sentinel := self.sentinel:
            credentials = sentinel.model_dump(include={"username", "password"}, exclude_unset=True)
            options = endpoint.options | {f"sentinel_{key}": value for key, value in credentials.items()}
            return replace(
                endpoint, mode="sentinel", master_name=sentinel.master, nodes=sentinel.nodes, options=options
            )
        return replace(endpoint, mode="cluster") if self.cluster else endpoint
