"""A real etcd, API server and controller manager, on loopback. There is no kubelet."""

import json
import platform
import secrets
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress

import trustme
import urllib3

from jobwatch_exporter.demo.server_process import Server, ServerError, find_free_port, find_program
from tests.support.helpers import ROOT, fetch_url

BINARY_DIRECTORY = ROOT / ".interop/kubernetes/run"
CONTROLLERS = "cronjob,job,ttl-after-finished,garbagecollector"
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


def get_binary_path(name):
    if not (path := BINARY_DIRECTORY / name).exists():
        raise ServerError(f"{name} is not installed: run scripts/test-interop kubernetes")
    return path


def build_cronjob_manifest(name, annotations=None, labels=None, job_spec=None, **spec):
    """Return a CronJob that fires every minute, and whose Job fails as soon as one pod fails."""
    pod_spec = {"restartPolicy": "Never", "containers": [{"name": "work", "image": "work"}]}
    job_spec = {"backoffLimit": 0, "template": {"spec": pod_spec}} | (job_spec or {})
    return {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": name, "annotations": annotations, "labels": labels},
        "spec": {"schedule": "* * * * *", "jobTemplate": {"spec": job_spec}} | spec,
    }


class ControlPlane(ExitStack):
    """A context manager that runs etcd and an API server, and stops every server entered into it on exit."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self._startup_lock = threading.Lock()
        self._token = secrets.token_hex()
        authority = trustme.CA()
        authority.cert_pem.write_to_path(directory / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
        (directory / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        (directory / "audit.json").write_text(json.dumps(AUDIT_POLICY))
        self._http = urllib3.PoolManager(
            maxsize=32,
            ssl_context=ssl.create_default_context(cafile=directory / "ca.pem"),
            timeout=60,
            retries=False,
        )

    def __enter__(self):
        with ExitStack() as cleanup_stack:
            cleanup_stack.push(self)
            self.callback(self._http.clear)
            self.etcd = self.enter_context(self._start_etcd())
            self.api_server = self.start_api_server()
            self.admin_kubeconfig = self.write_kubeconfig(self._token)
            cleanup_stack.pop_all()
        return self

    def _start_etcd(self):
        port, peer_url = find_free_port(), f"http://127.0.0.1:{find_free_port()}"
        command = [find_program("etcd"), f"--data-dir={self.directory / 'etcd'}"]
        command += [f"--{option}-client-urls=http://127.0.0.1:{port}" for option in ("listen", "advertise")]
        command += [f"--{option}-peer-urls={peer_url}" for option in ("listen", "initial-advertise")]
        command += [f"--initial-cluster=default={peer_url}"]
        etcd_environment = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if platform.machine() == "aarch64" else {}
        return Server(command, port, self.directory / "etcd.log", env=etcd_environment)

    def start_api_server(self, *options):
        """Start an API server and return it. Several can share the etcd, as in a real cluster."""
        port, key_path = find_free_port(), self.directory / "server.pem"
        command = [
            get_binary_path("kube-apiserver"),
            f"--etcd-servers=http://{self.etcd.address}",
            "--bind-address=127.0.0.1",
            f"--secure-port={port}",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--tls-cert-file={key_path}",
            f"--tls-private-key-file={key_path}",
            f"--service-account-key-file={key_path}",
            f"--service-account-signing-key-file={key_path}",
            "--service-account-issuer=https://127.0.0.1",
            f"--token-auth-file={self.directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--disable-admission-plugins=ServiceAccount",
            f"--audit-policy-file={self.directory / 'audit.json'}",
            f"--audit-log-path={self.directory / f'api-{port}.audit'}",
            *options,
        ]

        def is_ready():
            with suppress(urllib3.exceptions.HTTPError):
                return self._send_request("GET", "/readyz", port=port).status == 200

        with self._startup_lock:  # under emulation, concurrent startups could time out
            server = Server(command, port, self.directory / f"api-{port}.log", is_ready=is_ready)
        self.callback(server.kill)  # a graceful shutdown would wait for open watches
        return server

    def start_controllers(self):
        command = [
            get_binary_path("kube-controller-manager"),
            f"--kubeconfig={self.admin_kubeconfig}",
            f"--authentication-kubeconfig={self.admin_kubeconfig}",
            f"--authorization-kubeconfig={self.admin_kubeconfig}",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--kube-api-qps=200",
            "--secure-port=0",
        ]
        log = self.directory / "controllers.log"
        self.enter_context(Server(command, 0, log, env={"TZ": "UTC"}, is_ready=lambda: True))

    def write_kubeconfig(self, token, server=None):
        address = (server or self.api_server).address
        cluster = {"server": f"https://{address}", "certificate-authority": "ca.pem"}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (path := self.directory / f"kubeconfig-{secrets.token_hex(4)}").write_text(json.dumps(content))
        return path

    def call_api(self, method, path, body=None, server=None):
        response = self._send_request(method, path, body, port=server and server.port)
        assert response.status < 300, response.data
        return response.json()

    def _send_request(self, method, path, body=None, port=None):
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": content_type}
        url = f"https://127.0.0.1:{port or self.api_server.port}{path}"
        return self._http.request(method, url, json=body, headers=headers)

    def run_cli(self, name, *arguments, input=None):
        """Run kubectl or helm as the administrator, and return its stdout."""
        command = [get_binary_path(name), f"--kubeconfig={self.admin_kubeconfig}", *arguments]
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(self.directory)}
        result = subprocess.run(command, input=input, env=environment, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def create_namespace(self, name):
        self.call_api("POST", "/api/v1/namespaces", {"metadata": {"name": name}})

    def create_token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call_api("POST", path, {"spec": {}})["status"]["token"]

    def compact_etcd(self):
        """Discard etcd's revision history, as a real cluster does every few minutes."""
        revision = self.call_api("GET", "/api/v1/namespaces?limit=1")["metadata"]["resourceVersion"]
        request = json.dumps({"revision": revision}).encode()
        fetch_url(f"http://{self.etcd.address}/v3/kv/compaction", method="POST", data=request)
