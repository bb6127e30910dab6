"""Loads `--web.config.file`, which has the format of Prometheus's exporter-toolkit."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, SkipValidation, field_validator

from jobwatch_exporter.config.errors import collect_errors
from jobwatch_exporter.config.models.base import ConfigModel, KeyErrors
from jobwatch_exporter.config.models.fields import NAMED_ENTRIES, Boolean, ParsedBy, build_choice_parser
from jobwatch_exporter.config.nodes import ConfigFile
from jobwatch_exporter.model.setting_parsers import parse_text
from jobwatch_exporter.web.auth.tls import TlsConfig, TlsModel, read_tls_config

_BCRYPT_HASH_PATTERN = re.compile(r"\$2[abxy]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}")


@dataclass(frozen=True)
class WebConfig:
    """The users, TLS settings and extra response headers of the web server."""

    users: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # username -> bcrypt hash
    tls: TlsConfig | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def has_authentication(self) -> bool:
        return bool(self.users or (self.tls and self.tls.is_client_cert_required))


def _parse_hash(value: object) -> bytes:
    if not _BCRYPT_HASH_PATTERN.fullmatch(text := parse_text(value)):
        raise ValueError("expected a bcrypt hash, such as `htpasswd -nBC 10 NAME` prints")
    return text.encode()


def _parse_header_value(value: object) -> str:
    if not (text := parse_text(value)).isprintable():
        raise ValueError("must be one line")
    return text


HeaderValue = Annotated[str, ParsedBy(_parse_header_value)]


class HeadersModel(ConfigModel):
    """The response headers that the exporter-toolkit allows."""

    content_security_policy: HeaderValue = Field("", alias="Content-Security-Policy")
    strict_transport_security: HeaderValue = Field("", alias="Strict-Transport-Security")
    content_type_options: Annotated[str, build_choice_parser(["nosniff"])] = Field("", alias="X-Content-Type-Options")
    frame_options: Annotated[str, build_choice_parser(["deny", "sameorigin"])] = Field("", alias="X-Frame-Options")
    xss_protection: HeaderValue = Field("", alias="X-XSS-Protection")


class HttpServerModel(ConfigModel):
    http2: Boolean = False
    headers: HeadersModel | None = None

    @field_validator("http2")
    @classmethod
    def _reject_http2(cls, is_enabled: bool) -> bool:
        if is_enabled:
            raise ValueError("HTTP/2 is not supported; write false, or leave the key out")
        return is_enabled


class WebConfigModel(ConfigModel):
    tls_server_config: SkipValidation[TlsModel | None] = None  # validated by read_tls_config
    http_server_config: HttpServerModel | None = None
    basic_auth_users: Annotated[dict[str, Annotated[bytes, ParsedBy(_parse_hash)]], NAMED_ENTRIES] = Field({})
    rate_limit: object = None

    @classmethod
    def find_cross_field_errors(cls, data: Mapping[str, Any]) -> KeyErrors:
        if "rate_limit" in data:
            yield "rate_limit", "not supported; limit the rate in a proxy"
        # Basic authentication cannot express such a name. It is most likely `name:hash` without a space.
        if isinstance(users := data.get("basic_auth_users"), dict) and any(":" in name for name in users):
            yield "basic_auth_users", "a username may not contain a colon"


def load_web_config(path: Path) -> WebConfig:
    """Load the web config at `path`, or raise ConfigError with all of its errors."""
    with collect_errors() as collector:
        # An empty file is more likely a secret that failed to render than a choice to disable authentication.
        root = ConfigFile(path, collector, os.environ, empty_hint="write `{}` for no login and no TLS").read_root()
        model = root.validate_optional(WebConfigModel)
        headers = model.http_server_config.headers if model.http_server_config else None
        return WebConfig(
            users=model.basic_auth_users,
            tls=read_tls_config(root.get_child("tls_server_config")),
            headers=headers.model_dump(by_alias=True, exclude_unset=True) if headers else {},
        )
