"""The exporter behind nginx."""

import pytest

from jobwatch_exporter.demo.server_process import Server, find_free_port
from tests.support.helpers import fetch_url
from tests.support.web_harness import build_auth_headers, build_hourly_job, hash_password, start_web_harness

SECRET = "password=hunter2"
PATHS = ["/job?name=backup", "/api/v1/runs?job=backup"]


@pytest.fixture
def start_proxy(stack, tmp_path):
    """Return a function that starts an exporter with a failed run behind nginx, and returns (harness, proxy URL)."""

    def start_servers(*options, location="/", target="", **harness_options):
        config = {"jobs": [build_hourly_job("backup")]}
        harness = stack.enter_context(start_web_harness(tmp_path, config, *options, **harness_options))
        harness.report_run("backup", "failure", 60, exit_status=28, host="db1", output=SECRET)
        (nginx_config_path := tmp_path / "nginx.conf").write_text(f"""
            daemon off; user nobody nogroup; pid {tmp_path}/nginx.pid; events {{}}
            http {{ access_log off; server {{
                listen 127.0.0.1:{(port := find_free_port())};
                location {location} {{ proxy_pass {harness.url}{target}; }}
            }} }}""")
        command = ["/usr/sbin/nginx", "-e", "stderr", "-c", nginx_config_path]
        stack.enter_context(Server(command, port, tmp_path / "nginx.log"))
        return harness, f"http://127.0.0.1:{port}"

    return start_servers


def is_output_visible(url, **options):
    status, body = fetch_url(url, **options)
    assert (status, b"db1" in body) == (200, True)
    return SECRET.encode() in body


def test_proxy_receives_no_output_without_login(start_proxy):
    _, proxy_url = start_proxy()
    assert [is_output_visible(proxy_url + path) for path in PATHS] == [False, False]


@pytest.mark.parametrize("target", ["", "/"], ids=["prefix passed on", "prefix stripped"])
def test_authenticated_request_receives_output_under_prefix(start_proxy, target):
    _, proxy_url = start_proxy(
        "--web.external-url=https://ops.invalid/jobs",
        location="/jobs/",
        target=target,
        web_config={"basic_auth_users": {"ana": hash_password("right")}},
    )
    for path in PATHS:
        assert fetch_url(f"{proxy_url}/jobs{path}")[0] == 401
        assert is_output_visible(f"{proxy_url}/jobs{path}", headers=build_auth_headers("ana", "right"))
