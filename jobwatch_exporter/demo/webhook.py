"""Receive Alertmanager's notifications on a loopback port."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class _WebhookServer(ThreadingHTTPServer):
    request_queue_size = 4096  # Alertmanager sends the notifications of all groups concurrently


@contextmanager
def serve_webhook(on_notification: Callable[[dict[str, Any]], object]) -> Iterator[str]:
    """Serve a webhook that passes each JSON body to `on_notification`, and yield its URL."""

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            on_notification(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"ok")  # the response body that Slack sends

        def log_message(self, format: str, *args: Any) -> None:
            """Disable the access log, which would be mixed with the printed alerts."""

    with _WebhookServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()
