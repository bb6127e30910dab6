"""Helpers that change a test namespace and read the exporters' metrics."""

import json
import secrets
import time
from datetime import datetime

from redis import Redis

from jobwatch_exporter.demo.servers import start_exporter, start_redis
from tests.interop.kubernetes.control_plane import build_cronjob_manifest
from tests.support.helpers import scrape_metrics, wait_until
from tests.support.source_checkpoints import get_stored_until

POLL_TIMEOUT_SECONDS = 110


def poll_until(condition):
    """Like `wait_until`, but with a longer interval, because many tests poll concurrently."""
    return wait_until(lambda: condition() or time.sleep(0.5), POLL_TIMEOUT_SECONDS)


def sleep_past_fire_time(job, seconds):
    """Sleep until `seconds` after the scheduled fire time of `job`."""
    fire_time = job["metadata"]["annotations"]["batch.kubernetes.io/cronjob-scheduled-timestamp"]
    time.sleep(max(0, datetime.fromisoformat(fire_time).timestamp() + seconds - time.time()))


class NamespaceHarness:
    """Creates a namespace, and manages the CronJobs, Jobs and pods in it."""

    def __init__(self, control_plane, name=None):
        self.control_plane, self.name = control_plane, name or f"test-{secrets.token_hex(4)}"
        self._batch_api_path = f"/apis/batch/v1/namespaces/{self.name}"
        self._returned_job_uids = set()
        control_plane.create_namespace(self.name)

    def run_kubectl(self, *arguments, **options):
        return self.control_plane.run_cli("kubectl", f"--namespace={self.name}", *arguments, **options)

    def create_cronjob(self, name="work", settings=None, **options):
        """Create a CronJob with `settings` as its `jobwatch/` annotations, and return its jobwatch job name."""
        annotations = {f"jobwatch/{key}": value for key, value in (settings or {}).items()}
        self.control_plane.call_api(
            "POST", f"{self._batch_api_path}/cronjobs", build_cronjob_manifest(name, annotations, **options)
        )
        return f"{self.name}/{name}"

    def patch_cronjob(self, patch, name="work"):
        self.control_plane.call_api("PATCH", f"{self._batch_api_path}/cronjobs/{name}", patch)

    def list_jobs(self, name="work"):
        jobs = self.control_plane.call_api("GET", f"{self._batch_api_path}/jobs")["items"]
        return [job for job in jobs if job["metadata"]["ownerReferences"][0]["name"] == name]

    def wait_for_job(self, name="work"):
        """Wait for and return a Job of the CronJob `name` that no earlier call has returned."""
        job, *_ = poll_until(
            lambda: [job for job in self.list_jobs(name) if job["metadata"]["uid"] not in self._returned_job_uids]
        )
        self._returned_job_uids.add(job["metadata"]["uid"])
        return job

    def wait_for_pod(self, job):
        selector = f"batch.kubernetes.io/controller-uid%3D{job['metadata']['uid']}"
        query = f"labelSelector={selector}&fieldSelector=status.phase%3DPending"
        pods_path = f"/api/v1/namespaces/{self.name}/pods"
        pod, *_ = poll_until(lambda: self.control_plane.call_api("GET", f"{pods_path}?{query}")["items"])
        return f"{pods_path}/{pod['metadata']['name']}"

    def finish_pod(self, job, phase="Succeeded"):
        """Set the phase of the Job's next pending pod, as a kubelet would. Return `job`."""
        self.control_plane.call_api("PATCH", f"{self.wait_for_pod(job)}/status", {"status": {"phase": phase}})
        return job

    def create_reader_kubeconfig(self, server=None):
        """Create the service account `reader` with minimal permissions, and return the path of its kubeconfig."""
        self.run_kubectl("create", "serviceaccount", "reader")
        self.run_kubectl("create", "role", "reader", "--verb=list,watch", "--resource=cronjobs,jobs")
        self.grant_reader_role()
        poll_until(lambda: self._is_reader_authorized(server))
        return self.control_plane.write_kubeconfig(self.control_plane.create_token(self.name, "reader"), server)

    def _is_reader_authorized(self, server):
        """Return whether the role binding has reached the RBAC cache of `server`, which is updated asynchronously."""
        attributes = {"namespace": self.name, "verb": "list", "group": "batch", "resource": "cronjobs"}
        review = {"spec": {"user": f"system:serviceaccount:{self.name}:reader", "resourceAttributes": attributes}}
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.control_plane.call_api("POST", path, review, server)["status"]["allowed"]

    def grant_reader_role(self):
        account = f"--serviceaccount={self.name}:reader"
        self.run_kubectl("create", "rolebinding", "reader", "--role=reader", account)

    def get_audited_requests(self, server=None):
        """Return the (verb, resource) of each request that `reader` has made."""
        audit_log = (server or self.control_plane.api_server).log.with_suffix(".audit").read_text()
        return [
            (event["verb"], event.get("objectRef", {}).get("resource"))
            for event in map(json.loads, audit_log.split("\n")[:-1])
            if event["user"]["username"] == f"system:serviceaccount:{self.name}:reader"
        ]


class ExporterReplicas:
    """Exporter replicas that share a dedicated Redis. They are stopped with the control plane.

    A job's definition appears in the metrics immediately, but its runs only after one replica has stored them. So wait
    for the run that an assertion depends on, or call `wait_until_stored`: the job's presence implies nothing about its
    runs.
    """

    def __init__(self, control_plane, kubeconfig, replica_count=1, **entry):
        (directory := control_plane.directory / f"exporters-{secrets.token_hex(4)}").mkdir()
        redis = control_plane.enter_context(start_redis(directory))
        self._redis_client = control_plane.enter_context(Redis("127.0.0.1", redis.port))
        config = {
            "redis": {"url": f"redis://{redis.address}/0"},
            "discovery": {"kubernetes": [entry | {"kubeconfig": str(kubeconfig)}]},
        }
        self.config_path = directory / "config.yaml"
        self.config_path.write_text(json.dumps(config))
        self.servers = [control_plane.enter_context(start_exporter(self.config_path)) for _ in range(replica_count)]
        poll_until(lambda: self.is_source_up)

    @property
    def is_source_up(self):
        return all(scrape_metrics(server)("jobwatch_source_up") for server in self.servers)

    def wait_until_stored(self):
        """Wait until every run that the writing replica has observed so far is stored."""
        now = time.time()
        poll_until(lambda: get_stored_until(self._redis_client) > now)

    def get_metric_value(self, metric, job_name, **labels):
        return scrape_metrics(self.servers[-1])(metric, job_name, **labels)

    def get_states(self, job_name):
        """Return the cause of each of the job's current states, by state name."""
        series = scrape_metrics(self.servers[-1]).get_samples("job_state", job_name=job_name)
        return {sample.labels["job_state"]: sample.labels.get("cause", "") for sample in series}

    def is_ok(self, job_name):
        states = self.get_states(job_name)
        return bool(states) and states.keys() <= {"ok", "running"}

    def is_running(self, job_name):
        return self.get_metric_value("job_running_seconds", job_name) is not None

    def get_run_counts(self, job_name):
        """Return the job's (success count, failure count)."""
        metrics = scrape_metrics(self.servers[-1])
        return tuple(metrics("job_runs_total", job_name, outcome=outcome) or 0 for outcome in ("success", "failure"))

    def wait_for_run_counts(self, job_name, min_run_count):
        """Wait until the run counts add up to at least `min_run_count`, and return them."""
        poll_until(lambda: sum(self.get_run_counts(job_name)) >= min_run_count)
        return self.get_run_counts(job_name)
