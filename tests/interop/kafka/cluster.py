"""Three Apache Kafka brokers, in KRaft mode, on loopback."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, NewTopic

from jobwatch_exporter.demo.server_process import Server, find_free_port, find_program
from tests.support.helpers import ROOT, wait_until

CLUSTER_ID = "am9id2F0Y2gtdGVzdC0wMQ"  # any 16 bytes, in base64
PASSWORD = "hunter2"  # of the user "shop", on the SASL listener
SETTINGS_TEMPLATE = """
process.roles=broker,controller
node.id={node}
controller.quorum.voters={voters}
controller.listener.names=CONTROLLER
inter.broker.listener.name=OPEN
listeners=OPEN://127.0.0.1:{open},LOGIN://127.0.0.1:{login},CONTROLLER://127.0.0.1:{controller}
listener.security.protocol.map=OPEN:PLAINTEXT,LOGIN:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT
sasl.enabled.mechanisms=PLAIN
listener.name.login.plain.sasl.jaas.config=\\
  org.apache.kafka.common.security.plain.PlainLoginModule required user_shop="{password}";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
log.dirs={data}
broker.session.timeout.ms=4000
broker.heartbeat.interval.ms=500
num.partitions=4
default.replication.factor=3
min.insync.replicas=2
auto.create.topics.enable=false
offsets.topic.num.partitions=1
log.cleaner.dedupe.buffer.size=2097152
log.index.size.max.bytes=65536
"""


class KafkaCluster:
    """A cluster in which the user "shop" initially has no ACLs, and so no permissions."""

    def __init__(self, directory, stack):
        self._directory = directory
        self._ports = [{name: find_free_port() for name in ("open", "login", "controller")} for _ in range(3)]
        self.address, self.sasl_address = (
            ",".join(f"127.0.0.1:{ports[name]}" for ports in self._ports) for name in ("open", "login")
        )
        with ThreadPoolExecutor() as pool:  # no broker is ready until two form a quorum
            self.brokers = list(pool.map(lambda node_id: stack.enter_context(self._start_broker(node_id)), range(3)))
        for broker in self.brokers:
            stack.callback(broker.kill)  # a graceful shutdown of the last broker would wait for a quorum
        self.admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})
        wait_until(lambda: len(self.admin.list_topics(timeout=60).brokers) == 3, timeout=90)

    def _start_broker(self, node_id):
        ports, settings_path = self._ports[node_id], self._directory / f"{node_id}.properties"
        voters = ",".join(
            f"{node_id}@127.0.0.1:{node_ports['controller']}" for node_id, node_ports in enumerate(self._ports)
        )
        data_directory = self._directory / f"data-{node_id}"
        settings_path.write_text(
            SETTINGS_TEMPLATE.format(node=node_id, voters=voters, data=data_directory, password=PASSWORD, **ports)
        )
        java_command = [find_program("java"), "-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        java_command += ["-cp", f"{ROOT}/.interop/kafka/*"]
        subprocess.run(
            [*java_command, "kafka.tools.StorageTool", "format", "-t", CLUSTER_ID, "-c", settings_path],
            check=True,
            capture_output=True,
        )
        return Server([*java_command, "kafka.Kafka", settings_path], ports["open"], self._directory / f"{node_id}.log")

    def create_topics(self, *topics, **settings):
        new_topics = [NewTopic(topic, config=settings) for topic in topics]
        for future in self.admin.create_topics(new_topics).values():
            future.result(60)
        wait_until(lambda: all(map(self.is_in_sync, topics)), timeout=60)

    def is_in_sync(self, topic):
        with suppress(KafkaException, KeyError):
            partitions = self.admin.list_topics(timeout=5).topics[topic].partitions.values()
            return partitions and all(len(partition.isrs) == 3 for partition in partitions)
        return False
