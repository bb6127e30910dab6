"""Write a config, alert rules, routing, scrape config, Redis settings and dashboard to a directory.

config.schema.json gives editors completion and validation for config.yaml.
jobwatch.pyz is `jobwatch run` as a single file, for hosts that report through the exporter.
redis.conf has a generated password. The commands and the jobs read it from ~/.config/jobwatch/env,
which is written too, unless this account already has a URL.
The files work together without changes. An existing file is never overwritten.
"""

import argparse
import json
import os
import shlex
import shutil
import sys
import textwrap
from functools import partial
from pathlib import Path

from jobwatch_exporter import resources
from jobwatch_exporter.cli import CommandError
from jobwatch_exporter.cli.redis_setup import plan_redis_setup
from jobwatch_exporter.client.wrapper.zipapp_builder import build_zipapp
from jobwatch_exporter.schedule import ScheduleError
from jobwatch_exporter.schedule.timezones import get_system_timezone

WRAPPER_FILENAME = "jobwatch.pyz"
DASHBOARD_PATH = "grafana/dashboards/jobwatch.json"
PROVIDER_PATH = "grafana/provisioning/dashboards/jobwatch.yml"
DATASOURCE_PATH = "grafana/provisioning/datasources/jobwatch.yml"

PROMETHEUS_RULE_HEADER = """\
# For the Prometheus Operator. Add the labels that your Prometheus's ruleSelector asks for.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: jobwatch
  labels:
    app.kubernetes.io/name: jobwatch
spec:
"""

NEXT_STEPS = """
Next:
  1. Start the services that are not running yet, each in its own terminal in {output_directory}:
       redis-server redis.conf
       {jobwatch} serve
       prometheus --config.file=prometheus.yml --storage.tsdb.path=data/prometheus \\
         --web.listen-address=127.0.0.1:9090 {alert_queue}
       {alertmanager} --config.file=alertmanager.yml --storage.path=data/alertmanager \\
         --web.listen-address=127.0.0.1:9093 --cluster.listen-address=
  2. Report a run of the sample job, and see it here or at http://127.0.0.1:10187:
       jobwatch run example -- true
       jobwatch status
  3. Replace `example` in config.yaml with your own jobs, or uncomment `discovery` there for
     Kubernetes or ElasticJob. For cron's jobs, see `jobwatch wrap --help`.
     Put your receivers in alertmanager.yml: until then, no notification is sent.
     Run `jobwatch check`, then restart the exporter and Alertmanager, or send them SIGHUP.
  4. Import grafana/dashboards/jobwatch.json into Grafana, or start Grafana with
       GF_PATHS_PROVISIONING={provisioning}"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output_directory", type=Path, metavar="DIR", help="created if it does not exist")
    parser.add_argument(
        "--prometheus-rule",
        action="store_true",
        help="also write the rules as a PrometheusRule, for the Prometheus Operator",
    )
    parser.add_argument(
        "--java",
        action="store_true",
        help="also write Jobwatch.java, the reporter to copy into a Java project",
    )


def main(arguments: argparse.Namespace) -> int:
    output_directory: Path = arguments.output_directory.absolute()
    files = _render_files(output_directory)
    if arguments.prometheus_rule:
        spec = textwrap.indent(files["rules.yml"], "  ")
        files["prometheus-rule.yml"] = PROMETHEUS_RULE_HEADER + spec
    if arguments.java:
        files[resources.JAVA_REPORTER.name] = resources.JAVA_REPORTER.read_text()
    zipapp = build_zipapp()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        redis_setup = plan_redis_setup(output_directory)
        if redis_setup.data_directory:
            redis_setup.data_directory.mkdir(parents=True, exist_ok=True)
            redis_setup.data_directory.chmod(0o700)
        for path, text in redis_setup.files.items():
            _create_file(path, text.encode(), 0o600)
        for name, text in files.items():
            _create_file(output_directory / name, text.encode(), 0o666)
        _create_file(output_directory / WRAPPER_FILENAME, zipapp, 0o777)
    except OSError as error:
        raise CommandError(f"{error.filename or output_directory}: {error.strerror}") from None
    print(_format_next_steps(output_directory), flush=True)
    if redis_setup.notice:
        print(f"\nNote: {redis_setup.notice}", file=sys.stderr)
    return 0


def _render_files(output_directory: Path) -> dict[str, str]:
    """Return the text of each file, keyed by its path relative to `output_directory`."""
    source_paths = {
        "config.yaml": resources.SAMPLE_CONFIG,
        resources.CONFIG_SCHEMA.name: resources.CONFIG_SCHEMA,
        "rules.yml": resources.RULES_FILE,
        "alertmanager.yml": resources.ALERTMANAGER_CONFIG,
        "prometheus.yml": resources.PROMETHEUS_CONFIG,
    } | {name: resources.ROOT / name for name in (DASHBOARD_PATH, PROVIDER_PATH, DATASOURCE_PATH)}
    source_paths |= {f"templates/{path.name}": path for path in sorted(resources.TEMPLATES_DIRECTORY.iterdir())}
    files = {name: path.read_text() for name, path in source_paths.items()}
    for name, default_text, replacement in (
        ("config.yaml", "$schema=jobwatch_exporter/config/", "$schema=./"),
        ("config.yaml", "timezone: UTC", f"timezone: {_get_local_timezone()}"),
        (PROVIDER_PATH, "/etc/jobwatch/dashboards", _quote_for_grafana(output_directory / "grafana/dashboards")),
        (DATASOURCE_PATH, "http://prometheus:", "http://localhost:"),
    ):
        files[name] = files[name].replace(default_text, replacement)
    return files


def _get_local_timezone() -> str:
    try:
        return get_system_timezone()
    except ScheduleError as error:
        raise CommandError(error) from None


def _quote_for_grafana(path: Path) -> str:
    """Return `path` as a quoted YAML string, with `$` escaped so that Grafana does not expand it."""
    return json.dumps(str(path), ensure_ascii=False).replace("$", "$$")


def _create_file(path: Path, content: bytes, mode: int) -> None:
    """Create `path` with `content` and `mode` unless it already exists, and print which was the case."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(content)
    except FileExistsError:
        print(f"kept  {path} (already exists)")
    else:
        print(f"wrote {path}")


def _format_next_steps(output_directory: Path) -> str:
    debian_name = "prometheus-alertmanager"
    return NEXT_STEPS.format(
        output_directory=shlex.quote(str(output_directory)),
        jobwatch=shlex.quote(shutil.which("jobwatch") or "jobwatch"),
        alert_queue=resources.ALERT_QUEUE_OPTION,
        alertmanager=debian_name if shutil.which(debian_name) else "alertmanager",
        provisioning=shlex.quote(str(output_directory / "grafana/provisioning")),
    )
