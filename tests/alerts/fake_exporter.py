"""A fake exporter that serves the metrics that a test supplies."""

from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Metric, start_http_server

from tests.alerts.scenario import iter_samples


@contextmanager
def serve_metrics(get_metrics):
    """Start the server and yield its address. Each scrape calls `get_metrics` for (metrics, labels) pairs."""

    class Collector:
        def collect(self):
            family = Metric("fixed", "", "unknown")
            for metrics, labels in get_metrics():
                for sample in iter_samples(metrics, labels):
                    if sample[0] != "up":  # the scraper generates `up`
                        family.add_sample(*sample)
            yield family

    registry = CollectorRegistry()
    registry.register(Collector())
    server, _ = start_http_server(0, "127.0.0.1", registry)
    with server:
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
