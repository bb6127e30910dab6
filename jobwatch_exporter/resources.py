"""The paths of the files that ship with jobwatch: rules, routing, dashboard, runbook, sample config and schema."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
# The files are inside the package in a wheel, and next to it in a checkout.
ROOT = _PACKAGE_DIRECTORY if (_PACKAGE_DIRECTORY / "alerts").is_dir() else _PACKAGE_DIRECTORY.parent

RULES_FILE = ROOT / "alerts/rules.yml"
ALERTMANAGER_CONFIG = ROOT / "alerts/alertmanager.yml"
TEMPLATES_DIRECTORY = ROOT / "alerts/templates"
PROMETHEUS_CONFIG = ROOT / "deploy/prometheus.yml"
REDIS_CONFIG = ROOT / "deploy/redis.conf"
GRAFANA_DIRECTORY = ROOT / "grafana"
RUNBOOK_FILE = ROOT / "docs/runbook.md"
SAMPLE_CONFIG = ROOT / "config.yaml"
CONFIG_SCHEMA = _PACKAGE_DIRECTORY / "config/config.schema.json"
JAVA_REPORTER = _PACKAGE_DIRECTORY / "client/Jobwatch.java"

# Prometheus drops the alerts that exceed this capacity, which is 10,000 by default.
ALERT_QUEUE_OPTION = "--alertmanager.notification-queue-capacity=250000"
