"""Start a real ZooKeeper from Debian's package."""

import socket

from jobwatch_exporter.demo.server_process import Server, find_free_port, find_program

SMALL_JVM_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


def start_zookeeper(directory, heap_size="128m"):
    """Start ZooKeeper, and wait until it serves requests. It listens earlier, but a client that connects then hangs."""
    port = find_free_port()
    settings = {
        "dataDir": directory / "zookeeper",
        "clientPortAddress": "127.0.0.1",
        "clientPort": port,
        "tickTime": 1000,
        "forceSync": "no",
        "admin.enableServer": "false",
        "4lw.commands.whitelist": "wchp,mntr,srvr",
    }
    (directory / "zoo.cfg").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    command = [find_program("java"), f"-Xmx{heap_size}", *SMALL_JVM_OPTIONS]
    command += ["-cp", "/usr/share/java/zookeeper.jar"]
    command += ["org.apache.zookeeper.server.ZooKeeperServerMain", directory / "zoo.cfg"]
    return Server(
        command, port, directory / "zookeeper.log", is_ready=lambda: "Mode:" in send_admin_command(port, "srvr")
    )


def send_admin_command(port, command):
    """Return the response to a four-letter command, or "" if the server is unreachable."""
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=0.5) as connection:
            connection.sendall(command.encode())
            return connection.makefile().read()
    except OSError:
        return ""
