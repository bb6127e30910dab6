"""A real Prometheus and Alertmanager that scrape exporters and notify a webhook."""

import json
from urllib.parse import urlencode

from jobwatch_exporter.demo.servers import start_alertmanager, start_prometheus
from jobwatch_exporter.demo.webhook import serve_webhook
from tests.support.helpers import fetch_url


class AlertingStack:
    def __init__(self, stack, directory, exporters, interval="500ms"):
        self.notifications = []
        receiver = stack.enter_context(serve_webhook(self.notifications.append))
        alertmanager = stack.enter_context(start_alertmanager(directory, receiver))
        targets = [exporter.address for exporter in exporters]
        self.prometheus = stack.enter_context(
            start_prometheus(directory, targets, alertmanager_address=alertmanager.address, scrape_interval=interval)
        )

    def get_received_alerts(self, status="firing"):
        """Return (alert name, job name, shard) for each alert that the webhook has received with `status`."""
        return {
            tuple(alert["labels"].get(name, "") for name in ("alertname", "job_name", "shard"))
            for notification in list(self.notifications)
            for alert in notification["alerts"]
            if alert["status"] == status
        }

    def call_api(self, path, **parameters):
        url = f"http://{self.prometheus.address}/api/v1/{path}?{urlencode(parameters)}"
        return json.loads(fetch_url(url)[1])["data"]

    def run_query(self, expression):
        return self.call_api("query", query=expression)["result"]

    def get_firing_start_times(self):
        """Return each firing alert's `activeAt`, which changes if the alert resolves and fires again."""
        return {
            (alert["labels"]["alertname"], alert["labels"].get("job_name", "")): alert["activeAt"]
            for alert in self.call_api("alerts")["alerts"]
            if alert["state"] == "firing"
        }
