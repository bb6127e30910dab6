"""When `ErrorTracker` logs an error."""

import logging

import pytest

from jobwatch_exporter.error_tracker import ErrorTracker


@pytest.fixture
def logger(caplog):
    caplog.set_level("INFO")
    return logging.getLogger("tracked")


@pytest.mark.parametrize(("log_changes", "expected_messages"), [(False, ["a"]), (True, ["a", "b"])])
def test_persistent_error_is_logged_once(logger, caplog, log_changes, expected_messages):
    tracker = ErrorTracker(logger, log_changes=log_changes)
    for message in "aabb":
        tracker.record_error("write", message)
    assert (caplog.messages, tracker.errors) == (expected_messages, {"write": "b"})


def test_error_is_logged_again_after_recovery(logger, caplog):
    tracker = ErrorTracker(logger)
    for _ in range(2):
        tracker.record_error("write", "failed")
        tracker.record_success("write", "recovered")
        tracker.record_success("write", "recovered")
    assert caplog.messages == ["failed", "recovered"] * 2


def test_replace_errors_logs_only_new_keys(logger, caplog):
    tracker = ErrorTracker(logger)
    for keys in "ab", "bc", "a":
        tracker.replace_errors({key: key for key in keys})
    assert caplog.messages == ["a", "b", "c", "a"]


def test_catch_errors_suppresses_only_listed_types(logger):
    tracker = ErrorTracker(logger)
    with tracker.catch_errors("read", (OSError,), str):
        raise OSError("refused")
    with pytest.raises(ValueError), tracker.catch_errors("read", (OSError,), str):
        raise ValueError
    assert tracker.errors == {"read": "refused"}
    with tracker.catch_errors("read", (OSError,), str):
        pass
    assert tracker.errors == {}
