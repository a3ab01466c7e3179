"""The chart's defaults with real vLLM as the sidecar. `make test-vllm` runs this."""

import os
import shlex
from collections import Counter
from pathlib import Path

import pytest

from rowsift_services.variantgen import sidecar_probe
from rowsift_services.variants import catalog
from tests import questions, support
from tests.cluster.release import Release

pytestmark = pytest.mark.vllm

# Read before the fixtures clear the environment.
PROGRAM, ARGUMENTS = (os.environ.get(name, "") for name in ("ROWSIFT_VLLM", "ROWSIFT_VLLM_ARGS"))
SETTINGS = {name: value for name, value in os.environ.items() if name.startswith(("VLLM_CPU_", "GLOO_"))}
# The folder that stands in for a pod's /tmp has too long a path for a socket.
SHORT_PATHS = {"VLLM_RPC_BASE_PATH": "."}


def test_the_sidecar_loads_an_adapter_from_the_cache(
    plane, minio, client, sage, instruction_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(PROGRAM).parent}")
    base = client._start_run().read_model(instruction_model).id
    flags = [f"--served-model-name={base}", "--dtype=float32", "--max-model-len=1024", *shlex.split(ARGUMENTS)]
    sidecar = {"model": str(instruction_model), "args": flags}
    (tmp_path / "pods").mkdir()
    with (
        Release(plane, minio, tmp_path / "pods").installed(env=SETTINGS | SHORT_PATHS, vllm=sidecar) as release,
        release.connect() as team,
    ):
        built = team.augment(questions.records(questions.originals()), model=sage.folder, quota=3, threshold=0)
        assert Counter(variant["type"] for variant in built.records()) == dict.fromkeys(catalog.SAGE_TYPES, 3)
        assert built.summary["backend"] == "vllm"
        (pod,) = release.kubelet.running("variantgen")
        served = support.get(f"http://{pod.ip}:8000/v1/models").json()["data"]
        assert [served_model["id"] for served_model in served] == [base, built.spec["generator"]]
        for check in ("ready", "alive"):
            sidecar_probe.probe(check, f"http://{pod.ip}:8000/v1")
