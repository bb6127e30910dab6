"""Builds an SSL context from the `tls_server_config` section of the web config."""

import ssl
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from jobwatch_exporter.config.models.base import ConfigModel
from jobwatch_exporter.config.models.fields import Boolean, ParsedBy, Text, build_choice_parser
from jobwatch_exporter.config.nodes import ConfigNode
from jobwatch_exporter.model.setting_parsers import parse_text

_TLS_VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
# The toolkit's other types accept an unverified certificate, which the ssl module cannot do.
_CLIENT_AUTH_TYPES = ("NoClientCert", "VerifyClientCertIfGiven", "RequireAndVerifyClientCert")
# Go's name -> OpenSSL's name, for the TLS 1.2 cipher suites that are still secure.
_CIPHER_SUITES = {
    f"TLS_ECDHE_{key}_WITH_{go_name}": f"ECDHE-{key}-{openssl_name}"
    for key in ("ECDSA", "RSA")
    for go_name, openssl_name in (
        ("AES_128_GCM_SHA256", "AES128-GCM-SHA256"),
        ("AES_256_GCM_SHA384", "AES256-GCM-SHA384"),
        ("CHACHA20_POLY1305_SHA256", "CHACHA20-POLY1305"),
    )
}


@dataclass(frozen=True)
class TlsConfig:
    """A server's SSL context, and its requirements for client certificates."""

    context: ssl.SSLContext = field(repr=False)
    is_client_cert_required: bool
    allowed_names: frozenset[str]  # subject alternative names of client certificates; empty allows any
    files: tuple[Path, ...]  # the certificate and key files, which are polled for renewal


def _build_list_parser(parse_item: Callable[[object], object]) -> ParsedBy:
    def parse_list(value: object) -> tuple[object, ...]:
        if not isinstance(value, list) or not value:
            raise ValueError("expected a list of at least one name")
        return tuple(map(parse_item, value))

    return ParsedBy(parse_list)


TlsVersion = Annotated[str, build_choice_parser(_TLS_VERSIONS)]


class TlsModel(ConfigModel):
    """The `tls_server_config` section. `cert`, `key` and `client_ca` hold PEM text, and `*_file` a path instead."""

    cert: Text = ""
    cert_file: Text = ""
    key: Text = ""
    key_file: Text = ""
    client_ca: Text = ""
    client_ca_file: Text = ""
    client_auth_type: Annotated[str, build_choice_parser(_CLIENT_AUTH_TYPES)] = "NoClientCert"
    client_allowed_sans: Annotated[tuple[str, ...], _build_list_parser(parse_text)] = ()
    min_version: TlsVersion = "TLS12"
    max_version: TlsVersion = "TLS13"
    cipher_suites: Annotated[tuple[str, ...], _build_list_parser(build_choice_parser(_CIPHER_SUITES).parse)] = ()
    prefer_server_cipher_suites: Boolean = True
    curve_preferences: object = None


def read_tls_config(node: ConfigNode) -> TlsConfig | None:
    """Validate the section and load its certificates, reporting errors to `node`. Return None if it is empty.

    Relative paths start at the directory of the web config.
    """
    model = node.validate_optional(TlsModel)
    if not node.entries:
        return None
    is_client_cert_required = model.client_auth_type == "RequireAndVerifyClientCert"
    if model.client_allowed_sans and not is_client_cert_required:
        node.add_error("client_allowed_sans", "needs client_auth_type: RequireAndVerifyClientCert")
    if "curve_preferences" in node.entries:
        node.add_error("curve_preferences", "not supported; leave the key out")
    if model.min_version > model.max_version:
        node.add_error("max_version", "is lower than min_version")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = _TLS_VERSIONS[model.min_version]
    context.maximum_version = _TLS_VERSIONS[model.max_version]
    context.set_ciphers(":".join(_CIPHER_SUITES[name] for name in model.cipher_suites or _CIPHER_SUITES))
    if not model.prefer_server_cipher_suites:
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE
    _load_certificates(context, model, node)
    files = tuple(node.file.path.parent / path for key, path in model if key.endswith("_file") and path)
    return TlsConfig(context, is_client_cert_required, frozenset(model.client_allowed_sans), files)


def _load_certificates(context: ssl.SSLContext, model: TlsModel, node: ConfigNode) -> None:
    with ExitStack() as exit_stack:
        certificate_file, key_file = (_resolve_pem_file(model, node, key, exit_stack) for key in ("cert", "key"))
        try:
            if certificate_file and key_file:
                # Without `password`, OpenSSL would prompt on the terminal for an encrypted key.
                context.load_cert_chain(certificate_file, key_file, password="")
        except OSError:
            node.add_error(None, "expected a certificate and its own unencrypted key, both in PEM")
        if model.client_auth_type == "NoClientCert":
            if node.entries.keys() & {"client_ca", "client_ca_file"}:
                node.add_error("client_auth_type", "a client CA needs a type that verifies client certificates")
        elif ca_file := _resolve_pem_file(model, node, "client_ca", exit_stack):
            # Never CERT_REQUIRED: pings and health probes have no certificate. Authenticator rejects other requests.
            context.verify_mode = ssl.CERT_OPTIONAL
            try:
                context.load_verify_locations(ca_file)
            except OSError:
                node.add_error(None, "expected the client CA's certificates in PEM")


def _resolve_pem_file(model: TlsModel, node: ConfigNode, key: str, exit_stack: ExitStack) -> Path | None:
    """Return the path under `<key>_file`, or a private temporary file with the text under `key`; None after an error.

    The ssl module loads private keys only from files. `exit_stack` deletes the temporary file.
    """
    present_keys = [name for name in (f"{key}_file", key) if name in node.entries]
    if len(present_keys) != 1:
        node.add_error(None, f"set exactly one of {key}_file and {key}")
        return None
    if (present_key := present_keys[0]) not in model.model_fields_set:  # invalid, and already reported
        return None
    value: str = getattr(model, present_key)
    try:
        if present_key == key:
            path = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()), key)
            path.write_text(f"{value}\n")
        else:
            (path := node.file.path.parent / value).open("rb").close()
    except OSError as error:
        node.add_error(present_key, f"{error.filename}: {error.strerror}")
    except ValueError as error:  # a NUL in the path, or text that is not valid Unicode
        node.add_error(present_key, str(error))
    else:
        return path
    return None
