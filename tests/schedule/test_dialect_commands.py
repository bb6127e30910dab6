"""The dialect notes of `check` and `register --package`, and `register --package` on a Django project."""

import os

import pytest

from tests.support.helpers import run_jobwatch

JOB_MODULE_SOURCE = """
from jobwatch_exporter import Monitor

@Monitor().job("weekly", cron="0 6 * * 1", timezone="UTC")
def weekly(): ...
"""
DJANGO_SETTINGS_SOURCE = 'import os\nos.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")\n'


def get_check_notes(config):
    result = run_jobwatch("check", "--config", config)
    assert result.returncode == 0
    return [line for line in result.stdout.splitlines() if line.startswith("note:")]


def test_check_notes_dialect_differences_for_inferred_dialect(write_config):
    config = write_config("jobs: [{name: weekly, cron: '0 6 * * 1', timezone: UTC}]")
    assert get_check_notes(config)[0].endswith("apscheduler would fire at 06:00 on Tuesday")


def test_check_omits_note_for_crontab_or_default_dialect(write_config, redis_url):
    line = "0 6 * * 1 jobwatch run other -- true\n"
    assert "Registered 1" in run_jobwatch("register", "--source=a", "--crontab=-", input=line).stdout
    assert get_check_notes(write_config("jobs: []")) == []
    config = write_config("defaults: {dialect: unix}\njobs: [{name: weekly, cron: '0 6 * * 1'}]")
    assert get_check_notes(config) == []


@pytest.fixture
def django_project(tmp_path):
    (package_directory := tmp_path / "shop").mkdir()
    (package_directory / "__init__.py").touch()
    (package_directory / "settings.py").write_text("INSTALLED_APPS = ['shop']")
    (package_directory / "models.py").write_text("from django.db import models\nclass Order(models.Model): ...")
    (package_directory / "jobs.py").write_text(f"from shop.models import Order\n{JOB_MODULE_SOURCE}")
    return tmp_path


def run_register(directory, **variables):
    arguments = ["--source=shop", "--package=shop", "--dry-run"]
    return run_jobwatch("register", *arguments, cwd=directory, env=os.environ | variables)


@pytest.mark.parametrize("settings_location", ["manage.py", "shop/__init__.py", "the environment"])
def test_register_initializes_django_project(django_project, settings_location):
    if settings_location == "the environment":
        result = run_register(django_project, DJANGO_SETTINGS_MODULE="shop.settings")
    else:
        (django_project / settings_location).write_text(DJANGO_SETTINGS_SOURCE)
        result = run_register(django_project)
    assert result.returncode == 0, result.stderr
    assert "Would register 1 job" in result.stdout


def test_register_reports_django_setup_error(django_project):
    result = run_register(django_project, DJANGO_SETTINGS_MODULE="shop.absent")
    assert result.returncode == 2
    assert "cannot set up Django: ModuleNotFoundError" in result.stderr


def test_register_warns_about_ambiguous_expression(tmp_path):
    (tmp_path / "shop.py").write_text(JOB_MODULE_SOURCE)
    assert "apscheduler would fire at 06:00 on Tuesday" in run_register(tmp_path).stderr
