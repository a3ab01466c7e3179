"""--device-memory in real jobs: what is resolved before a job is named, what is refused, and what a process holds."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import rowsift
from benchmarks import memory
from rowsift._shared.wire import MOMENTS_FILE
from rowsift.errors import PreconditionError
from rowsift_services.modeling.memory.planner import Planner
from rowsift_services.modeling.memory.plans import DeviceMemory
from rowsift_services.modeling.memory.workloads import GradientScoring
from rowsift_services.runtime.store import manifests
from rowsift_services.runtime.store.store import Store
from tests import support

# It is read before the tests are cut off from the user's files.
_HUB_CACHE = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface", "hub")
LENGTH = 16
POOL = [{"text": f"{number} " + "the parcel is late " * 10} for number in range(4)]
OPTIONS = {"max_length": LENGTH}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its weights, 6 MB in float32, are most of what its jobs need beside the process itself."""
    return support.save_model(tmp_path_factory.mktemp("wide"), intermediate_size=4096, num_hidden_layers=4)


def size_that_just_fits(model, workload):
    """Return the smallest cap under which the planner finds room for a workload on the pool."""
    device = DeviceMemory(1, is_gpu=False, is_capped=True)
    least = Planner(model, None, device).plan(replace(workload, longest_row=LENGTH, rows=2 * len(POOL)))
    return device.size_for(least.peak_bytes) + 1000


def test_a_cap_that_leaves_room_names_the_same_job(client, model):
    free = client.score(POOL, POOL, model, method="grad-sim", **OPTIONS)
    assert client.score(POOL, POOL, model, method="grad-sim", device_memory="4GB", **OPTIONS).id == free.id


def test_defaults_that_cannot_fit_are_resolved_into_the_job_and_said(client, wide_model, caplog):
    half = r"layers\.(1|3)\."
    cap = size_that_just_fits(wide_model, GradientScoring(precision="bfloat16", parameters=half))
    fitted = client.score(POOL, POOL, wide_model, method="grad-sim", device_memory=cap, **OPTIONS)
    assert (fitted.spec["precision"], fitted.spec["parameters"]) == ("bfloat16", half)
    assert "runs in bfloat16, because float32 would need" in caplog.text
    assert "use only 2 of 4 blocks" in caplog.text
    named = client.score(POOL, POOL, wide_model, method="grad-sim", precision="bfloat16", parameters=half, **OPTIONS)
    assert named.id == fitted.id


def test_a_trace_and_its_index_are_resolved_alike(client, wide_model):
    cap = size_that_just_fits(wide_model, GradientScoring(precision="bfloat16", scores_tokens=True))
    traced = client.trace(POOL, wide_model, "the parcel", " is late", device_memory=cap, top=1, **OPTIONS)
    assert traced.spec["precision"] == "bfloat16"


@pytest.mark.parametrize("command", ["score", "train", "eval"])
def test_a_job_that_cannot_fit_is_refused_before_it_starts(client, wide_model, command):
    calls = {
        "score": lambda **options: client.score(POOL, POOL, wide_model, method="grad-sim", **options),
        "train": lambda **options: client.train(POOL, wide_model, **options),
        "eval": lambda **options: client.eval(POOL, wide_model, **options),
    }
    with support.recording_jobs(client) as jobs, pytest.raises(PreconditionError, match=r"limit of 0\.3 GB\. Run it w"):
        calls[command](device_memory="300MB")
    assert all(kind.startswith("import") for kind in jobs)


@pytest.mark.long
def test_smollm2_trains_on_long_rows_within_a_cap_to_the_same_gradients(tmp_path):
    snapshots = sorted(_HUB_CACHE.glob("models--HuggingFaceTB--SmolLM2-135M/snapshots/*/model.safetensors"))
    if not snapshots:
        pytest.skip("HuggingFaceTB/SmolLM2-135M is not in the hub's cache")
    text = " ".join(row["text"] for row in support.read_jsonl(support.real_data("web/c4_sample.jsonl"))[:60])
    rows = [{"text": text[:20_000]}, {"text": text[20_000:40_000]}]

    def train(name, **options):
        """Return Adam's moments after two steps, which are means of the gradients, and the largest process's peak."""
        with memory.LargestPeak() as peak, rowsift.connect(store=tmp_path / name) as client:
            trained = client.train(rows, snapshots[0].parent, epochs=1, batch_size=1, **options)
        assert (trained.summary["tokens"], trained.summary["precision"]) == (2 * 2048, "float32")
        moments_file = manifests.load(Store(tmp_path / name), trained.id).path(MOMENTS_FILE)
        return safetensors.numpy.load_file(moments_file), peak.bytes

    capped_moments, capped_peak = train("capped", device_memory="2.5GB")
    free_moments, free_peak = train("free")
    difference = max(
        np.abs(capped_moments[name] - value).max() / np.abs(value).max() for name, value in free_moments.items()
    )
    print(f"Peaks: {capped_peak:,} and {free_peak:,} bytes. Largest relative difference: {difference:.1e}.")
    assert capped_peak < 2.5e9 < free_peak
    assert difference < 1e-4
