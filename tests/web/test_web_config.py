"""Loading of --web.config.file, and the parts of authentication that need no server."""

import asyncio
import json
import ssl
import threading

import bcrypt
import pytest
import trustme

from jobwatch_exporter.cli import main
from jobwatch_exporter.config.loader import ConfigError
from jobwatch_exporter.web.auth.password_verifier import MAX_PENDING_ATTEMPTS, PasswordVerifier, TooManyAttemptsError
from jobwatch_exporter.web.auth.tls import TlsModel
from jobwatch_exporter.web.auth.web_config import HeadersModel, WebConfig, WebConfigModel, load_web_config
from tests.support.helpers import get_doc_code_block, read_doc_page
from tests.support.web_harness import hash_password

TLS_FILE_SETTINGS = "cert_file: server.crt, key_file: server.key"
USERS = {"ana": hash_password("right").encode(), "prometheus": hash_password("scraper").encode()}


@pytest.fixture(scope="module")
def tls_directory(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.crt")
    server_certificate = authority.issue_cert("localhost")
    server_certificate.cert_chain_pems[0].write_to_path(directory / "server.crt")
    server_certificate.private_key_pem.write_to_path(directory / "server.key")
    authority.private_key_pem.write_to_path(directory / "other.key")
    return directory


@pytest.fixture
def load_config_text(tls_directory):
    def load_text(text):
        (tls_directory / "web.yml").write_text(text)
        return load_web_config(tls_directory / "web.yml")

    return load_text


def test_docs_example_loads_and_docs_list_every_key(load_config_text):
    config = load_config_text(get_doc_code_block("login", "Login and TLS"))
    assert (config.has_authentication, config.tls.context.minimum_version) == (True, ssl.TLSVersion.TLSv1_2)
    keys = (*WebConfigModel.get_keys(), *HeadersModel.get_keys(), *TlsModel.get_keys())
    assert [key for key in keys if key not in read_doc_page("login")] == []


def test_empty_sections_yield_default_config(load_config_text):
    assert load_config_text("tls_server_config: {}\nbasic_auth_users:\n") == load_config_text("{}") == WebConfig()


def test_inline_certificates_are_accepted(load_config_text, tls_directory):
    names = {"cert": "server.crt", "key": "server.key", "client_ca": "ca.crt"}
    section = {key: (tls_directory / name).read_text() for key, name in names.items()}
    section["client_auth_type"] = "RequireAndVerifyClientCert"
    assert load_config_text(json.dumps({"tls_server_config": section})).has_authentication


def test_versions_and_cipher_suites_apply_to_ssl_context(load_config_text):
    suites = "cipher_suites: [TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384]"
    context = load_config_text(f"tls_server_config: {{{TLS_FILE_SETTINGS}, max_version: TLS12, {suites}}}").tls.context
    names = [cipher["name"] for cipher in context.get_ciphers() if cipher["protocol"] == "TLSv1.2"]
    assert names == ["ECDHE-ECDSA-AES256-GCM-SHA384"]
    assert context.maximum_version == ssl.TLSVersion.TLSv1_2


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("# later", "the file is empty"),
        ("basic_auth_user: {}", "unknown key 'basic_auth_user'; did you mean basic_auth_users?"),
        ("basic_auth_users: {ana: hunter2}", "basic_auth_users: ana: expected a bcrypt hash"),
        ("basic_auth_users: {ana:hunter2}", "may not contain a colon"),
        ("basic_auth_users:\n  ana:", "ana: has no value"),
        ("basic_auth_users: [ana]", "expected keys and values"),
        ("rate_limit: {interval: 1s}", "rate_limit: not supported"),
        ("http_server_config: {http2: true}", "HTTP/2 is not supported"),
        ("http_server_config: {headers: {Server: x}}", "unknown key 'Server'"),
        (
            "http_server_config: {headers: {X-Frame-Options: allow}}",
            "'allow' is not supported; use one of deny, sameorigin",
        ),
        ("tls_server_config: {cert_file: server.crt}", "set exactly one of key_file and key"),
        ("tls_server_config: {cert_file: no.crt, key: hunter2}", "no.crt: No such file"),
        ("tls_server_config: {cert_file: server.crt, key_file: other.key}", "its own unencrypted"),
    ],
)
def test_invalid_config_error_has_line_number_and_no_secret(load_config_text, text, expected_error):
    with pytest.raises(ConfigError, match=r"web\.yml:\d: ") as error:
        load_config_text(text)
    assert (expected_error in str(error.value), "hunter2" in str(error.value)) == (True, False)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ("curve_preferences: [X25519]", "curve_preferences: not supported"),
        ("min_version: TLS10", "'TLS10' is not supported"),
        ("min_version: TLS13, max_version: TLS12", "lower than min_version"),
        ("cipher_suites: [TLS_RSA_WITH_RC4_128_SHA]", "is not supported"),
        ("client_auth_type: RequireAnyClientCert", "is not supported"),
        ("client_auth_type: RequireAndVerifyClientCert", "set exactly one of client_ca_file and"),
        ("client_ca_file: ca.crt", "a client CA needs a type that verifies"),
        ("client_allowed_sans: [ana]", "needs client_auth_type: RequireAndVerifyClientCert"),
    ],
)
def test_unsupported_tls_settings_are_rejected(load_config_text, settings, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        load_config_text(f"tls_server_config: {{{TLS_FILE_SETTINGS}, {settings}}}")


@pytest.mark.parametrize("url", ["jobs.invalid", "https://a:b@jobs.invalid", "http://h/?x=1"])
def test_invalid_external_url_is_rejected(url, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", f"--web.external-url={url}"])
    assert "--web.external-url: expected" in capsys.readouterr().err


@pytest.fixture
def checked_passwords(monkeypatch):
    """Record the passwords passed to bcrypt.checkpw, in order."""
    passwords, original_checkpw = [], bcrypt.checkpw
    monkeypatch.setattr(
        bcrypt,
        "checkpw",
        lambda password, password_hash: passwords.append(password) or original_checkpw(password, password_hash),
    )
    return passwords


def verify_concurrently(credentials):
    async def run_attempts():
        verifier = PasswordVerifier()
        verifications = (verifier.verify_password(USERS, user, password, "proxy") for user, password in credentials)
        # Block the worker until every attempt is queued: these low-cost hashes could otherwise finish first.
        verifier._executor.submit((all_submitted_event := threading.Event()).wait)
        results = asyncio.gather(*verifications, return_exceptions=True)
        asyncio.get_running_loop().call_soon(all_submitted_event.set)
        return await results

    return asyncio.run(run_attempts())


def test_correct_password_is_verified_once(checked_passwords):
    assert (verify_concurrently([("ana", b"right")] * 5), checked_passwords) == ([True] * 5, [b"right"])


def test_unknown_user_runs_bcrypt_and_is_rejected(checked_passwords):
    assert (verify_concurrently([("eve", b"right")] * 2), checked_passwords) == ([False] * 2, [b"right"] * 2)


def test_wrong_passwords_delay_first_scrape_by_one_check_per_queue(checked_passwords):
    invalid_attempts = [(user, b"wrong") for index in range(100) for user in ("ana", f"user-{index}")]
    *rejected_results, scrape_result = verify_concurrently([*invalid_attempts, ("prometheus", b"scraper")])
    assert (scrape_result, checked_passwords.index(b"scraper")) == (True, 2)
    assert (
        sum(isinstance(result, TooManyAttemptsError) for result in rejected_results) == 200 - 2 * MAX_PENDING_ATTEMPTS
    )
