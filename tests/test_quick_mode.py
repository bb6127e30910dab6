"""The plugin behind `scripts/test --quick`."""

import subprocess
import sys

from tests.support.helpers import ROOT

SAMPLE_TESTS = """
import contextlib, socket, subprocess
import pytest
from jobwatch_exporter.demo.server_process import find_program

@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)):
        yield

def test_subprocess():
    with contextlib.suppress(Exception):
        subprocess.run(["true"])

def test_missing_program():
    find_program("no-such-program")

@pytest.mark.parametrize("index", range(2))
def test_shared_server(server, index): ...

def test_in_process(): ...
"""


def test_only_in_process_tests_run(tmp_path):
    (test_path := tmp_path / "test_sample.py").write_text(SAMPLE_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.quick_mode", "-q", "-rp", test_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "::test_in_process" in output
    assert "1 passed, 4 skipped" in output
