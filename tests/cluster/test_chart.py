"""The chart against a real API server, scheduler and controller manager. No pod runs."""

import base64
import json
import subprocess
import sys

import pytest
import yaml
from kubernetes.utils import parse_quantity

from rowsift._shared.wire import SERVICES
from rowsift.workflows import _augment
from rowsift_services.runtime.workers import cluster
from tests import support
from tests.cluster.plane import CHART

PROFILES = support.ROOT / "deploy/profiles"


def render(plane, *flags, check=True):
    done = plane.run("helm", "template", "rowsift", CHART, *flags, check=check)
    return list(filter(None, yaml.safe_load_all(done.stdout))) if check else done


def gpus(pod):
    containers = [*pod["containers"], *pod.get("initContainers", [])]
    return sum(int(container["resources"]["limits"].get("nvidia.com/gpu", 0)) for container in containers)


def component(thing):
    return thing["metadata"]["labels"]["app.kubernetes.io/component"]


def json_variable(deployment, name):
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    variables = {variable["name"]: variable.get("value") for variable in container["env"]}
    return json.loads(variables[name])


def find(things, kind, name):
    (thing,) = (thing for thing in things if thing["kind"] == kind and component(thing) == name)
    return thing


def test_it_installs_upgrades_and_uninstalls_under_the_restricted_level(plane):
    namespace = plane.new_namespace()

    def bound(tag):
        pods = [pod for pod in plane.pods(namespace) if not pod["metadata"].get("deletionTimestamp")]
        new = [pod for pod in pods if pod["spec"]["containers"][0]["image"] in (f"rowsift:{tag}", "nginx:1.29-alpine")]
        placed = [pod for pod in new if pod["spec"].get("nodeName")]
        return {component(pod) for pod in placed} == {*SERVICES, "gateway"} and placed

    def secrets():
        found = plane.api("GET", f"/api/v1/namespaces/{namespace}/secrets?labelSelector=app.kubernetes.io/name=rowsift")
        return [secret["data"] for secret in found["items"]]

    plane.install(namespace, {})
    pods, before = support.wait_until(lambda: bound("0.1.0"), pause=0.3), secrets()
    on_gpus = {component(pod): pod["spec"]["nodeName"][:3] for pod in pods if gpus(pod["spec"])}
    assert on_gpus == dict.fromkeys(("scoring", "evaluation", "variantgen", "variantqual"), "gpu")
    root = {"metadata": {"name": "root"}, "spec": {"containers": [{"name": "root", "image": "nginx"}]}}
    assert "violates PodSecurity" in plane.request("POST", f"/api/v1/namespaces/{namespace}/pods", root).text

    plane.install(namespace, {"image": {"tag": "0.2.0"}})
    support.wait_until(lambda: bound("0.2.0"), pause=0.3)
    assert len(before) == 2
    assert secrets() == before

    plane.run("helm", "uninstall", "rowsift", "-n", namespace)
    support.wait_until(
        lambda: all(pod["metadata"].get("deletionTimestamp") for pod in plane.pods(namespace)), pause=0.3
    )
    plane.api("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
    kinds = "deploy,svc,cm,secret,sa,role,rolebinding,pdb,netpol"
    assert plane.run("kubectl", "get", kinds, "-n", namespace, "-l", "app.kubernetes.io/name=rowsift").stdout == ""


def test_the_accounts_can_do_what_they_need_and_no_more(plane):
    namespace = plane.new_namespace()
    plane.install(namespace, {"services": {name: {"replicas": 0} for name in SERVICES}})

    def rights(account, where):
        body = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectRulesReview", "spec": {"namespace": where}}
        flags = ("--validate=false", "--output=json", f"--as=system:serviceaccount:{namespace}:{account}")
        review = plane.run("kubectl", "create", *flags, "-f", "-", input=json.dumps(body))
        rules = json.loads(review.stdout)["status"]["resourceRules"]
        return {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}

    anyone = rights("nobody", namespace)
    jobs = {("jobs", verb) for verb in ("create", "get", "deletecollection")}
    assert rights("rowsift-launcher", namespace) - anyone == jobs | {("pods", "list"), ("events", "list")}
    assert rights("rowsift-launcher", "default") == rights("rowsift-service", namespace) == anyone
    plane.run("helm", "uninstall", "rowsift", "-n", namespace)

    pods = {
        component(thing): thing["spec"]["template"]["spec"] for thing in render(plane) if thing["kind"] == "Deployment"
    }
    holders = {name for name, pod in pods.items() if pod["automountServiceAccountToken"]}
    assert holders == {"scoring", "evaluation", "training"}


@pytest.mark.parametrize(
    ("flags", "wanted_gpus", "deployments"),
    [
        ([], 4, 8),
        (["-f", PROFILES / "cpu.yaml"], 0, 8),
        (["-f", PROFILES / "one-gpu.yaml"], 1, 4),
        (["--set=cache.shared=true,gateway.tls.enabled=false,networkPolicy.egress[0].ports[0].port=443"], 4, 8),
    ],
)
def test_every_profile_is_accepted_with_its_workers(plane, flags, wanted_gpus, deployments):
    namespace = plane.new_namespace()
    things = render(plane, "-n", namespace, *flags)
    found = [thing for thing in things if thing["kind"] == "Deployment"]
    assert (len(found), sum(gpus(deployment["spec"]["template"]["spec"]) for deployment in found)) == (
        deployments,
        wanted_gpus,
    )
    served = [
        name for deployment in found for name in deployment["spec"]["template"]["spec"]["containers"][0].get("args", [])
    ]
    assert sorted(served) == sorted(SERVICES)
    for deployment in found:
        if component(deployment) == "training":
            template = json_variable(deployment, "ROWSIFT_WORKER_POD")
            job = {"metadata": {"name": "worker", "namespace": namespace}, "spec": {"template": template}}
            things.append({"apiVersion": "batch/v1", "kind": "Job", **job})
    things.append(json_variable(find(things, "Deployment", "artifacts"), "ROWSIFT_RUN_JOB"))
    strictly = ("--dry-run=server", "--warnings-as-errors", "--validate=strict")
    done = plane.run("kubectl", "create", *strictly, "-f", "-", input=yaml.safe_dump_all(things))
    assert len(done.stdout.splitlines()) == len(things)


def pods_of(things):
    """Return the spec of every pod that a release starts, by its component."""
    templates = [thing["spec"]["template"] for thing in things if thing["kind"] == "Deployment"]
    templates.append(json_variable(find(things, "Deployment", "scoring"), "ROWSIFT_WORKER_POD"))
    templates.append(json_variable(find(things, "Deployment", "artifacts"), "ROWSIFT_RUN_JOB")["spec"]["template"])
    return {component(template): template["spec"] for template in templates}


def disk_requests(plane, *flags):
    pods = pods_of(render(plane, *flags))
    return {name: pod["containers"][0]["resources"]["requests"].get("ephemeral-storage") for name, pod in pods.items()}


def test_every_pod_requests_disk_and_those_with_large_models_the_whole_cache(plane):
    requested = disk_requests(
        plane, "--set=cache.size=300Gi,services.evaluation.resources.limits.ephemeral-storage=1Ti"
    )
    # Kubernetes takes a limit that has no request for the request.
    assert [name for name, size in requested.items() if not size] == ["evaluation"]
    assert (requested["scoring"], requested["worker"]) == ("300Gi", "300Gi")
    assert disk_requests(plane, "--set=cache.shared=true")["scoring"] == "5Gi"


def test_a_training_pod_has_memory_for_each_process_and_one_cache(plane):
    requests = pods_of(render(plane))["worker"]["containers"][0]["resources"]["requests"]
    scaled = cluster._scale_resources(requests, 4, uses_device=True)
    assert int(scaled["memory"]) == 4 * parse_quantity(requests["memory"])
    assert int(scaled["ephemeral-storage"]) == parse_quantity("200Gi")


def test_pods_that_score_can_hold_8b_weights_and_a_gradient_in_float32(plane):
    pods = pods_of(render(plane))
    for name in ("scoring", "worker"):
        assert parse_quantity(pods[name]["containers"][0]["resources"]["limits"]["memory"]) > 2 * 4 * 9e9


def test_services_that_start_gpu_pods_are_told_the_gpus_size(plane):
    def sizes(*flags):
        pods = pods_of(render(plane, *flags))
        variables = [(name, variable) for name, pod in pods.items() for variable in pod["containers"][0].get("env", [])]
        return {name: variable["value"] for name, variable in variables if variable["name"] == "ROWSIFT_WORKER_GPU_GB"}

    assert sizes("--set=workers.gpuMemoryGB=80") == dict.fromkeys(("scoring", "evaluation", "training"), "80")
    assert sizes() == sizes("--set=workers.gpuMemoryGB=80,workers.gpus=0") == {}


def test_the_operator_can_choose_the_cpu_for_every_pod(plane):
    pods = pods_of(render(plane, "--set=env.CUDA_VISIBLE_DEVICES="))
    for name in (*SERVICES, "worker"):
        variables = pods[name]["containers"][0]["env"]
        assert [variable["value"] for variable in variables if variable["name"] == "CUDA_VISIBLE_DEVICES"] == [""]


def test_the_sidecar_serves_the_default_generator_with_the_operators_variables(plane):
    (sidecar,) = pods_of(render(plane, "--set=envFrom[0].secretRef.name=proxy"))["variantgen"]["initContainers"]
    assert sidecar["command"][:3] == ["vllm", "serve", _augment._DEFAULT_MODEL]
    assert sidecar["envFrom"] == [{"secretRef": {"name": "proxy"}}]


def test_the_sidecars_probes_tell_starting_from_stuck_from_working(plane, hosted):
    (sidecar,) = pods_of(render(plane))["variantgen"]["initContainers"]

    def passes(probe):
        _, *arguments, url = sidecar[probe]["exec"]["command"]
        assert url == "http://127.0.0.1:8000/v1" and "--port=8000" in sidecar["command"]
        return subprocess.run([sys.executable, *arguments, hosted.url], capture_output=True).returncode == 0

    served = 200, {"data": [{"id": "base"}]}
    hosted.answer = lambda _: (503, "Loading.")
    assert not passes("startupProbe")
    hosted.answer = lambda body: (500, "The engine is dead.") if "prompt" in body else served
    assert passes("readinessProbe") and not passes("livenessProbe")
    hosted.answer = lambda _: served
    assert passes("livenessProbe")


def run_job(plane, *flags):
    """Returns the Job of `--print-job`, its variables by name, and all that the chart makes."""
    things = render(plane, "-n", "team", *flags)
    job = json_variable(find(things, "Deployment", "artifacts"), "ROWSIFT_RUN_JOB")
    (container,) = job["spec"]["template"]["spec"]["containers"]
    variables = {
        variable["name"]: variable.get("value") or variable["valueFrom"]["secretKeyRef"]["name"]
        for variable in container["env"]
    }
    return job, variables, things


def test_a_run_has_only_the_address_and_secrets_and_may_reach_the_gateway(plane):
    job, variables, things = run_job(plane, "--set=networkPolicy.clientsFrom[0].ipBlock.cidr=10.0.0.0/8")
    assert variables == {
        "ROWSIFT_TARGET": "grpcs://rowsift-gateway.team.svc:7340",
        "ROWSIFT_TOKEN": "rowsift-secrets",
        "ROWSIFT_TLS_CA": "rowsift-tls",
    }
    pod = job["spec"]["template"]
    assert job["metadata"]["namespace"] == "team"
    assert not (pod["spec"].get("volumes") or pod["spec"]["automountServiceAccountToken"])
    (rule,) = find(things, "NetworkPolicy", "gateway")["spec"]["ingress"]
    assert {"podSelector": {"matchLabels": pod["metadata"]["labels"]}} in rule["from"]
    certificate = base64.b64decode(find(things, "Secret", "tls")["data"]["tls.crt"])
    described = subprocess.run(["openssl", "x509", "-noout", "-text"], input=certificate, capture_output=True)
    assert b"DNS:rowsift-gateway.team.svc" in described.stdout


def test_a_run_uses_the_operators_own_secrets(plane):
    own = "auth.existingSecret=token,gateway.tls.existingSecret=certificate,gateway.tls.hosts={rowsift.example.org}"
    _, variables, _ = run_job(plane, f"--set={own}")
    assert (variables["ROWSIFT_TOKEN"], variables["ROWSIFT_TLS_CA"]) == ("token", "certificate")
    assert variables["ROWSIFT_TLS_SERVER_NAME"] == "rowsift.example.org"
    job, variables, _ = run_job(plane, "--set=runs.existingSecret=mine,gateway.tls.enabled=false")
    assert variables == {"ROWSIFT_TARGET": "rowsift-gateway.team.svc:7340", "ROWSIFT_TOKEN": "mine"}
    assert "namespace" not in job["metadata"]


def test_secrets_are_in_the_secret_alone(plane):
    given = {"auth.token": "a-token-of-some-length", "hub.token": "hf_x1", "store.secretAccessKey": "s3-x2"}
    things = render(plane, "--set=store.accessKeyId=id-x3", *(f"--set={key}={value}" for key, value in given.items()))
    assert not any(value in json.dumps(things) for value in (*given.values(), "id-x3"))
    (secret,) = (thing for thing in things if thing["metadata"]["name"] == "rowsift-secrets")
    assert set(secret["data"]) == {"ROWSIFT_TOKEN", "HF_TOKEN", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}


def test_a_large_number_keeps_its_digits(plane, tmp_path):
    (values := tmp_path / "values.yaml").write_text("{env: {A: 1500000000, B: true, C: x}, limits: {jobs: 1000000}}")
    text = json.dumps(render(plane, "-f", values))
    for name, value in {"A": "1500000000", "B": "true", "C": "x"}.items():
        assert json.dumps({"name": name, "value": value}) in text
    assert '"ROWSIFT_MAX_JOBS": "1000000"' in text


def test_a_secret_with_an_empty_key_stops_the_installation(plane):
    namespace = plane.new_namespace()
    keys = ("--from-literal=AWS_ACCESS_KEY_ID=id", "--from-literal=AWS_SECRET_ACCESS_KEY=")
    plane.run("kubectl", "create", "secret", "generic", "s3", "-n", namespace, *keys)
    install = ("helm", "install", "rowsift", CHART, "-n", namespace, "--dry-run=server")
    refused = plane.run(*install, "--set=store.existingSecret=s3", check=False)
    assert "whose AWS_SECRET_ACCESS_KEY is missing or empty" in refused.stderr
    assert "put that address in gateway.tls.hosts" in plane.run(*install, "--set=store.existingSecret=later").stdout


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("services.scoring.gpu=2", "gpu"),
        ("store.url=/data", "/store/url"),
        ("auth.token=short", "/auth/token"),
        ("store.accessKeyId=id", "needs store.secretAccessKey"),
        ("services.training.runsIn=scoring,services.scoring.runsIn=evaluation", "has no Deployment of its own"),
    ],
)
def test_bad_values_are_named(plane, value, message):
    done = render(plane, f"--set={value}", check=False)
    assert done.returncode == 1
    assert message in done.stderr
