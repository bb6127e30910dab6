"""Two JVMs of one ElasticJob version, running the jobs of Scenarios.java."""

import subprocess
from pathlib import Path

from jobwatch_exporter.demo.server_process import Server, find_program
from tests.support.helpers import ROOT
from tests.support.zookeeper import SMALL_JVM_OPTIONS

SOURCE_DIRECTORY = Path(__file__).parent
# ElasticJob 2.1.5 fails a shard over only to an instance with the same address.
ADDRESSES = {"v2": {"a": "127.0.0.1", "b": "127.0.0.1"}, "v3": {"a": "127.0.0.1", "b": "127.0.0.2"}}


class ElasticJobCluster:
    def __init__(self, version, stack, directory, zookeeper, ping_url):
        """Compile and start the JVMs. `version`, `v2` or `v3`, is also the namespace and the job name prefix."""
        self.version = version
        class_directory = directory / version
        class_path = f"{class_directory}:{ROOT}/.interop/elasticjob-{version[1:]}/*"
        sources = [SOURCE_DIRECTORY / "Scenarios.java", SOURCE_DIRECTORY / version / "Main.java"]
        compiler = [find_program("javac"), *(f"-J{option}" for option in SMALL_JVM_OPTIONS)]
        subprocess.run([*compiler, "-cp", class_path, "-d", class_directory, *sources], check=True)
        self.jvms = {}
        for jvm, address in ADDRESSES[version].items():
            log = directory / f"{version}-{jvm}.log"
            command = [find_program("java"), "-Xmx96m", *SMALL_JVM_OPTIONS, "-cp", class_path, "Main"]
            command += [zookeeper.address, version, jvm, directory, ping_url, address]
            server = Server(command, 0, log, is_ready=lambda log=log: "ready" in log.read_text())
            self.jvms[jvm] = stack.enter_context(server)

    def get_runs(self, kind, since=0, until=float("inf")):
        """Return the (JVM name, shard, start time) of each run that the job logged in [since, until)."""
        return [
            (jvm, int(fields[2]), start)
            for jvm, server in self.jvms.items()
            for fields in map(str.split, server.log.read_text().split("\n")[:-1])
            if fields[:2] == ["run", f"{self.version}-{kind}"] and since <= (start := int(fields[3]) / 1000) < until
        ]

    def get_shards_on_jvm(self, jvm, kind, since):
        return {shard for run_jvm, shard, _ in self.get_runs(kind, since) if run_jvm == jvm}
