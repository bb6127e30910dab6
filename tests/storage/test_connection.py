"""How a Redis error is shown to a user."""

import pytest
import redis


def test_script_error_omits_digest_and_line(connection, client):
    client.config_set("maxmemory", 1)
    with pytest.raises(redis.ResponseError, match="user_script") as error:
        client.eval("redis.call('SET', KEYS[1], 1)", 1, "key")
    assert connection.format_error(error.value).endswith("used memory > 'maxmemory'")
