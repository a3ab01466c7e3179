"""Stands in for the kubelets of one namespace: it runs each bound pod's own command as a process, and reports on it.

A pod gets a loopback address of its own and a folder for each volume. Only hosts, ports and mount paths are rewritten.
"""

import base64
import itertools
import json
import math
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from kubernetes.utils import parse_quantity

from tests.cluster.proxy import Proxy
from tests.support import ROOT

IMAGES = re.compile(r"rowsift:0\..*|nginx:.*")
# These describe other pods, whose own kubelet rewrites them.
_TEMPLATES = ("ROWSIFT_WORKER_POD", "ROWSIFT_RUN_JOB")


class Kubelet:
    def __init__(self, plane, namespace, folder, outside):
        """`outside` has the address of each HOST:PORT that is not in the cluster."""
        self.plane, self.namespace, self.folder = plane, namespace, folder
        self.api = f"/api/v1/namespaces/{namespace}"
        self.pods, self.proxies, self._lock = {}, {}, threading.Lock()
        self.proxies |= {host: Proxy(lambda address=address: [address]) for host, address in outside.items()}
        network = random.SystemRandom().randrange(1, 255)
        self._addresses = (f"127.{network}.{number // 250}.{number % 250 + 1}" for number in itertools.count())

    def __enter__(self):
        self._closing = False
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_):
        with self._lock:
            self._closing = True
        for pod in self.pods.values():
            pod.deleted.set()
            pod.grace = 0
        for pod in self.pods.values():
            pod.join()
        for proxy in self.proxies.values():
            proxy.close()

    def running(self, component):
        return [pod for pod in list(self.pods.values()) if pod.component == component and pod.is_up()]

    def address(self, host):
        """Where a Service, given as NAME.NAMESPACE.svc:PORT, or an outside host can be reached."""
        with self._lock:
            if host not in self.proxies:
                name = host.partition(".")[0]
                selector = self.plane.api("GET", f"{self.api}/services/{name}")["spec"]["selector"]
                self.proxies[host] = Proxy(lambda: self._backends(selector))
            return self.proxies[host].address

    def logs(self):
        return {path.parent.name: path.read_text(errors="replace") for path in self.folder.glob("*/log")}

    def _backends(self, selector):
        pods = [pod for pod in list(self.pods.values()) if selector.items() <= pod.meta["labels"].items()]
        return [(pod.ip, pod.port) for pod in pods if pod.ready and not pod.deleted.is_set()]

    def _watch(self):
        while not self._closing:
            with suppress(OSError):
                answer = self.plane.request("GET", f"{self.api}/pods?watch=1", stream=True)
                for event in map(json.loads, answer.iter_lines(chunk_size=None)):
                    self._see(event["type"], event["object"])

    def _see(self, change, pod):
        with self._lock:
            if self._closing or not pod.get("spec", {}).get("nodeName"):
                return
            if (uid := pod["metadata"]["uid"]) not in self.pods:
                self.pods[uid] = Pod(self, pod, next(self._addresses))
                self.pods[uid].start()
            if change == "DELETED" or pod["metadata"].get("deletionTimestamp"):
                self.pods[uid].deleted.set()


