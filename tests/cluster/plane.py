"""A real Kubernetes control plane on loopback: etcd, the API server, the scheduler and the controller manager."""

import json
import secrets
import subprocess
import threading
from contextlib import ExitStack

import requests

from tests import support

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "helm")
CHART = support.ROOT / "deploy/chart"
GPUS_PER_NODE = 4


class ControlPlane:
    def __init__(self, folder):
        self.folder, self._token = folder, secrets.token_hex()
        self._certificate, self._key = support.certificate(folder)
        self._port, self._running, self._threads = support.free_port(), ExitStack(), threading.local()
        self._url = f"https://127.0.0.1:{self._port}"
        self.kubeconfig = self.write_kubeconfig(folder / "kubeconfig", self._token)

    def __enter__(self):
        with self._running:
            self._start()
            self._running = self._running.pop_all()
        return self

    def __exit__(self, *_):
        self._running.close()

    def write_kubeconfig(self, path, token):
        cluster = {"server": self._url, "certificate-authority": str(self._certificate)}
        parts = {"cluster": cluster, "user": {"token": token}, "context": {"cluster": "test", "user": "test"}}
        lists = {f"{kind}s": [{"name": "test", kind: value}] for kind, value in parts.items()}
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **lists}))
        return path

    def request(self, method, path, body=None, **more):
        if not hasattr(self._threads, "session"):
            self._threads.session = requests.Session()
            self._threads.session.trust_env = False
        headers = {"Authorization": f"Bearer {self._token}"}
        if method == "PATCH":
            headers["Content-Type"] = "application/strategic-merge-patch+json"
        return self._threads.session.request(
            method, self._url + path, json=body, headers=headers, verify=str(self._certificate), **more
        )

    def api(self, method, path, body=None):
        answer = self.request(method, path, body)
        assert answer.ok, answer.text
        return answer.json()

    def run(self, program, *arguments, check=True, **more):
        command = [program, f"--kubeconfig={self.kubeconfig}", *map(str, arguments)]
        if program == "kubectl":
            command.insert(1, f"--cache-dir={self.folder / 'kubectl'}")
        done = subprocess.run(command, capture_output=True, text=True, **more)
        assert done.returncode == 0 or not check, done.stderr
        return done

    def new_namespace(self):
        name = f"team-{secrets.token_hex(3)}"
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        self.api("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name

    def install(self, namespace, values, *flags):
        path = self.folder / f"{namespace}.json"
        path.write_text(json.dumps(values))
        done = self.run("helm", "upgrade", "--install", "rowsift", CHART, "-n", namespace, *flags, "-f", path)
        assert "PodSecurity" not in done.stderr

    def pods(self, namespace):
        return self.api("GET", f"/api/v1/namespaces/{namespace}/pods")["items"]

    def jobs(self, namespace):
        return self.api("GET", f"/apis/batch/v1/namespaces/{namespace}/jobs")["items"]

    def _start(self):
        folder, etcd, peers = self.folder, *(f"http://127.0.0.1:{support.free_port()}" for _ in range(2))
        (folder / "tokens.csv").write_text(f"{self._token},admin,1,system:masters\n")
        self._spawn(
            f"etcd --data-dir=etcd --listen-client-urls={etcd} --advertise-client-urls={etcd} "
            f"--listen-peer-urls={peers}"
        )
        # This etcd is too old for the watch cache. Nodes have no kubelet to lift their taints or renew their leases.
        self._spawn(
            f"kube-apiserver --etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 "
            f"--secure-port={self._port} --endpoint-reconciler-type=none --watch-cache=false --tls-cert-file=tls.crt "
            "--tls-private-key-file=tls.key --token-auth-file=tokens.csv --authorization-mode=RBAC "
            f"--service-account-issuer={self._url} --service-account-key-file=tls.key "
            "--service-account-signing-key-file=tls.key --service-cluster-ip-range=10.96.0.0/24 "
            "--disable-admission-plugins=TaintNodesByCondition"
        )
        headers = {"Authorization": f"Bearer {self._token}"}
        support.wait_until(lambda: support.get(f"{self._url}/readyz", headers=headers, verify=str(self._certificate)))
        common = "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0"
        self._spawn(
            f"kube-controller-manager {common} --controllers=*,-node-lifecycle-controller --root-ca-file=tls.crt "
            "--service-account-private-key-file=tls.key --flex-volume-plugin-dir=flex"
        )
        self._spawn(f"kube-scheduler {common}")
        for name, gpus in (("plain", 0), ("gpu-a", GPUS_PER_NODE), ("gpu-b", GPUS_PER_NODE)):
            room = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "4Ti", "pods": "110"}
            room["nvidia.com/gpu"] = str(gpus)
            status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
            self.api("POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
        support.wait_until(lambda: self.request("GET", "/api/v1/namespaces/default/serviceaccounts/default").ok)

    def _spawn(self, command):
        words = command.split()
        with (self.folder / f"{words[0]}.log").open("ab") as log:
            process = self._running.enter_context(subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log))
        self._running.callback(process.kill)
