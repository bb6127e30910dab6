import re
import subprocess
from pathlib import Path

import pytest
import yaml

from jobwatch_exporter import resources
from jobwatch_exporter.cli import main
from jobwatch_exporter.config.loader import load_config


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "new" / "监控 #1: $HOME"


@pytest.fixture
def run_init(output_directory):
    return lambda *options: main(["init", str(output_directory), *options])


def read_yaml(path):
    return yaml.safe_load(path.read_bytes())


@pytest.mark.parametrize(
    ("tz_variable", "expected_timezone"), [("Asia/Shanghai", "Asia/Shanghai"), ("CST-8", "UTC+08:00")]
)
def test_init_writes_local_timezone_to_config(run_init, output_directory, monkeypatch, tz_variable, expected_timezone):
    monkeypatch.setenv("TZ", tz_variable)
    assert run_init() == 0
    monkeypatch.setenv("TZ", "America/Chicago")
    assert load_config(output_directory / "config.yaml").jobs["example"].schedule.timezone == expected_timezone


def test_init_rejects_unknown_timezone_before_writing(run_init, output_directory, monkeypatch, capsys):
    monkeypatch.setenv("TZ", "Mars/Olympus")
    assert run_init() == 2
    assert "Mars/Olympus" in capsys.readouterr().err
    assert not output_directory.exists()


def test_init_writes_schema_that_config_references(run_init, output_directory):
    run_init()
    schema_path = re.match(r"# yaml-language-server: \$schema=(.*)", (output_directory / "config.yaml").read_text())[1]
    assert (output_directory / schema_path).read_text() == resources.CONFIG_SCHEMA.read_text()


def test_sample_config_examples_load(write_config):
    # A comment has one space after its #, and an example has none or several.
    uncommented_config = re.sub(r"(?m)^( *)#(?! \S)", r"\1", resources.SAMPLE_CONFIG.read_text())
    config = load_config(write_config(uncommented_config), {"JOBWATCH_PING_KEY": "secret"})
    assert list(config.jobs) == ["example", "backup", "order-sync", "poller", "drain"]
    assert (config.ping_keys, len(config.sources), len(config.pipelines)) == (("secret",), 2, 1)


def test_generated_configs_pass_promtool_and_amtool(run_init, output_directory):
    run_init()
    output = subprocess.check_output(["promtool", "check", "config", "prometheus.yml"], cwd=output_directory, text=True)
    assert "1 rule files found" in output
    subprocess.run(["amtool", "check-config", "alertmanager.yml"], cwd=output_directory, check=True)


def test_init_writes_templates_and_prints_alert_queue_option(run_init, output_directory, capsys):
    run_init()
    templates = read_yaml(output_directory / "alertmanager.yml")["templates"]
    assert [(output_directory / name).is_file() for name in templates] == [True, True]
    assert resources.ALERT_QUEUE_OPTION in capsys.readouterr().out


def test_grafana_provisioning_uses_output_directory_and_prometheus_url(run_init, output_directory, capsys):
    run_init()
    (provider,) = read_yaml(output_directory / "grafana/provisioning/dashboards/jobwatch.yml")["providers"]
    (datasource,) = read_yaml(output_directory / "grafana/provisioning/datasources/jobwatch.yml")["datasources"]
    assert provider["options"]["path"] == f"{output_directory}/grafana/dashboards".replace("$", "$$")
    assert (output_directory / "grafana/dashboards/jobwatch.json").is_file()
    assert datasource["url"] == "http://localhost:9090"
    assert "--web.listen-address=127.0.0.1:9090" in capsys.readouterr().out


def test_relative_directory_is_provisioned_as_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["init", "."])
    (provider,) = read_yaml(Path("grafana/provisioning/dashboards/jobwatch.yml"))["providers"]
    assert provider["options"]["path"] == f"{tmp_path}/grafana/dashboards"


def test_second_run_keeps_existing_files_and_adds_missing(run_init, output_directory, capsys):
    run_init()
    (output_directory / "config.yaml").write_text("mine")
    (output_directory / "rules.yml").unlink()
    assert run_init() == 0
    assert (output_directory / "config.yaml").read_text() == "mine"
    assert (output_directory / "rules.yml").read_bytes() == resources.RULES_FILE.read_bytes()
    assert f"kept  {output_directory}/config.yaml" in capsys.readouterr().out


def test_prometheus_rule_option_writes_equivalent_resource(run_init, output_directory):
    run_init()
    assert not (output_directory / "prometheus-rule.yml").exists()
    run_init("--prometheus-rule")
    resource = read_yaml(output_directory / "prometheus-rule.yml")
    assert resource["kind"] == "PrometheusRule"
    assert resource["spec"] == read_yaml(resources.RULES_FILE)


def test_output_path_is_file_prints_one_line_error(run_init, output_directory, capsys):
    output_directory.parent.mkdir()
    output_directory.write_text("")
    assert run_init() == 2
    assert capsys.readouterr().err == f"{output_directory}: File exists\n"


def test_java_option_writes_reporter_source(run_init, output_directory):
    run_init()
    assert not (output_directory / "Jobwatch.java").exists()
    run_init("--java")
    assert "public final class Jobwatch" in (output_directory / "Jobwatch.java").read_text()
