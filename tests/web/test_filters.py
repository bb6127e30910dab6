import json
from contextlib import closing

import pytest

from jobwatch_exporter.config.loader import load_config
from jobwatch_exporter.demo.servers import start_redis
from jobwatch_exporter.query.search import JobNotFoundError, SearchIndex, ShardFilter
from tests.support.engine_harness import EngineHarness
from tests.support.web_harness import build_hourly_job

JOBS = [
    build_hourly_job("load", labels={"team": "data", "env": "prod"}),
    build_hourly_job("vacuum", labels={"team": "database", "owner": "Ops Crew"}),
    build_hourly_job("import-7", shards=20),
    build_hourly_job("order-sync", shards="0=Beijing,1=Shanghai"),
    build_hourly_job("mail", shards=["eu", "eu-west", "region=us"]),
    build_hourly_job("日报 a=b"),
]


@pytest.fixture(scope="module")
def select_shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("filters")
    with start_redis(directory) as redis:
        config = {"redis": {"url": f"redis://{redis.address}"}, "jobs": JOBS}
        (directory / "config.yaml").write_text(json.dumps(config))
        with closing(EngineHarness(load_config(directory / "config.yaml"), persist=False)) as engine:
            snapshot = engine.read_snapshot()
    search_index = SearchIndex()
    return lambda **filter_fields: [
        f"{shard_view.job.name}:{shard_view.shard}".rstrip(":")
        for shard_view in search_index.select_shards(snapshot, ShardFilter(**filter_fields))
    ]


@pytest.mark.parametrize(
    ("search_text", "expected_shards"),
    [
        ("DATA", ["load", "vacuum"]),
        ("team=data", ["load"]),
        ("team=dat", []),
        ('{env="prod", team="data"}', ["load"]),
        ('{team="data",env="prod"}', ["load"]),
        ("team=data env=test", []),
        ('owner="ops crew"', ["vacuum"]),
        ('"ops crew"', ["vacuum"]),
        ('job_name="order-sync" shard="1=Shanghai"', ["order-sync:1=Shanghai"]),
        ("source=config vac", ["vacuum"]),
        ("import 7", ["import-7:7"]),
        ("import-7:17", ["import-7:17"]),
        ("order-sync 1", ["order-sync:1=Shanghai"]),
        ("order-sync:1=Shanghai", ["order-sync:1=Shanghai"]),
        ("shang", ["order-sync:1=Shanghai"]),
        ("eu", ["mail:eu"]),
        ("region=us", ["mail:region=us"]),
        ("日报", ["日报 a=b"]),
        ("a=b", ["日报 a=b"]),
        ('"', []),
        ("load\0data", ["load"]),
    ],
)
def test_search_matches_name_substrings_and_exact_labels_and_shards(select_shards, search_text, expected_shards):
    assert select_shards(q=search_text) == expected_shards


@pytest.mark.parametrize("shard", ["1=Shanghai", "1", "Shanghai"])
def test_shard_filter_matches_index_or_parameter(select_shards, shard):
    assert select_shards(job="order-sync", shard=shard) == ["order-sync:1=Shanghai"]


def test_shard_filter_without_job_searches_all_jobs(select_shards):
    assert select_shards(shard="1") == ["import-7:1", "order-sync:1=Shanghai"]


@pytest.mark.parametrize(
    ("filter_fields", "message"),
    [
        ({"job": "ordersync"}, "no job is called 'ordersync'; did you mean 'order-sync'"),
        ({"job": "zzz"}, "no job is called 'zzz'$"),
        ({"job": "mail", "shard": "eu-wset"}, "no shard 'eu-wset'; did you mean 'eu-west'"),
        ({"job": "load", "shard": "1"}, "it is not sharded"),
    ],
)
def test_unknown_name_raises_error_with_suggestion(select_shards, filter_fields, message):
    with pytest.raises(JobNotFoundError, match=message):
        select_shards(**filter_fields)
