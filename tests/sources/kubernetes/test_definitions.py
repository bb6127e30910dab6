"""Job definitions derived from a CronJob and the source's settings."""

import json
import subprocess
import sys
from datetime import datetime

import pytest

from jobwatch_exporter.config.loader import ConfigError, load_config
from jobwatch_exporter.discovery.merge import DefinitionMerger
from jobwatch_exporter.sources.kubernetes.cronjob_tracker import CronJobTracker
from jobwatch_exporter.sources.kubernetes.source import KubernetesSource
from tests.support.kubernetes_objects import build_cronjob


def discover_job(annotations=None, defaults=None, source=None, **spec):
    """Return the job that a CronJob defines, or None, and the causes of its problems."""
    source = source or KubernetesSource()
    tracker = CronJobTracker(source)
    tracker.upsert_object(build_cronjob(metadata={"annotations": annotations or {}}, **spec))
    definition_set = source.apply_settings(tracker.pop_updates()[0])
    jobs, problems = DefinitionMerger(defaults or {}, {}, {}).merge_definitions({source.name: definition_set})
    return next(iter(jobs.values()), None), [problem.cause for problem in problems]


@pytest.fixture
def source_loader(write_config):
    def load_sources(*entries):
        text = json.dumps({"discovery": {"kubernetes": entries}})
        return load_config(write_config(text)).sources

    return load_sources


def test_job_name_is_namespace_and_cronjob_name():
    assert discover_job()[0].name == "shop/backup"


def test_job_name_includes_cluster_prefix():
    assert discover_job(source=KubernetesSource(cluster="eu"))[0].name == "eu/shop/backup"


def test_fire_time_in_dst_gap_is_skipped():
    job, _ = discover_job(schedule="30 2 * * *", timeZone="Europe/Berlin")
    evening, monday = map(datetime.fromisoformat, ("2027-03-27T20:00Z", "2027-03-29T02:30+02:00"))
    assert job.schedule.next_after(evening.timestamp()) == monday.timestamp()


@pytest.mark.parametrize(
    ("options", "expected_timezone"),
    [
        ({}, "UTC"),
        ({"source": KubernetesSource(timezone="Asia/Tokyo")}, "Asia/Tokyo"),
        ({"source": KubernetesSource(timezone="Asia/Tokyo"), "timeZone": "Asia/Dubai"}, "Asia/Dubai"),
        ({"schedule": "CRON_TZ=Asia/Dubai 0 6 * * *"}, "Asia/Dubai"),
    ],
)
def test_timezone_comes_from_cronjob_then_source(options, expected_timezone):
    assert discover_job(defaults={"timezone": "Europe/Paris"}, **options)[0].schedule.timezone == expected_timezone


def test_default_shards_are_ignored():
    assert discover_job(defaults={"shards": 3})[0].shards == ("",)


def test_suspended_cronjob_is_disabled_despite_annotation():
    assert discover_job({"jobwatch/disabled": "false"}, suspend=True)[0].disabled


def test_fixed_delay_annotation_replaces_schedule():
    job, problems = discover_job({"jobwatch/fixed-delay": "1m"})
    assert (job.schedule.expression, problems) == ("fixed_delay 60s", [])


def test_annotations_set_job_settings():
    job, problems = discover_job(
        {
            "jobwatch/timeout": "2h",
            "jobwatch/failure-threshold": "2",
            "jobwatch/runbook_url": "https://wiki.example/backup",
            "jobwatch/labels.team": "storage",
            "example.com/timeout": "other",
        }
    )
    assert (job.timeout, job.failure_threshold, job.labels) == (7200, 2, (("team", "storage"),))
    assert (job.runbook_url, problems) == ("https://wiki.example/backup", [])


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("grace", "soon", "grace: 'soon' is not a duration"),
        ("timout", "2h", "timout: unknown key"),
        ("name", "billing/invoices", "name: is ignored"),
        ("cron", "0 0 1 1 *", "cron: is ignored"),
        ("fixed-delay", "soon", "fixed_delay: 'soon' is not a duration"),
        ("labels", "team=shop", "such as jobwatch/labels.team"),
        ("labels.job", "x", "'job' is reserved"),
    ],
)
def test_invalid_annotation_is_reported_and_ignored(key, value, cause):
    job, [problem] = discover_job({f"jobwatch/{key}": value})
    assert cause in problem
    assert job == discover_job()[0]


def test_default_grace_includes_starting_deadline():
    assert discover_job(defaults={"grace": "10m"}, startingDeadlineSeconds=300)[0].grace == 900


@pytest.mark.parametrize(
    ("schedule", "expected_delay"), [("15 * * * *", 3600), ("0 9-17 * * 1-5", 3600), ("@weekly", 86_400)]
)
def test_starting_deadline_adds_at_most_one_interval(schedule, expected_delay):
    assert discover_job(schedule=schedule, startingDeadlineSeconds=86_400)[0].grace == 180 + expected_delay


def test_annotated_grace_excludes_starting_deadline():
    assert discover_job({"jobwatch/grace": "2m"}, startingDeadlineSeconds=86_400)[0].grace == 120


def test_invalid_grace_falls_back_to_default_plus_deadline():
    assert discover_job({"jobwatch/grace": "soon"}, startingDeadlineSeconds=300)[0].grace == 480


def test_unknown_timezone_is_reported():
    job, [problem] = discover_job(timeZone="Mars/Olympus")
    assert (job, "unknown time zone" in problem) == (None, True)


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ({}, "kubernetes:*"),
        ({"namespaces": "shop"}, "kubernetes:shop"),
        ({"namespaces": ["shop", "bank", "shop"]}, "kubernetes:bank,shop"),
        ({"cluster": "eu", "selector": "team in (a, b)"}, "kubernetes:eu/*[team in (a, b)]"),
    ],
)
def test_source_name_includes_cluster_namespaces_and_selector(source_loader, entry, name):
    assert [source.name for source in source_loader(entry)] == [name]


def test_kubeconfig_path_expands_home_directory(source_loader, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert source_loader({"kubeconfig": "~/config"})[0].kubeconfig == f"{tmp_path}/config"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"namespace": "shop"}], "did you mean namespaces"),
        ([{"namespaces": []}], "leave the key out for all"),
        ([{"namespaces": "shop, bank"}], "'shop, bank' is not a name"),
        ([{"namespaces": ["../secrets"]}], "is not a name"),
        ([{"selector": {"team": "shop"}}], "as for kubectl --selector"),
        ([{"timezone": "Berlin time"}], "unknown time zone"),
        ([{"context": "prod"}], "give the kubeconfig"),
        ([{"kubeconfig": ""}], "kubeconfig: is empty"),
        ([{"kubeconfig": "a"}, {"kubeconfig": "b"}], "listed twice"),
    ],
)
def test_invalid_entry_raises_config_error(source_loader, entries, message):
    with pytest.raises(ConfigError, match=message):
        source_loader(*entries)


def test_config_loader_does_not_import_kubernetes_client():
    code = "import sys, jobwatch_exporter.config.loader; sys.exit('kubernetes' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
