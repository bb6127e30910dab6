"""Scrapes have priority. Each test counts the responses sent before the scrape's, and measures no time."""

import selectors
import socket

from tests.support.web_harness import build_auth_headers, build_hourly_job, hash_password, start_web_harness

CLIENT_COUNT = 200


def send_concurrent_requests(stack, harness, path, headers):
    """Send CLIENT_COUNT requests, and return a selector that reports the sockets that have a response."""
    selector = stack.enter_context(selectors.DefaultSelector())
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    for index in range(CLIENT_COUNT):
        client_socket = stack.enter_context(socket.create_connection(("127.0.0.1", harness.exporter.port)))
        client_socket.sendall(f"GET {path}{index} HTTP/1.1\r\nHost: localhost\r\n{header_lines}\r\n".encode())
        selector.register(client_socket, selectors.EVENT_READ)
    stack.callback(harness.exporter.kill)  # do not wait for the remaining responses
    assert selector.select(60)
    return selector


def test_scrape_has_priority_over_200_queries_at_10000_shards(tmp_path, stack):
    config = {"jobs": [build_hourly_job(f"job-{index}", shards=10) for index in range(1000)]}
    harness = stack.enter_context(start_web_harness(tmp_path, config))
    harness.fetch_path("/metrics")
    selector = send_concurrent_requests(stack, harness, "/?q=job-", {})
    assert b"\njobwatch_redis_up 1" in harness.fetch_path("/metrics")[1]
    assert len(selector.select(0)) < CLIENT_COUNT / 2


def test_scrape_is_not_blocked_by_wrong_passwords(tmp_path, stack):
    slow_hash = hash_password("x").replace("$04$", "$31$")  # verifying it takes days
    web_config = {"basic_auth_users": {"prometheus": hash_password("right"), "ana": slow_hash}}
    harness = stack.enter_context(start_web_harness(tmp_path, {"jobs": []}, web_config=web_config))
    harness.fetch_path("/metrics", headers=build_auth_headers("prometheus", "right"))
    selector = send_concurrent_requests(stack, harness, "/?q=", build_auth_headers("ana", "wrong"))
    assert harness.fetch_path("/metrics", headers=build_auth_headers("prometheus", "right"))[0] == 200
    assert {key.fileobj.recv(12) for key, _ in selector.select(0)} == {b"HTTP/1.1 429"}