class Pod(threading.Thread):
    def __init__(self, kubelet, pod, ip):
        super().__init__(daemon=True)
        self._kubelet, self.meta, self.spec, self.ip = kubelet, pod["metadata"], pod["spec"], ip
        self._path = f"{kubelet.api}/pods/{self.meta['name']}"
        self.folder, self.component = (
            kubelet.folder / self.meta["name"],
            self.meta["labels"]["app.kubernetes.io/component"],
        )
        (self._main,) = self.spec["containers"]
        self.port = self._main.get("ports", [{}])[0].get("containerPort")
        self.deleted, self.grace = threading.Event(), self.spec["terminationGracePeriodSeconds"]
        self.ready, self.restarts, self.process, self._fate = False, 0, None, {}

    def is_up(self):
        return self.process is not None and self.process.poll() is None and not self.deleted.is_set()

    def kill(self, **fate):
        self._fate = fate
        _kill(self.process)

    def evict(self):
        self.kill(pod={"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage."})

    def fall_silent(self):
        self.kill(silent=True)

    def run(self):
        if IMAGES.fullmatch(self._main["image"]):
            self.folder.mkdir()
            volumes = {volume["name"]: self._volume(volume) for volume in self.spec.get("volumes", [])}
            sidecars = [self._spawn(container, volumes) for container in self.spec.get("initContainers", [])]
            status = self._live(volumes)
            for sidecar in sidecars:
                _kill(sidecar)
            if self._fate.get("silent"):
                return
            ended = {"exitCode": status, "reason": self._fate.get("reason", "Error" if status else "Completed")}
            self._report("Failed" if status else "Succeeded", {"terminated": ended}, **self._fate.get("pod", {}))
        else:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{self._main["image"]}"'}
            self._report("Pending", {"waiting": waiting})
        self.deleted.wait()
        self._kubelet.plane.request("DELETE", self._path, {"gracePeriodSeconds": 0})

    def _live(self, volumes):
        while True:
            self.process = self._spawn(self._main, volumes)
            self._report("Running", {"running": {}})
            while self.process.poll() is None and not self.deleted.wait(0.1):
                if not self.ready and self._probe():
                    self.ready = True
                    self._report("Running", {"running": {}})
                self._limit_memory()
            if self.process.poll() is None:
                self._terminate()
            # As in a container, nothing outlives the first process.
            _kill(self.process)
            self.ready, status = False, self.process.returncode
            if self.spec["restartPolicy"] == "Never" or self.deleted.wait(1):
                return 128 - status if status < 0 else status
            self.restarts += 1

    def _terminate(self):
        time.sleep(
            min(self.grace, self._main.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0))
        )
        self.process.terminate()
        deadline = time.monotonic()
        while self.process.poll() is None and time.monotonic() < deadline + self.grace:
            time.sleep(0.05)

    def _probe(self):
        probe = self._main.get("readinessProbe", {})
        with suppress(OSError, grpc.RpcError):
            for kind in probe.keys() & {"grpc", "tcpSocket"}:
                socket.create_connection((self.ip, probe[kind]["port"])).close()
            if "grpc" in probe:
                with grpc.insecure_channel(f"{self.ip}:{probe['grpc']['port']}", [("grpc.enable_http_proxy", 0)]) as to:
                    answer = health_pb2_grpc.HealthStub(to).Check(health_pb2.HealthCheckRequest(), timeout=5)
                return answer.status == answer.SERVING
            return True
        return False

    def _limit_memory(self):
        with suppress(psutil.Error):
            if psutil.Process(self.process.pid).memory_info().rss > self._memory:
                self.kill(reason="OOMKilled")

    def _report(self, phase, state, **more):
        now, ready = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"), self.ready and phase == "Running"
        times = {"running": {"startedAt": now}, "terminated": {"finishedAt": now}, "waiting": {}}
        container = {"name": self._main["name"], "image": self._main["image"], "imageID": "", "ready": ready}
        states = dict.fromkeys(times) | {kind: value | times[kind] for kind, value in state.items()}
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(ready), "lastTransitionTime": now}],
            "containerStatuses": [container | {"restartCount": self.restarts, "state": states}],
        }
        answer = self._kubelet.plane.request("PATCH", f"{self._path}/status", {"status": status | more})
        assert answer.ok or answer.status_code == 404, answer.text

    def _spawn(self, container, volumes):
        mounts = {mount["mountPath"]: str(volumes[mount["name"]]) for mount in container.get("volumeMounts", [])}
        # Without a volume there, it is part of the container's own file system.
        mounts.setdefault("/tmp", str(self.folder))
        outside = [re.escape(host) for host in list(self._kubelet.proxies)]
        hosts = "|".join([rf"[\w-]+\.{self._kubelet.namespace}\.svc:\d+", *outside])
        # The tests' own files may lie under /tmp too.
        own = f"(?!{re.escape(str(self._kubelet.plane.folder.parent).removeprefix('/tmp'))})"
        pattern = rf"({hosts})|(0\.0\.0\.0|127\.0\.0\.1)|(?<![\w./-])({'|'.join(mounts)})(?![\w.-]){own}"

        def rewritten(text):
            return re.sub(
                pattern, lambda it: self._kubelet.address(it[1]) if it[1] else self.ip if it[2] else mounts[it[3]], text
            )

        for volume in self.spec.get("volumes", []):
            if source := volume.get("configMap"):
                for name, text in self._data("configmaps", source["name"]).items():
                    (volumes[volume["name"]] / name).write_text(rewritten(text))
        values = {
            name: value if name in _TEMPLATES else rewritten(value)
            for name, value in self._variables(container).items()
        }
        values |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TMPDIR": mounts["/tmp"]}
        # The nodes' GPUs exist only on paper.
        values |= {"CUDA_VISIBLE_DEVICES": ""}
        values |= {"PYTHONPATH": f"{ROOT}/clients:{ROOT}/services"}
        if account := mounts.get("/var/run/secrets/kubernetes.io/serviceaccount"):
            values["KUBECONFIG"] = f"{account}/kubeconfig"
        self._memory = parse_quantity(self._main["resources"]["limits"]["memory"])
        command = [rewritten(word) for word in (*container["command"], *container.get("args", []))]
        if command[0] == "nginx" and os.geteuid() == 0:
            # A pod is never root. Started as root, nginx looks for another user to become.
            command += ["-g", "user root;"]
        with (self.folder / "log").open("ab") as log:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, env=values, cwd=self.folder, start_new_session=True, **pipes)

    def _variables(self, container):
        values = {}
        for source in container.get("envFrom", []):
            values |= self._data("configmaps", source["configMapRef"]["name"])
        for variable in container.get("env", []):
            match variable.get("valueFrom"):
                case {"secretKeyRef": secret}:
                    found = self._data("secrets", secret["name"])
                    if secret["key"] in found or not secret.get("optional"):
                        values[variable["name"]] = found[secret["key"]]
                case {"fieldRef": {"fieldPath": path}}:
                    key = re.fullmatch(r"metadata\.(\w+)(?:\['(.*)'\])?", path)
                    values[variable["name"]] = self.meta[key[1]][key[2]] if key[2] else self.meta[key[1]]
                case {"resourceFieldRef": {"resource": resource}}:
                    bound, name = resource.split(".")
                    values[variable["name"]] = str(math.ceil(parse_quantity(container["resources"][bound][name])))
                case None:
                    values[variable["name"]] = variable.get("value", "")
        return values

    def _volume(self, volume):
        folder, plane = self.folder / volume["name"], self._kubelet.plane
        folder.mkdir()
        if "secret" in volume:
            for name, text in self._data("secrets", volume["secret"]["secretName"]).items():
                (folder / name).write_text(text)
        if "projected" in volume:
            path = f"{self._kubelet.api}/serviceaccounts/{self.spec['serviceAccountName']}/token"
            token = plane.api("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]
            plane.write_kubeconfig(folder / "kubeconfig", token)
        return folder

    def _data(self, kind, name):
        data = self._kubelet.plane.api("GET", f"{self._kubelet.api}/{kind}/{name}").get("data", {})
        return {key: base64.b64decode(value).decode() if kind == "secrets" else value for key, value in data.items()}


def _kill(process):
    """torchrun gives its children sessions of their own, so a signal to the group would miss them."""
    family = []
    if process.poll() is None:
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in family:
        with suppress(psutil.Error):
            descendant.kill()
    process.wait()
