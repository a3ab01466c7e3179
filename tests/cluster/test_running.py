"""A team's commands through nginx, on MinIO, with workers as Indexed Jobs."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from unittest import mock

import pytest
import safetensors.torch
import torch

import rowsift
from rowsift._shared.wire import SERVICES
from rowsift.errors import AccessError, CancelledError, InputError, NoRoomError, PreconditionError
from tests import questions, s3, support
from tests.cluster.plane import GPUS_PER_NODE
from tests.cluster.release import HUB_TOKEN


def workers(release):
    return [pod for pod in list(release.kubelet.pods.values()) if pod.component == "worker"]


def gone(release):
    return support.wait_until(lambda: not release.jobs() and not release.kubelet.running("worker"), 30, pause=0.2)


def test_the_doctor_reaches_every_service(release):
    done = release.run("doctor", "--json")
    findings = json.loads(done.stdout)["findings"]
    assert done.returncode == 0, findings
    assert {finding["service"] for finding in findings} == set(SERVICES)
    assert {finding["text"] for finding in findings if finding["name"] == "workers"} == {"Kubernetes Jobs"}
    assert {finding["level"] for finding in findings} == {"ok"}


def test_the_gateway_needs_the_token_and_a_trusted_certificate(release):
    target = release.environment["ROWSIFT_TARGET"]
    with rowsift.connect(target) as client, pytest.raises(InputError, match="ROWSIFT_TLS_CA_FILE"):
        client.methods()
    with mock.patch.dict(os.environ, release.environment), rowsift.connect(token="wrong") as client:
        with pytest.raises(AccessError):
            client.methods()
        assert {finding["name"] for finding in client.doctor()["findings"]} == {"token"}


@pytest.mark.parametrize("method", ["bm25", pytest.param("grad-sim", marks=pytest.mark.long)])
def test_scores_from_four_pods_equal_those_from_one(release, team, model, method):
    pool, before = support.pairs(400), len(workers(release))
    alone = team.score(pool, pool[:4], method=method, model=model)
    assert len(workers(release)) == before
    four = team.score(pool, pool[:4], method=method, model=model, workers=4, fresh=True)
    assert four.id == alone.id
    assert [row["row"] for row in four.records() if row["score"] is not None] == list(range(400))
    last = workers(release)[-4:]
    assert {pod.meta["annotations"]["batch.kubernetes.io/job-completion-index"] for pod in last} == set("0123")
    asked = {pod.spec["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for pod in last}
    assert asked == {None if method == "bm25" else "1"}
    assert gone(release)


@pytest.mark.long
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_two_gpus_train_as_one_does(release, team, model, tmp_path, tuning, record_property):
    settings = {"tuning": tuning, "learning_rate": 1e-3, "precision": "float32", "fresh": True}
    for count in (1, 2):
        team.train(support.pairs(100), model, workers=count, output=tmp_path / str(count), **settings)
        assert workers(release)[-1].spec["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == str(count)
    alone, two = (safetensors.torch.load_file(next((tmp_path / name).glob("*.safetensors"))) for name in "12")
    record_property("largest difference", max(float((alone[name] - two[name]).abs().max()) for name in alone))
    torch.testing.assert_close(two, alone, atol=1e-4, rtol=0)


@pytest.mark.long
def test_curate_gives_what_it_gives_on_a_laptop(release, cli, model, tmp_path):
    pool, wanted, test = (support.SAMPLE / f"{name}.jsonl" for name in ("pool", "references", "benchmark"))
    command = ["curate", pool, "--reference", wanted, "--benchmark", test, "--model", model, "--draws", 2, "--json"]
    there, here = release.run(*command, "-o", tmp_path / "there"), cli(*command, "-o", "here")
    assert there.returncode == here.returncode == 0, there.stderr
    assert (tmp_path / "there/selected.jsonl").read_bytes() == (tmp_path / "here/selected.jsonl").read_bytes()
    arms = [[(arm["name"], arm["value"]) for arm in json.loads(done.stdout)["arms"]] for done in (there, here)]
    assert len(arms[0]) == 5
    assert arms[0] == arms[1]


def wait_for_run(release, name):
    """Returns the condition in which a printed Job ends and its number of failed pods, and deletes the Job."""
    path = f"/apis/batch/v1/namespaces/{release.namespace}/jobs/{name}"

    def ending():
        conditions = release.plane.api("GET", path)["status"].get("conditions", [])
        return next((condition for condition in conditions if condition["type"] in ("Complete", "Failed")), None)

    condition = support.wait_until(ending, 600, pause=0.3)
    failed_pods = release.plane.api("GET", path)["status"].get("failed", 0)
    release.plane.api("DELETE", f"{path}?propagationPolicy=Background")
    return condition, failed_pods


def test_curate_outlives_its_client_and_trains_two_arms_at_once(release, team, model, tmp_path):
    files = tmp_path / "files"
    shutil.copytree(model, files / "tiny")
    pool = support.write_jsonl(files / "pool.jsonl", support.pairs(24))
    wanted = support.write_jsonl(files / "wanted.jsonl", support.pairs(2, seed=1))
    test = support.write_jsonl(files / "test.jsonl", support.sample("benchmark")[:6])
    command = ["curate", pool, "--reference", wanted, "--benchmark", test, "--model", files / "tiny"]
    command += ["--method", "bm25", "--keep", 4, "--draws", 2, "--workers", 2]
    with release.started(*command, "-o", tmp_path / "out", "--print-job") as client:
        manifest = "".join(takewhile(lambda line: line != "}\n", client.stdout)) + "}"
        client.kill()
    assert release.environment["ROWSIFT_TOKEN"] not in manifest
    files.rename(tmp_path / "away")
    release.create(manifest)

    def arms_in_training():
        """Each arm is a job of its own, whose pods carry the start of its id."""
        running = {pod.meta["labels"]["rowsift/job"] for pod in release.kubelet.running("worker")}
        return running & {job["id"][:32] for job in team.jobs(limit=10) if job["kind"] == "train"}

    support.wait_until(lambda: len(arms_in_training()) == 2, 600, pause=0.5)
    # The Job's own client dies too, and Kubernetes starts another.
    release.kubelet.running("run")[0].kill()
    condition, failed_pods = wait_for_run(release, json.loads(manifest)["metadata"]["name"])
    assert (condition["type"], failed_pods) == ("Complete", 1), release.kubelet.logs()

    last_job = team.jobs(limit=1)
    collected = support.run_json("run", tmp_path / "out", env=release.environment)
    assert team.jobs(limit=1) == last_job
    (tmp_path / "away").rename(files)
    uninterrupted = support.run_json(*command, "-o", tmp_path / "whole", env=release.environment)
    assert collected == uninterrupted | {"output": str(tmp_path / "out")}
    assert (tmp_path / "out/selected.jsonl").read_bytes() == (tmp_path / "whole/selected.jsonl").read_bytes()
    assert gone(release)


def test_a_printed_job_is_not_retried_after_a_mistake(release, team):
    manifest = team.curate(support.pairs(4), method="random", keep=2, train=False, print_job=True)["manifest"]
    manifest["spec"]["template"]["spec"]["containers"][0]["args"] = ["recipe-000000"]
    release.create(json.dumps(manifest))
    condition, failed_pods = wait_for_run(release, manifest["metadata"]["name"])
    assert (condition["reason"], failed_pods) == ("PodFailurePolicy", 1)
    assert any("The store has no artifact 'recipe-000000'" in log for log in release.kubelet.logs().values())
    assert gone(release)


@pytest.mark.long
def test_augment_asks_the_verifier_in_its_own_pod(release, sage, tmp_path):
    items = support.write_jsonl(tmp_path / "items.jsonl", questions.records(questions.originals()))
    done = release.run(
        "augment", items, "--model", sage.folder, "--quota", 3, "--threshold", 0, "-o", tmp_path / "out.jsonl"
    )
    assert done.returncode == 0, done.stderr
    assert len(support.read_jsonl(tmp_path / "out.jsonl")) == 7 * 3
    (verifier,) = release.kubelet.running("variantqual")
    counted = support.get(f"http://{verifier.ip}:9340/metrics").text
    assert 'rowsift_calls_total{code="OK",method="/rowsift.v1.VariantQualService/Verify"}' in counted


def test_an_unschedulable_pod_is_explained_and_cancelling_deletes_its_job(release, team, model):
    with ThreadPoolExecutor() as threads:
        training = threads.submit(team.train, support.pairs(8), model, workers=GPUS_PER_NODE + 1)
        support.wait_until(release.jobs, pause=0.2)
        job = support.wait_until(lambda: (latest := team.jobs(limit=1)[0])["progress"]["note"] and latest, pause=0.2)
        assert job["progress"]["note"].startswith("No node has room for a worker: 0/3 nodes are available")
        assert "Insufficient nvidia.com/gpu" in job["progress"]["note"]
        assert team.cancel(job["id"])["state"] == "cancelled"
        assert isinstance(training.exception(), CancelledError)
    assert release.jobs() == []


@pytest.mark.long
def test_an_evicted_pod_is_explained_and_replaced(release, team, caplog):
    pool = support.pairs(400, seed=3)
    with ThreadPoolExecutor() as threads:
        scoring = threads.submit(team.score, pool, pool[:4], method="bm25", workers=2)
        support.wait_until(lambda: release.kubelet.running("worker"))[0].evict()
        assert scoring.result().id == team.score(pool, pool[:4], method="bm25", fresh=True).id
    assert "A worker was evicted: The node was low on resource: ephemeral-storage." in caplog.text


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"image": "rowsift:typo"}, PreconditionError, "cannot pull its image, rowsift:typo"),
        ({"resources": {"limits": {"memory": "200Mi"}}}, NoRoomError, "ran out of memory: its limit is 200 MiB"),
        ({"resources": {"limits": {"memory": "9Ti"}}}, NoRoomError, "No node has room.*Insufficient memory"),
        ({"securityContext": {"runAsUser": 0}}, PreconditionError, "does not start the workers.*PodSecurity"),
        ({"securityContext": {"privileged": True}}, PreconditionError, "refuses a request for workers.*privileged"),
    ],
)
def test_a_pod_that_cannot_work_fails_the_job_in_words(release, team, model, change, error, message):
    path = f"/apis/apps/v1/namespaces/{release.namespace}/deployments/rowsift-training"
    variables = release.plane.api("GET", path)["spec"]["template"]["spec"]["containers"][0]["env"]
    (original,) = (variable["value"] for variable in variables if variable["name"] == "ROWSIFT_WORKER_POD")

    def set_variables(template, seconds):
        values = [
            {"name": "ROWSIFT_WORKER_POD", "value": template},
            {"name": "ROWSIFT_PENDING_SECONDS", "value": seconds},
        ]
        release.plane.api(
            "PATCH", path, {"spec": {"template": {"spec": {"containers": [{"name": "rowsift", "env": values}]}}}}
        )
        release.settle()

    pod = json.loads(original)
    pod["spec"]["containers"][0] |= change
    set_variables(json.dumps(pod), "3")
    try:
        with pytest.raises(error, match=message):
            team.train(support.pairs(8), model)
        assert gone(release)
    finally:
        set_variables(original, "3600")


def test_logs_are_json_with_job_ids_and_no_secrets(release, team):
    team.score(support.pairs(3), method="random", fresh=True)
    logs = release.kubelet.logs()
    scoring = [json.loads(line) for name in logs if "scoring" in name for line in logs[name].splitlines()]
    assert "Attempt 1 ends: succeeded." in [
        line["message"] for line in scoring if line.get("job") == team.jobs()[0]["id"]
    ]
    for secret in (release.environment["ROWSIFT_TOKEN"], s3.SECRET, HUB_TOKEN):
        assert secret not in json.dumps(logs)


@pytest.mark.long
def test_a_worker_on_a_dead_node_is_replaced(release, team, caplog):
    pool = support.pairs(400, seed=4)
    with ThreadPoolExecutor() as threads:
        scoring = threads.submit(team.score, pool, pool[:4], method="bm25", workers=2)
        pod = support.wait_until(lambda: release.kubelet.running("worker"))[0]
        pod.fall_silent()
        release.plane.api("DELETE", f"{release.kubelet.api}/pods/{pod.meta['name']}?gracePeriodSeconds=1")
        assert scoring.result().id == team.score(pool, pool[:4], method="bm25", fresh=True).id
    assert "A worker's node has stopped answering" in caplog.text
    release.plane.api("DELETE", f"{release.kubelet.api}/pods/{pod.meta['name']}?gracePeriodSeconds=0")
