from tests.support.helpers import fetch_url, get_past_epoch_ms, wait_until
from tests.system.alerting_stack import AlertingStack

CONFIG = """
jobs:
  - {name: sync, every: 1h, shards: "0=a,1=b,2=c", timeout: 1m, labels: {team: shop}}
"""


def test_heartbeat_in_redis_triggers_alert_at_receiver(client, exporter_factory, stack, tmp_path):
    for shard, age in ("0=a", 600), ("1=b", 4500), ("2=c", 600):
        client.set(f"JobDownException:sync:{shard}", get_past_epoch_ms(age))
    alerting = AlertingStack(stack, tmp_path, [exporter_factory(CONFIG), exporter_factory(CONFIG)])
    down_alert, timeout_alert = ("JobDown", "sync", "1=b"), ("JobTimeout", "sync", "2=c")

    assert wait_until(alerting.get_received_alerts, 60) == {down_alert}
    [alert] = alerting.notifications[0]["alerts"]  # deduplicated across the two exporters
    assert (alert["labels"]["team"], alert["labels"]["severity"]) == ("shop", "critical")
    assert alert["annotations"]["description"].startswith("Job sync, shard 1=b, is down (15m")
    assert ": due " in alert["annotations"]["description"]
    status, page = fetch_url(alert["annotations"]["page_url"])
    assert (status, b"1=b" in page) == (200, True)
    runbook_url, anchor = alert["annotations"]["runbook_url"].split("#")
    assert f'id="{anchor}"'.encode() in fetch_url(runbook_url)[1]

    client.set("JobDownException:sync:1=b", get_past_epoch_ms(0))
    assert wait_until(lambda: alerting.get_received_alerts("resolved")) == {down_alert}
    client.set("JobDurationMillis:sync:2=c", 61_000)
    assert wait_until(lambda: alerting.get_received_alerts() - {down_alert}) == {timeout_alert}
