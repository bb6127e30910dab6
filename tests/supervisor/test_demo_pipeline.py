"""The demo's sample pipeline, under a real supervisor process."""

import threading

import yaml

from jobwatch_exporter.demo import sample_pipeline
from tests.supervisor.harness import run_supervisor_process
from tests.support.helpers import wait_until


def test_demo_pipeline_recovers_lost_message(tmp_path, redis_url, write_config):
    config_path = write_config(yaml.safe_dump({"pipelines": [sample_pipeline.create_pipeline_config(tmp_path)]}))
    messages, stop_event = [], threading.Event()
    pipeline_thread = threading.Thread(
        target=sample_pipeline.run_pipeline, args=(tmp_path, redis_url, stop_event, messages.append)
    )
    with run_supervisor_process(config_path) as supervisor:
        pipeline_thread.start()
        try:
            wait_until(lambda: len(messages) == 2, timeout=60)
            wait_until(lambda: "resent task" in supervisor.log.read_text())  # logged after the send
        finally:
            stop_event.set()
            pipeline_thread.join()
    assert "was lost" in messages[0]
    assert "has recovered" in messages[1]
    assert supervisor.log.read_text().count("resent task") == 1
