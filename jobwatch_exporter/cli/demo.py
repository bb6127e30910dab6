"""Run Redis, the exporter, Prometheus and Alertmanager on free loopback ports, with sample jobs.

Alerts are printed as Alertmanager delivers them. Ctrl-C stops everything and removes its files.
Requires redis-server, prometheus and alertmanager on PATH, and the sql extra for the sample pipeline.
"""

import argparse
import secrets
import signal
import subprocess
import tempfile
import textwrap
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from jobwatch_exporter.cli import CommandError
from jobwatch_exporter.cli.options import open_connection
from jobwatch_exporter.client.monitor import Monitor
from jobwatch_exporter.demo import sample_history, sample_jobs, servers
from jobwatch_exporter.demo.sample_pipeline import create_pipeline_config, run_pipeline
from jobwatch_exporter.demo.server_process import ServerError
from jobwatch_exporter.demo.webhook import serve_webhook
from jobwatch_exporter.schedule import Schedule
from jobwatch_exporter.storage.redis_url import parse_redis_url
from jobwatch_exporter.storage.reports import send_reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add no options: the demo has none."""


def main(_: argparse.Namespace) -> int:
    """Run the demo until SIGINT, SIGTERM or SIGHUP, and return the exit status."""
    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, lambda number, _: received_signals.append(number))
    with ExitStack() as stack:
        try:
            _start_demo(stack)
        except ServerError as error:
            raise CommandError(f"jobwatch demo: {error}") from None
        # Poll, because a signal that is delivered to another thread does not interrupt a blocking wait in this one.
        while not received_signals:
            time.sleep(0.1)
    _print_with_timestamp("Stopped.")
    return 0


def _start_demo(stack: ExitStack) -> None:
    """Start the servers and sample jobs, register their cleanup on `stack`, and print their URLs."""
    stop_event = threading.Event()
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jobwatch-demo-")))
    redis_password = secrets.token_hex(32)
    redis = stack.enter_context(servers.start_redis(directory, password=redis_password))
    redis_url = f"redis://:{redis_password}@{redis.address}/0"
    login = {"username": "demo", "password": secrets.token_hex(8)}  # the pages show output only after a login
    pipelines = [create_pipeline_config(directory)] if find_spec("sqlalchemy") else []
    config_path = directory / "config.yaml"
    cron = time.strftime("%M %H * * *", time.gmtime(fire_time := time.time() // 60 * 60))
    settings = {
        "redis": {"url": redis_url},
        "defaults": {"grace": "5s"},
        "jobs": [*sample_jobs.JOB_CONFIGS, sample_history.build_job_config(cron) | {"timezone": "UTC"}],
        "pipelines": pipelines,
    }
    servers.write_private_file(config_path, yaml.safe_dump(settings, sort_keys=False))
    with open_connection(parse_redis_url(redis_url)) as connection:
        past_reports = sample_history.generate_past_reports(Schedule.parse(cron, "UTC"), end_time=fire_time)
        send_reports(connection, list(past_reports))
    sample_history.run_failing_backup(redis_url)
    receiver = stack.enter_context(serve_webhook(_AlertPrinter()))
    slack_configs = [{"api_url": stack.enter_context(serve_webhook(_SlackMessagePrinter()))}]
    alertmanager = stack.enter_context(servers.start_alertmanager(directory, receiver, slack_configs=slack_configs))
    exporter = stack.enter_context(servers.start_exporter(config_path, servers.write_web_config(directory, **login)))

    workers = sample_jobs.build_job_loops(Monitor(redis_url), stop_event)
    if pipelines:
        _start_supervisor(stack, config_path)
        workers.append(partial(run_pipeline, directory, redis_url, stop_event, _print_with_timestamp))
    _start_threads(stack, workers)
    stack.callback(stop_event.set)
    prometheus = servers.start_prometheus(
        directory, [exporter.address], alertmanager_address=alertmanager.address, basic_auth=login
    )
    stack.enter_context(prometheus)
    pipeline_description = "loses a message and recovers" if pipelines else "disabled; it requires the sql extra"
    print(
        f"Status page   http://{exporter.address}/\n"
        f"Log in as     {login['username']}, with the password {login['password']}\n"
        f"A job's page  http://{exporter.address}/job?name={sample_history.JOB_NAME}\n"
        f"Metrics       http://{exporter.address}/metrics\n"
        f"Prometheus    http://{prometheus.address}/alerts\n"
        f"Alertmanager  http://{alertmanager.address}/\n"
        f"Redis         {redis.address}; its password is in the config\n"
        f"Config        {config_path}\n\n"
        f"Sample jobs, each due every {sample_jobs.RUN_INTERVAL} s:\n{sample_jobs.SCENARIO_SUMMARY}\n"
        f"A daily job, {sample_history.JOB_NAME}, has a month of generated runs and just exited with 28. Try\n"
        f"  jobwatch runs {sample_history.JOB_NAME} --config {config_path}\n"
        f"A sample pipeline of queued tasks: {pipeline_description}.\n\n"
        "Alerts are printed as they arrive. Ctrl-C stops everything.\n",
        flush=True,
    )


def _start_supervisor(stack: ExitStack, config_path: Path) -> None:
    log_file = stack.enter_context(config_path.with_name("supervisor.log").open("wb"))
    command = [*servers.JOBWATCH_COMMAND, "supervise", f"--config={config_path}"]
    supervisor = subprocess.Popen(command, stdout=log_file, stderr=log_file, process_group=0)
    stack.enter_context(supervisor)
    stack.callback(supervisor.terminate)


def _start_threads(stack: ExitStack, workers: list[Callable[[], None]]) -> None:
    for target in workers:
        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        stack.callback(thread.join, 5)


class _AlertPrinter:
    """A webhook handler that prints each alert whose status has changed. A notification repeats its whole group."""

    def __init__(self) -> None:
        self._last_statuses: dict[str, str] = {}

    def __call__(self, notification: dict[str, Any]) -> None:
        for alert in notification["alerts"]:
            if self._last_statuses.get(alert["fingerprint"]) != (status := alert["status"]):
                self._last_statuses[alert["fingerprint"]] = status
                name, text = alert["labels"]["alertname"], alert["annotations"]["description"]
                _print_with_timestamp(f"{status.upper():8} {name}: {text}")


class _SlackMessagePrinter:
    """A fake Slack webhook that prints the first notification, as the shipped template renders it."""

    def __init__(self) -> None:
        self._first_message_lock = threading.Lock()  # acquired by the first message and never released

    def __call__(self, message: dict[str, Any]) -> None:
        if self._first_message_lock.acquire(blocking=False):
            attachment = message["attachments"][0]
            text = textwrap.indent(f"{attachment['title']}\n{attachment['text'].strip()}", " " * 11)
            _print_with_timestamp(f"In a chat or an email, a notification reads:\n{text}")


def _print_with_timestamp(text: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {text}\n", end="", flush=True)
