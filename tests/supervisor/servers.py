"""Start and control test servers on loopback: PostgreSQL, MariaDB, Redis and librdkafka's mock cluster."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from glob import glob
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from jobwatch_exporter.demo.server_process import Server, find_free_port, find_program
from tests.support.helpers import wait_until

MOCK_KAFKA_SCRIPT = """
import sys, confluent_kafka
producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
[broker] = producer.list_topics(timeout=30).brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""


@contextmanager
def start_mock_kafka():
    """Yield the address and the process of a mock Kafka cluster."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", MOCK_KAFKA_SCRIPT], **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, "the mock cluster did not start"
            yield address, process
        finally:
            process.kill()


@contextmanager
def open_kafka_consumer(address, topic):
    """Yield a consumer of every partition of `topic`. The mock broker creates the topic on first use."""
    producer = Producer({"bootstrap.servers": address})
    partitions = wait_until(lambda: producer.list_topics(topic, 30).topics[topic].partitions)
    consumer = Consumer({"bootstrap.servers": address, "group.id": topic, "fetch.wait.max.ms": 20})
    consumer.assign([TopicPartition(topic, partition_id, OFFSET_BEGINNING) for partition_id in partitions])
    try:
        yield consumer
    finally:
        consumer.close()


@contextmanager
def start_postgresql():
    """Yield a PostgreSQL server and its URL."""
    initdb = find_program("initdb", *sorted(glob("/usr/lib/postgresql/*/bin/initdb"), reverse=True))
    bin_directory, port = Path(initdb).resolve().parent, find_free_port()
    with tempfile.TemporaryDirectory() as directory_name:
        directory, setpriv_prefix = Path(directory_name), []
        if os.getuid() == 0:  # PostgreSQL does not run as root
            shutil.chown(directory, "postgres")
            setpriv_prefix = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
        data_directory = directory / "data"
        initdb_command = [*setpriv_prefix, initdb, "-D", data_directory, "-U", "jobwatch"]
        initdb_command += ["-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(initdb_command, check=True, capture_output=True, cwd=directory)
        # Only the user "password_user" needs a password.
        hba_rules = "host all password_user 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n"
        (data_directory / "pg_hba.conf").write_text(hba_rules)
        command = [*setpriv_prefix, bin_directory / "postgres", "-D", data_directory, "-k", "", "-F"]
        command += ["-h", "127.0.0.1", "-p", port]
        readiness_command = [bin_directory / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]
        with Server(
            command, port, directory / "log", is_ready=lambda: subprocess.call(readiness_command) == 0
        ) as server:
            yield server, f"postgresql+psycopg://jobwatch@{server.address}/postgres"


@contextmanager
def start_mariadb():
    """Yield a MariaDB server and its URL."""
    port = find_free_port()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "data" / "shop").mkdir(parents=True)
        command = [find_program("mariadbd", "/usr/sbin/mariadbd"), "--no-defaults"]
        command += [f"--datadir={directory / 'data'}", f"--socket={directory / 'socket'}"]
        command += ["--bind-address=127.0.0.1", f"--port={port}", "--skip-grant-tables"]
        command += ["--innodb-log-file-size=8M", "--character-set-server=utf8mb4"]
        command += ["--user=root"] if os.getuid() == 0 else []
        with Server(command, port, directory / "log") as server:
            yield server, f"mysql+pymysql://jobwatch@{server.address}/shop"
