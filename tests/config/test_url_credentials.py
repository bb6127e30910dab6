"""A password from ${NAME} reaches the server unchanged, whatever characters it contains."""

from contextlib import closing

import pytest
from sqlalchemy import make_url

from jobwatch_exporter.config.loader import load_config
from jobwatch_exporter.storage.connection import RedisConnection

SPECIAL_CHARACTER_PASSWORD = "p@ss%41/100%?#&+ é:${X}"


def load_redis_endpoint(write_config, url, **environment):
    return load_config(write_config(f"redis: {{url: '{url}'}}"), environment).redis


@pytest.mark.parametrize("url", ["redis://:${P}@{}/0", "redis://{}/0?password=${P}"])
def test_redis_url_password_variable_is_encoded(write_config, redis_server, client, url):
    client.config_set("requirepass", SPECIAL_CHARACTER_PASSWORD)
    endpoint = load_redis_endpoint(write_config, url.replace("{}", redis_server.address), P=SPECIAL_CHARACTER_PASSWORD)
    with closing(RedisConnection(endpoint)) as connection:
        assert connection.client.ping()


@pytest.mark.parametrize("password", [SPECIAL_CHARACTER_PASSWORD, "p%40ss"])
def test_database_url_password_variable_is_encoded(write_config, password):
    text = "pipelines: [{name: p, query: q, database: 'mysql://${U}:${P}@${HOST}/shop'}]"
    environment = {"U": "me@site", "P": password, "HOST": "[::1]:3307"}
    url = make_url(load_config(write_config(text), environment).pipelines[0].database)
    assert (url.username, url.password, url.host, url.port) == ("me@site", password, "::1", 3307)


@pytest.mark.parametrize(("url", "value"), [("${V}", "redis://me:p%40ss@h"), ("redis://${V}@h", "me:p@ss")])
def test_variable_can_hold_full_url_or_credentials(write_config, url, value):
    options = load_redis_endpoint(write_config, url, V=value).options
    assert (options["username"], options["password"]) == ("me", "p@ss")
