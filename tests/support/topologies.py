"""Start Redis in each supported topology: TLS, Unix socket, Cluster and Sentinel."""

from contextlib import suppress
from typing import NamedTuple

import redis
import trustme

from jobwatch_exporter.demo.server_process import Server, find_free_port, find_program
from jobwatch_exporter.demo.servers import start_redis
from tests.support.helpers import wait_until

# With `everysec`, Redis delays writes during a slow fsync, so a kill would sometimes lose them.
LOSSLESS_KILL_OPTIONS = ("--appendfsync", "no")
SENTINEL_PASSWORD = "sentinel-secret"


class Topology(NamedTuple):
    url: str
    servers: list[Server]


def create_admin_client(server):
    return redis.Redis("127.0.0.1", server.port, protocol=2)


def _start_nodes(stack, directory, *option_lists):
    for index, options in enumerate(option_lists):
        (node_directory := directory / f"node{index}").mkdir()
        yield stack.enter_context(start_redis(node_directory, *LOSSLESS_KILL_OPTIONS, *options))


def start_tls_redis(stack, directory):
    authority, port = trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(ca_path := directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert_path := directory / "a.pem")
    tls_options = "--tls-cert-file", cert_path, "--tls-key-file", cert_path, "--tls-ca-cert-file", ca_path
    server = stack.enter_context(start_redis(directory, "--tls-port", str(port), *tls_options))
    return Topology(f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca_path}&ssl_certfile={cert_path}", [server])


def start_unix_redis(stack, directory):
    server = stack.enter_context(start_redis(directory, "--unixsocket", directory / "s"))
    return Topology(f"unix://{directory}/s", [server])


def start_cluster(stack, directory):
    bus_ports = [str(find_free_port()) for _ in range(3)]
    options = "--cluster-enabled", "yes", "--cluster-node-timeout", "2000", "--cluster-port"
    servers = list(_start_nodes(stack, directory, *([*options, bus_port] for bus_port in bus_ports)))
    for index, server in enumerate(servers):
        with create_admin_client(server) as node:
            slot_range = 16384 * index // 3, 16384 * (index + 1) // 3 - 1
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slot_range)
            for peer, bus_port in zip(servers[:index], bus_ports, strict=False):
                node.execute_command("CLUSTER", "MEET", "127.0.0.1", peer.port, bus_port)
    for server in servers:
        wait_for_cluster(server)
    return Topology(f"redis+cluster://{','.join(server.address for server in servers)}", servers)


def wait_for_cluster(server):
    def is_cluster_ready():
        with suppress(redis.ConnectionError), create_admin_client(server) as node:
            info = node.execute_command("CLUSTER INFO")
            return (info["cluster_state"], info["cluster_slots_ok"]) == ("ok", "16384")

    wait_until(is_cluster_ready)


def start_sentinel(stack, directory):
    """Return a Topology whose servers are the primary, its replica and the Sentinel, in that order."""
    fast_sync_options = ["--repl-diskless-sync-delay", "0"]
    primary, replica = _start_nodes(stack, directory, fast_sync_options, fast_sync_options)
    with create_admin_client(replica) as node:
        node.replicaof("127.0.0.1", primary.port)
        wait_until(lambda: node.info("replication")["master_link_status"] == "up")
    port, config_path = find_free_port(), directory / "sentinel.conf"
    config_path.write_text(
        f"bind 127.0.0.1\nport {port}\ndir {directory}\nrequirepass {SENTINEL_PASSWORD}\n"
        f"sentinel monitor main 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 5000\n"
    )
    command = [find_program("redis-sentinel"), config_path]
    sentinel = stack.enter_context(Server(command, port, directory / "sentinel.log"))
    with redis.Redis("127.0.0.1", port, password=SENTINEL_PASSWORD, protocol=2) as node:
        wait_until(lambda: any(info.get("master-link-status") == "ok" for info in node.sentinel_slaves("main")))
    url = f"redis+sentinel://{sentinel.address}/main/0?sentinel_password={SENTINEL_PASSWORD}"
    return Topology(url, [primary, replica, sentinel])
