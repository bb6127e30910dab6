"""The demo, installed outside the checkout, runs, alerts and leaves no processes or files."""

import os
import shutil
import signal
import site
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import yaml
from redis import AuthenticationError, Redis

from tests.support.helpers import ROOT, fetch_url
from tests.support.web_harness import build_auth_headers


def run_command(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Return a new Git repository with a copy of the working tree, so that uncommitted changes are tested."""
    directory = tmp_path_factory.mktemp("repository")
    for name in run_command("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git_options = "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=0"
    for command in ["init"], ["add", "."], ["commit", "-m", "test"]:
        run_command("git", *git_options, *command, cwd=directory)
    return directory


def install_in_venv(requirement, directory):
    """Install `requirement` in a new virtual environment, and return the path of its `jobwatch`.

    The dependencies come from the current environment, so that no network is needed.
    """
    run_command(sys.executable, "-m", "venv", "--without-pip", directory)
    [site_packages] = directory.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = directory / "bin/python"
    run_command(python, "-m", "pip", "install", "-I", "--no-deps", "--no-index", "--no-build-isolation", requirement)
    module_path = run_command(python, "-c", "import jobwatch_exporter as j; print(j.__file__)", cwd=directory)
    assert Path(module_path.strip()).is_relative_to(site_packages)
    return directory / "bin/jobwatch"


@pytest.mark.parametrize(
    ("source", "expected_events"),
    [("wheel", {"JobDown", "JobTimeout", "JobFailed", "recovered"}), ("git", {"FIRING"})],
)
def test_installed_demo_alerts_and_cleans_up(repository, tmp_path, source, expected_events):
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    requirement = next(tmp_path.glob("*.whl"), f"git+file://{repository}")
    executable = install_in_venv(requirement, tmp_path / "venv")
    run_command(executable, "init", tmp_path / "deployment")
    (temp_directory := tmp_path / "tmp").mkdir()

    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(temp_directory)}, "text": True}
    with subprocess.Popen([executable, "demo"], stdout=subprocess.PIPE, **options) as demo:
        try:
            start_time, page_url = time.monotonic(), demo.stdout.readline().split()[-1]
            headers = build_auth_headers("demo", demo.stdout.readline().split()[-1])
            assert fetch_url(page_url)[0] == 401
            assert b"order-sync" in fetch_url(page_url, headers=headers)[1]
            assert b"No space left on device" in fetch_url(f"{page_url}job?name=nightly-dump", headers=headers)[1]
            assert b'id="jobdown"' in fetch_url(f"{page_url}runbook", headers=headers)[1]
            [config_path] = temp_directory.glob("*/config.yaml")
            redis_url = urlsplit(yaml.safe_load(config_path.read_text())["redis"]["url"])
            with Redis("127.0.0.1", redis_url.port) as client, pytest.raises(AuthenticationError):
                client.ping()
            assert config_path.parent.stat().st_mode & 0o777 == 0o700
            servers = psutil.Process(demo.pid).children(recursive=True)
            assert not any(redis_url.password in " ".join(server.cmdline()) for server in servers)
            events = ""
            for line in demo.stdout:
                events += line if line[:2].isdigit() else ""
                if all(event in events for event in expected_events):
                    break
            assert time.monotonic() - start_time < 60
            assert all(event in events for event in expected_events)
            assert "healthy-report" not in events
        finally:
            # Signal a thread other than the main one, since the kernel may deliver a signal to any thread.
            os.kill(psutil.Process(demo.pid).threads()[:2][-1].id, signal.SIGINT)
        assert demo.wait(60) == 0
    assert len(servers) == 5
    assert ([server for server in servers if server.is_running()], [*temp_directory.iterdir()]) == ([], [])
