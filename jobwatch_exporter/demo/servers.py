"""Start Redis, the exporter, Prometheus and Alertmanager with the shipped configuration files."""

import shutil
import socket
import sys
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

import bcrypt
import yaml

from jobwatch_exporter import resources
from jobwatch_exporter.demo.server_process import Server, find_free_port, find_program

JOBWATCH_COMMAND = (sys.executable, "-m", "jobwatch_exporter")


def write_private_file(path: Path, text: str) -> None:
    """Write `text` to `path`. A new file is readable only by its owner."""
    path.touch(0o600)
    path.write_text(text)


def write_web_config(directory: Path, username: str, password: str) -> str:
    """Write a web config with one user to `directory`, and return the exporter's option that loads it."""
    password_hash = bcrypt.hashpw(password.encode(), bcrypt.gensalt(10)).decode()
    write_private_file(path := directory / "web.yml", yaml.safe_dump({"basic_auth_users": {username: password_hash}}))
    return f"--web.config.file={path}"


def start_redis(directory: Path, *options: str, password: str = "") -> Server:
    """Start Redis with its data in `directory`. `options` are extra command-line arguments."""
    port = find_free_port()
    config_path = directory / "redis.conf"  # a copy, because a Sentinel failover rewrites it
    password_setting = f"requirepass {password}\n" if password else ""
    write_private_file(config_path, resources.REDIS_CONFIG.read_text() + password_setting)
    command = [find_program("redis-server", "valkey-server"), str(config_path)]
    command += ["--bind", "127.0.0.1", "--port", str(port), "--dir", str(directory), "--save", ""]
    return Server([*command, *options], port, directory / "redis.log", is_ready=lambda: _is_redis_ready(port))


def _is_redis_ready(port: int) -> bool:
    """Return whether Redis executes commands. It accepts connections earlier, while it still loads its data."""
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=5) as redis_socket:
            redis_socket.sendall(b"PING\r\n")
            reply = redis_socket.recv(64)
    except OSError:
        return False
    return bool(reply) and not reply.startswith(b"-LOADING")  # another error, such as NOAUTH, means ready


def start_exporter(config_path: Path, *options: str) -> Server:
    """Start `jobwatch serve`. `options` are extra command-line arguments."""
    port = find_free_port()
    command = [*JOBWATCH_COMMAND, "serve", f"--config={config_path}", f"--web.listen-address=127.0.0.1:{port}"]
    return Server([*command, *options], port, config_path.with_name(f"exporter-{port}.log"))


def start_prometheus(
    directory: Path,
    targets: Sequence[str],
    *,
    alertmanager_address: str | None = None,
    basic_auth: Mapping[str, str] | None = None,
    scrape_interval: str = "1s",
    rule_files: Sequence[Path] = (resources.RULES_FILE,),
) -> Server:
    """Start Prometheus with its data in `directory`, scraping the `host:port` addresses in `targets`."""
    settings = yaml.safe_load(resources.PROMETHEUS_CONFIG.read_bytes())
    settings["global"] = {"scrape_interval": scrape_interval, "evaluation_interval": scrape_interval}
    settings["rule_files"] = [str(rule_file) for rule_file in rule_files]
    settings["scrape_configs"][0]["static_configs"] = [{"targets": list(targets)}]
    if basic_auth:
        settings["scrape_configs"][0]["basic_auth"] = dict(basic_auth)
    alertmanager_targets = [{"targets": [alertmanager_address] if alertmanager_address else []}]
    settings["alerting"]["alertmanagers"] = [{"static_configs": alertmanager_targets}]
    command = [find_program("prometheus"), f"--storage.tsdb.path={directory / 'data'}"]
    command.append(resources.ALERT_QUEUE_OPTION)
    return _start_with_config(command, settings, directory / "prometheus.yml")


def start_alertmanager(
    directory: Path, webhook_url: str, *, should_shorten_waits: bool = True, **integrations: object
) -> Server:
    """Start Alertmanager with the shipped routes, and every receiver posting to `webhook_url`.

    `should_shorten_waits` reduces the grouping delays to seconds. `integrations`, such as `email_configs`, are added to
    every receiver.
    """
    settings = yaml.safe_load(resources.ALERTMANAGER_CONFIG.read_bytes())
    if should_shorten_waits:
        settings["route"] |= {"group_wait": "1s", "group_interval": "2s"}
    for receiver in settings["receivers"]:
        receiver["webhook_configs"][0]["url"] = webhook_url
        receiver |= integrations
    shutil.copytree(resources.TEMPLATES_DIRECTORY, directory / "templates", dirs_exist_ok=True)
    program = find_program("prometheus-alertmanager", "alertmanager")
    command = [program, f"--storage.path={directory / 'alertmanager-data'}", "--cluster.listen-address="]
    return _start_with_config(command, settings, directory / "alertmanager.yml")


def _start_with_config(command: list[str], settings: object, config_path: Path) -> Server:
    """Write `settings` to `config_path`, start `command` on a free port, and wait for `/-/ready`."""
    write_private_file(config_path, yaml.safe_dump(settings))
    port = find_free_port()
    command += [f"--config.file={config_path}", f"--web.listen-address=127.0.0.1:{port}"]
    no_proxy_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready() -> bool:
        try:
            no_proxy_opener.open(f"http://127.0.0.1:{port}/-/ready", timeout=5).close()
        except OSError:
            return False
        return True

    return Server(command, port, config_path.with_suffix(".log"), is_ready=is_ready)
