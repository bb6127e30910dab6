"""`status` and the shipped alert rules produce the same states for randomly generated shards."""

import gzip
import json
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import yaml
from msgspec.structs import replace

from jobwatch_exporter import resources
from jobwatch_exporter.evaluation.context import EvaluationContext
from jobwatch_exporter.evaluation.evaluator import evaluate_shard
from jobwatch_exporter.metrics.gzip_cache import build_gzip_body, compress_blocks, decompress_blocks
from jobwatch_exporter.metrics.shard_metrics import ShardMetrics
from tests.support.helpers import ParsedMetrics, get_status_json

SCHEDULES = [
    {"every": "45s"},
    {"every": "1h"},
    {"cron": "* * * * *"},
    {"cron": "*/45 * * * *", "timezone": "Asia/Kathmandu"},
    {"cron": "0 7-23 * * *", "timezone": "Europe/Berlin"},
    {"cron": "0 0 9 ? * MON-FRI", "timezone": "Asia/Shanghai"},
    {"cron": "0 0 0 1 1 ? 2020"},
]
ALERT_BY_STATE = {
    "down": "JobDown",
    "timeout": "JobTimeout",
    "failed": "JobFailed",
    "invalid": "JobRecordInvalid",
}


def render_blocks(metrics, snapshot):
    with ThreadPoolExecutor(1) as executor:
        return compress_blocks(list(metrics.render(snapshot)), executor)


def generate_random_keys(rng, name, now):
    def generate_duration():
        return rng.choice([1000, 60_000, 600_000, 10**7, 10**9]) * rng.randint(0, 1000) // 1000

    start, selector = now - generate_duration(), rng.random()
    keys = {f"JobDownException:{name}": "soon" if selector < 0.05 else start}
    if selector < 0.4:
        keys[f"JobDurationMillis:{name}"] = generate_duration()
    elif selector < 0.9:
        finish = rng.randint(start, now)
        previous_duration = generate_duration()
        record = {
            "format": 1,
            "start": start,
            "finish": finish,
            "finished_start": start,
            "recent": [[start - previous_duration, previous_duration], [start, finish - start]],
            "finish_only": rng.random() < 0.2,
            "streak": rng.choice([0, 0, 1, 2]),
            "open": [
                {"start": start - generate_duration(), "renewed": rng.choice([None, now, now - generate_duration()])}
                for _ in range(rng.choice([0, 0, 1, 2]))
            ],
        }
        keys[f"jobwatch:{{JobDownException:{name}}}"] = json.dumps(record)
    return keys


def test_status_command_matches_alert_rules(client, engine_factory, tmp_path):
    # Use a half second, because exactly on a boundary the rules' floating-point sums may round either way.
    rng, now = random.Random(20270105), int(time.time()) + 100.5
    jobs = []
    for number in range(400):
        limits = rng.choice([{}, {"timeout": "2m"}, {"grace": "0"}, {"failure_threshold": 2}])
        jobs.append({"name": f"j{number}", **rng.choice(SCHEDULES), **limits})
        if number % 20:
            client.mset(generate_random_keys(rng, f"j{number}", int(now * 1000)))
    engine = engine_factory(json.dumps({"jobs": jobs}))
    snapshot = engine.read_snapshot(evaluation_time=now)
    metrics = ParsedMetrics(b"".join(decompress_blocks(render_blocks(ShardMetrics(), snapshot))).decode())
    statuses = get_status_json(tmp_path / "config.yaml", "--at", now)

    def build_input_series(sample):
        # promtool's clock starts at zero.
        value = sample.value - now if sample.name.endswith("timestamp_seconds") else sample.value
        labels = ",".join(f"{name}={json.dumps(text)}" for name, text in sample.labels.items())
        return {"series": f"{sample.name}{{{labels}}}", "values": f"{value:f}"}

    expected_samples = [
        {"labels": f'{{alertname="{ALERT_BY_STATE[problem]}",job_name="{name}"}}', "value": 1}
        for (name, _), status in statuses.items()
        for problem in status["problems"]
    ]
    query = 'group by (alertname, job_name) (ALERTS{job_name!=""})'
    rule_test = {
        "interval": "1m",
        "input_series": [build_input_series(sample) for sample in metrics.samples],
        "promql_expr_test": [{"expr": query, "eval_time": "0s", "exp_samples": expected_samples}],
    }
    path = tmp_path / "rule_test.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(resources.RULES_FILE)], "tests": [rule_test]}))
    result = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    state_counts = Counter(problem for status in statuses.values() for problem in status["problems"] or ["healthy"])
    assert all(state_counts[state] >= 10 for state in (*ALERT_BY_STATE, "healthy")), state_counts


def test_incremental_evaluation_matches_full_evaluation(client, engine_factory):
    rng, now = random.Random(7), int(time.time()) + 100
    jobs = [{"name": f"j{number}", **rng.choice(SCHEDULES), "timeout": 30 + number} for number in range(150)]
    jobs += [{"name": f"j{number}", **rng.choice(SCHEDULES)} for number in range(150, 600)]
    for job in jobs:
        client.mset(generate_random_keys(rng, job["name"], now * 1000))
    engine, cached_metrics = engine_factory(json.dumps({"jobs": jobs})), ShardMetrics()
    for step in (0, 1, 7, 20, 33, 45, 61, 300, 3600, 4000, 86400):
        now += step
        for job in rng.sample(jobs, 20):
            client.mset(generate_random_keys(rng, job["name"], now * 1000))
        snapshot = engine.read_snapshot(evaluation_time=now)
        for view in snapshot.shard_views:
            context = EvaluationContext(view.context.metadata)
            expected_status = evaluate_shard(view.job, view.record, context, now, view.status)
            assert replace(view.status, valid_until=0) == replace(expected_status, valid_until=0)
        gzip_body = build_gzip_body(render_blocks(cached_metrics, snapshot))
        lines = b"".join(decompress_blocks(render_blocks(ShardMetrics(), snapshot))).splitlines()
        assert sorted(gzip.decompress(gzip_body).splitlines()) == sorted(lines)
