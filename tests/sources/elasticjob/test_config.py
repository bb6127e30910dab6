import json

import pytest

from jobwatch_exporter.config.loader import ConfigError, load_config

ENTRY = {"servers": "zk1:2181", "namespace": "shop", "timezone": "GMT+8"}


@pytest.fixture
def source_loader(write_config):
    def load_sources(*entries):
        text = json.dumps({"discovery": {"elasticjob": entries}})
        return load_config(write_config(text)).sources

    return load_sources


@pytest.mark.parametrize("servers", ["zk1:2181, zk2/apps", ["zk1:2181", "zk2/apps"]])
def test_servers_accept_list_or_string_with_chroot(source_loader, servers):
    [source] = source_loader(ENTRY | {"servers": servers})
    assert (source.servers, source.name) == ("zk1:2181,zk2/apps", "elasticjob:shop")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"servers": "zk1", "namespace": "shop"}], "timezone: this key is required"),
        ([ENTRY | {"timezone": "Beijing"}], "unknown time zone"),
        ([ENTRY | {"servers": "zk://zk1"}], "host:port"),
        ([ENTRY | {"digest": "hunter2"}], "expected user:password"),
        ([ENTRY, ENTRY], "listed twice"),
    ],
)
def test_invalid_entry_raises_config_error(source_loader, entries, message):
    with pytest.raises(ConfigError, match=message) as exc_info:
        source_loader(*entries)
    assert "hunter2" not in str(exc_info.value)


def test_repr_omits_digest(source_loader):
    assert "hunter2" not in repr(source_loader(ENTRY | {"digest": "watcher:hunter2"}))
