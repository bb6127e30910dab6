"""Run a server as a child process on a loopback port."""

import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self


class ServerError(Exception):
    """A server is not installed, or failed to start."""


def find_free_port() -> int:
    """Return a free loopback port that the kernel will not assign to another socket for about a minute."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
        # A closed connection stays in TIME_WAIT, which stops the kernel from assigning this port to another socket
        # before the server binds it.
        with socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()
        return port


def find_program(*names: str) -> str:
    """Return the path of the first of `names` that is on PATH. Raises ServerError if none is."""
    for name in names:
        if path := shutil.which(name):
            return path
    raise ServerError(f"{names[0]} is not installed, or not on PATH")


class Server:
    """A server process that can be stopped, killed and restarted. The constructor starts it.

    `log` is the path for its output, and `env` is added to its environment. By default, it is ready once `port` accepts
    connections.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        port: int,
        log: Path,
        *,
        env: Mapping[str, str] | None = None,
        is_ready: Callable[[], bool] | None = None,
    ) -> None:
        self.command = [str(argument) for argument in command]
        self.port = port
        self.address = f"127.0.0.1:{port}"
        self.log = log
        self._env = {**os.environ, **(env or {})}
        self._is_ready = is_ready or self._is_listening
        self.start()

    def start(self, timeout: float = 90) -> None:
        """Start the process and wait until it is ready. Raises ServerError if it exits or `timeout` seconds pass."""
        with self.log.open("ab") as log_file:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                env=self._env,
                process_group=0,  # Ctrl-C must not reach it, so that the caller controls the shutdown order
            )
        deadline = time.monotonic() + timeout
        try:
            while not self._is_ready():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    log_tail = self.log.read_text(errors="replace")[-2000:]
                    raise ServerError(f"{self.command[0]} did not start:\n{log_tail}")
                time.sleep(0.02)
        except BaseException:
            self.kill()
            raise

    def _is_listening(self) -> bool:
        with socket.socket() as probe_socket:
            return probe_socket.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> None:
        """Send SIGTERM, and then SIGKILL if the process has not exited after 10 seconds."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)  # a suspended process cannot handle SIGTERM
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
