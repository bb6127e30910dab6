import yaml

from tests.alerts.evaluator_harness import EvaluatorHarness, assert_alert_identity_is_stable, start_server
from tests.support.helpers import fetch_url, wait_until


def start_prometheus_evaluator(stack, directory, settings):
    settings["global"]["evaluation_interval"] = "500ms"
    (directory / "scrape.yml").write_text(yaml.safe_dump(settings | {"rule_files": ["rules.yml"]}))
    options = f"--config.file={directory}/scrape.yml", f"--storage.tsdb.path={directory}/data"
    server = stack.enter_context(start_server("prometheus", "--web.listen-address", directory, *options))
    wait_until(lambda: fetch_url(f"http://{server.address}/-/ready")[0] == 200)
    return server, server


def test_alert_identity_survives_cause_change_and_redis_outage(stack, tmp_path):
    assert_alert_identity_is_stable(EvaluatorHarness(stack, tmp_path, start_prometheus_evaluator))
