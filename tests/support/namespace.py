"""Run a daemon in private Linux namespaces, where it sees the test's files and none of the host's jobs."""

import os
import subprocess
from contextlib import contextmanager

import psutil

from jobwatch_exporter.demo.server_process import Server

_UNSHARE_COMMAND = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--mount-proc"]
# The private /dev omits the host's console and log socket.
_MOUNT_SETUP_SCRIPT = """
mount -t tmpfs tmpfs /run
mkdir /run/dev
mount -t tmpfs -o mode=755 tmpfs /run/dev
for device in null zero full random urandom; do
  touch /run/dev/$device
  mount --bind /dev/$device /run/dev/$device
done
mount --rbind /run/dev /dev
"""


@contextmanager
def start_namespace(script, directory, is_ready, command_prefix=()):
    """Run `script` in `directory` as PID 1, and yield a function that runs shell commands in its namespaces."""
    assert os.geteuid() == 0, "this test needs root, to create namespaces"
    script = f"cd {directory}\n{_MOUNT_SETUP_SCRIPT}{script}"
    command = [*command_prefix, *_UNSHARE_COMMAND, "--fork", "--kill-child", "sh", "-euc", script]
    server = Server(command, 0, directory / "log", is_ready=is_ready)
    [init_process] = psutil.Process(server.process.pid).children()

    def run_in_namespace(commands):
        nsenter_command = ["nsenter", f"--target={init_process.pid}", "--mount", "--pid", "--uts", "--cgroup"]
        shell_command = ["sh", "-ec", f"cd {directory}\n{commands}"]
        return subprocess.run([*nsenter_command, *shell_command], capture_output=True, text=True, timeout=90)

    try:
        yield run_in_namespace
    finally:
        init_process.kill()  # the kernel then kills every other process in the PID namespace
        server.process.wait()
