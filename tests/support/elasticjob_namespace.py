"""An ElasticJob namespace in a real ZooKeeper."""

import json
import uuid

from kazoo.client import KazooClient


class ElasticJobNamespace:
    """Creates a namespace with a random name, and writes znodes to it as ElasticJob does."""

    def __init__(self, server):
        self.name = uuid.uuid4().hex
        self.source_name = f"elasticjob:{self.name}"
        self.server = server
        self.client = KazooClient(server.address)
        self.client.start(timeout=60)
        self.client.create(f"/{self.name}")
        self.client.chroot = f"/{self.name}"

    def put_node(self, path, value=b"", **options):
        if self.client.exists(path):
            self.client.set(path, value)
        else:
            self.client.create(path, value, makepath=True, **options)

    def put_job(self, name, acl=None, **overrides):
        config = {"jobName": name, "cron": "0 0 2 ? * 2", "shardingTotalCount": 2} | overrides
        self.put_node(f"/{name}/config", json.dumps(config).encode(), acl=acl)

    def build_config(self, **overrides):
        entry = {"servers": self.server.address, "namespace": self.name, "timezone": "Asia/Tokyo"}
        return json.dumps({"discovery": {"elasticjob": [entry | overrides]}})
