"""Applications with the same module name keep separate sources, and each keeps its source across deploys."""

import socket

import pytest

from jobwatch_exporter.client.integrations.base import ScheduledJob
from jobwatch_exporter.client.integrations.definition_publisher import REPLACEMENT_GRACE_PERIOD, DefinitionPublisher
from jobwatch_exporter.client.integrations.source_selection import ApplicationLocation
from jobwatch_exporter.storage import job_definitions
from tests.support.published_jobs import read_published_jobs, read_published_problems

FIRST, SECOND, THIRD = "celery:tasks", "celery:tasks#2", "celery:tasks#3"


def build_jobs(names):
    """Return a job for each character of `names`."""
    return [ScheduledJob(name, {"every": 60.0}) for name in names]


@pytest.fixture
def start_application(redis_url, monkeypatch):
    """Return a function that publishes the jobs `names` from `location`, which is `host:directory`."""

    def start_application(location, names):
        host, directory = location.split(":")
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        publisher = DefinitionPublisher(redis_url, FIRST, {}, f"{directory}/tasks.py")
        publisher.publish_jobs(build_jobs(names), 0)
        return publisher

    return start_application


@pytest.fixture
def read_sources(connection):
    """Return a function that returns the concatenated job names of each source."""

    def read_sources():
        names = [name for name, version in job_definitions.read_versions(connection).items() if not version.is_removed]
        stored_sets = job_definitions.read_definition_sets(connection, names)
        return {name: "".join(sorted(stored_set.job_names)) for name, stored_set in stored_sets.items()}

    return read_sources


@pytest.mark.parametrize(
    ("first_application", "second_application"),
    [
        (("h:/srv/shop", "a"), ("h:/srv/billing", "b")),
        (("h:/srv/app1", "a"), ("h:/srv/app2", "b")),
        (("container1:/app", "a"), ("container2:/app", "b")),
        (("container1:/app", "abcz"), ("container2:/app", "defz")),
        (("h:/srv/shop/releases/1", "a"), ("h:/srv/billing/releases/1", "b")),
        (("h:/srv/shop", "ac"), ("h:/srv/billing", "bc")),
    ],
    ids=str,
)
def test_applications_keep_separate_sources(start_application, read_sources, first_application, second_application):
    for application in first_application, second_application, second_application, first_application:
        start_application(*application)
    assert read_sources() == {FIRST: first_application[1], SECOND: second_application[1]}


@pytest.mark.parametrize(
    ("location", "names"),
    [
        ("h:/srv/app/releases/1", "x"),
        ("h:/srv/app/releases/1", ""),
        ("h:/srv/app/releases/2", "x"),
        ("replica:/srv/app/releases/2", "abxy"),
        ("replica:/opt/green", "abc"),
        ("replica:/opt/green", "abx"),
        ("replica:/opt/green", "a"),
    ],
)
def test_deploy_keeps_source(start_application, read_sources, location, names):
    start_application("h:/srv/other", "z")
    start_application("h:/srv/app/releases/1", "abc")
    start_application(location, names)
    assert read_sources() == {FIRST: "z", SECOND: names}


@pytest.mark.parametrize(
    ("directory", "expected"),
    [
        ("/srv/app/releases/blue/src", "/srv/app/releases/*/src"),
        ("/srv/app/20270109120000", "/srv/app/*"),
        ("/srv/app/2027-01-09", "/srv/app/*"),
        ("/srv/app_9bccea0", "/srv/app_*"),
        ("/nix/store/b6gvzjyb2pg0kjfwrjmg1vfhh54ad73z-shop-1.2.3/lib/python3.15", "/nix/store/*-shop-*/lib/python*"),
        ("/srv/facade/service2", "/srv/facade/service2"),
        ("/srv/caf\udce9", "/srv/caf?"),
    ],
    ids=ascii,
)
def test_location_omits_release_ids(directory, expected):
    assert ApplicationLocation.from_module_file(f"{directory}/main.py").directory == expected


def test_source_without_location_is_kept_by_its_application(start_application, read_sources, redis_url):
    DefinitionPublisher(redis_url, FIRST, {}).publish_jobs(build_jobs("abc"), 0)  # as 0.2.0 stores it
    start_application("h:/srv/billing", "z")
    start_application("h:/srv/shop", "axy")
    assert read_sources() == {FIRST: "axy", SECOND: "z"}


def test_ambiguous_deploy_keeps_old_jobs_and_warns(start_application, read_sources, caplog):
    start_application("container1:/app", "a")
    assert not caplog.text
    start_application("container2:/app", "b")
    assert read_sources() == {FIRST: "a", SECOND: "b"}
    assert f"the new source {SECOND}, because they differ from those of {FIRST};" in caplog.text


def test_selection_waits_for_first_job(start_application, read_sources):
    start_application("container1:/app", "a")
    publisher = start_application("container2:/app", "")
    assert read_sources() == {FIRST: "a"}
    publisher.publish_jobs(build_jobs("ab"), 1)
    assert read_sources() == {FIRST: "ab"}


def test_running_application_keeps_source_when_all_jobs_change(start_application, read_sources):
    publisher = start_application("container1:/app", "a")
    start_application("container2:/app", "a")
    publisher.publish_jobs(build_jobs("b"), 1)
    assert read_sources() == {FIRST: "b"}


def test_removing_source_does_not_rename_others(start_application, read_sources, connection):
    for name in "abc":
        start_application(f"{name}:/app", name)
    job_definitions.remove_source(connection, FIRST)
    start_application("new:/app", "c")
    assert read_sources() == {SECOND: "b", THIRD: "c"}


def test_job_with_unsupported_schedule_identifies_source(redis_url, read_sources):
    for directory in "/opt/blue", "/opt/green":
        publisher = DefinitionPublisher(redis_url, FIRST, {}, f"{directory}/tasks.py")
        publisher.publish_jobs([ScheduledJob("sunset", {}, unsupported_reason="solar")], 0)
    assert read_sources() == {FIRST: ""}


def test_schedulers_at_one_location_separate_after_grace_period(start_application, read_sources, connection):
    publishers = {name: start_application("h:/app", name) for name in "ab"}
    for now in range(0, 3 * int(REPLACEMENT_GRACE_PERIOD), 30):
        for name, publisher in publishers.items():
            publisher.publish_jobs(build_jobs(name), now)
    assert (read_sources(), read_published_problems(connection)) == ({FIRST: "b", SECOND: "a"}, {})
    for name in "ab":
        start_application("h:/app", name)
    assert read_sources() == {FIRST: "b", SECOND: "a"}


def test_applications_with_common_job_report_problem(start_application, connection):
    publisher = start_application("container1:/app", "ac")
    start_application("container2:/app", "bc")
    for now in range(0, 2 * int(REPLACEMENT_GRACE_PERIOD), 30):
        publisher.publish_jobs(build_jobs("ac"), now)
    assert sorted(read_published_jobs(connection)) == ["a", "b", "c"]
    assert "pass a distinct `source` to each" in read_published_problems(connection)[""]
