"""Helpers shared by the benchmarks. They read /proc, so they need Linux."""

import http.client
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from jobwatch_exporter.demo.server_process import Server, find_free_port, find_program

Measurement = tuple[str, float, str, float, str]  # description, value, baseline name, baseline value, unit


@contextmanager
def create_workspace() -> Iterator[tuple[ExitStack, Path]]:
    """Yield an exit stack and a temporary directory, which is deleted after everything else on the stack."""
    with ExitStack() as stack:
        yield stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))


def measure_milliseconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return (time.perf_counter() - start_time) * 1000


def measure_medians(
    round_count: int, *functions: Callable[[], object], setup: Callable[[], object] = bool
) -> list[float]:
    """Return the median milliseconds of each function over `round_count` rounds, after one warm-up round.

    Each round calls `setup` and then every function, so that noise affects all functions equally.
    """
    durations = []
    for _ in range(1 + round_count):
        setup()
        durations.append([measure_milliseconds(function) for function in functions])
    return [statistics.median(column) for column in zip(*durations[1:], strict=True)]


def send_request(server: Server, path: str, *, accept_gzip: bool = True, request_body: bytes | None = None) -> bytes:
    """Send a GET, or a POST of `request_body`, and return the raw body. Raise RuntimeError unless the status is 2xx."""
    with closing(http.client.HTTPConnection(server.address, timeout=300)) as connection:
        headers = {"Accept-Encoding": "gzip"} if accept_gzip else {}
        connection.request("POST" if request_body else "GET", path, request_body, headers)
        response = connection.getresponse()
        body = response.read()
    if response.status >= 300:
        raise RuntimeError(f"{server.address}{path} returned status {response.status}: {body[:200]!r}")
    return body


def read_memory_megabytes(server: Server, field: str = "VmHWM") -> float:
    """Return the peak resident memory of `server`, or the current value if `field` is `VmRSS`."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) / 1024


def start_pushgateway(directory: Path) -> Server:
    port = find_free_port()
    command = [
        find_program("prometheus-pushgateway", "pushgateway"),
        f"--web.listen-address=127.0.0.1:{port}",
        "--persistence.file=",
        "--push.disable-consistency-check",
    ]
    return Server(command, port, directory / "pushgateway.log")
