"""Run the manual's recipes, extracted from its pages."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jobwatch_exporter.protocol.env_file import ROOT_VARIABLE, get_user_path, write_env_file
from tests.support.helpers import ROOT, get_doc_code_block, get_status_json, run_jobwatch, scrape_metrics


@pytest.fixture
def load_recipe(redis_url, tmp_path):
    backup_script = tmp_path / "backup.sh"
    backup_script.write_text("#!/bin/sh\nexit ${FAIL:-0}\n")
    backup_script.chmod(0o755)
    return lambda heading, page="recipes": (
        get_doc_code_block(page, heading)
        .replace("/opt/jobwatch/bin", str(Path(sys.executable).parent))
        .replace("/usr/local/bin/backup.sh", str(backup_script))
    )


def test_crontab_recipe_reports_success(load_recipe, write_config, redis_url):
    [line] = load_recipe("By hand", "crontabs").splitlines()
    write_env_file(get_user_path(), {"JOBWATCH_REDIS_URL": redis_url})
    environment = {"PATH": "/usr/bin:/bin"} | {name: os.environ[name] for name in ("HOME", ROOT_VARIABLE)}
    result = subprocess.run(line.split(None, 5)[5], shell=True, env=environment, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
    run_jobwatch("register", "--source=cron", "--crontab=-", input=load_recipe("By hand", "crontabs"))
    assert get_status_json(write_config("jobs: []"))["backup", socket.gethostname()]["state"] == "ok"


def test_readme_contains_crontab_commands_from_docs():
    assert get_doc_code_block("crontabs", "Crontabs") in (ROOT / "README.md").read_text()


def test_curl_recipe_reports_failure_and_duration(load_recipe, exporter_factory):
    exporter = exporter_factory("ping: {key: k}\njobs: [{name: backup, every: 1d}]")
    environment = {"PATH": os.environ["PATH"], "PING": f"http://{exporter.address}/ping/k", "FAIL": "3"}
    assert subprocess.run(load_recipe("curl"), shell=True, env=environment).returncode == 3
    metrics = scrape_metrics(exporter)
    assert (metrics("job_consecutive_failures"), metrics("job_running_seconds")) == (1, None)
    assert metrics.get_samples("job_last_duration_seconds")
