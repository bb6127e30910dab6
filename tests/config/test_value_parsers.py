from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobwatch_exporter.protocol.durations import format_duration, format_duration_and_limit, parse_duration
from jobwatch_exporter.storage.redis_url import parse_redis_url


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("500ms", 0.5), ("1h30m", 5400), ("2d", 172800), ("1.5 h", 5400)],
)
def test_parse_duration_returns_seconds(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1", "1h30", "1M", "nan", "inf", "1e3", "1,5h", "99999d"])
def test_parse_duration_rejects_invalid_text(text):
    with pytest.raises(ValueError, match=r"not a duration|ten years"):
        parse_duration(text)


@given(st.integers(0, 999), st.integers(0, 99), st.integers(0, 9999), st.integers(0, 9999))
def test_parse_duration_sums_units(days, hours, seconds, millis):
    expected = days * 86400 + hours * 3600 + seconds + millis / 1000
    assert parse_duration(f"{days}d{hours}h{seconds}s{millis}ms") == pytest.approx(expected)


@given(st.text("0123456789.dhms e-٣") | st.text())
def test_parse_duration_is_finite_or_raises_value_error(text):
    with suppress(ValueError):
        assert 0 <= parse_duration(text) < 1e9


@pytest.mark.parametrize(
    ("seconds", "expected_text"),
    [(0.25, "0.25 s"), (840, "14 min"), (7530, "2 h 5 min"), (86460, "1 d"), (61, "1 min 1 s")],
)
def test_format_duration_uses_at_most_two_units(seconds, expected_text):
    assert format_duration(seconds) == expected_text


def test_sentinel_url_parses_nodes_master_database_and_credentials():
    endpoint = parse_redis_url("rediss+sentinel://u:p%40ss@a:1,[::1]/main/3?sentinel_password=s")
    assert (endpoint.mode, endpoint.master_name, endpoint.is_tls) == ("sentinel", "main", True)
    assert endpoint.nodes == (("a", 1), ("::1", 26379))
    assert endpoint.options == {
        "username": "u",
        "password": "p@ss",
        "db": 3,
        "sentinel_password": "s",
    }


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "redis://a,b",
        "redis://a:99999",
        "redis://a/first",
        "redis://a?socket_timeout=nan",
        "redis://a?socket_connect_timeout=0",
        "redis+sentinel://a:1",
        "redis+cluster://a:1/2",
        "redis://a?ssl_ca_certs=ca.pem",
        "unix://relative/path",
    ],
)
def test_invalid_redis_url_is_rejected(url):
    with pytest.raises(ValueError, match="Redis"):
        parse_redis_url(url)


@pytest.mark.parametrize(
    ("seconds", "limit", "expected"),
    [
        (3640, 3600, ("1 h 40 s", "1 h")),
        (3640.7, 3600, ("1 h 40 s", "1 h")),
        (3600, 3630, ("1 h", "1 h 30 s")),
        (3600.25, 3600, ("1 h 0.25 s", "1 h")),
        (86_400 + 125, 86_400, ("1 d 2 min 5 s", "1 d")),
        (9.96, 10, ("9.96 s", "10 s")),
        (59.99, 60, ("59.99 s", "1 min")),
        (3600, 3600, ("1 h", "1 h")),
        (3725, 3600, ("1 h 2 min", "1 h")),
        (5, float("inf"), ("5 s", "no limit")),
    ],
)
def test_duration_and_limit_read_differently_if_they_differ(seconds, limit, expected):
    assert format_duration_and_limit(seconds, limit) == expected
