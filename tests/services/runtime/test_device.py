"""What a process asks of torch for its GPU's memory. The GPU is a stand-in, which records the cap."""

from types import SimpleNamespace

import pytest
import torch

from rowsift._shared.sizes import CUDA_CONTEXT_BYTES
from rowsift_services.fitting import devices
from rowsift_services.runtime import device
from rowsift_services.runtime.jobs.handler import JobHandler, Spec
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers import worker
from rowsift_services.training.sage import colocation
from rowsift_services.training.sage import train_variant_model_job as sage_job

GB = 10**9
TOTAL = 80 * GB


class Handler(JobHandler[Spec]):
    kind = "stand-in"
    spec_type = Spec
    uses_device = True


def start(folder, handler_type=Handler, spec=None, **execution):
    job = Job.declare(Store(folder), handler_type.kind, spec or {}, {}, "")
    job.begin_attempt(1, "none", execution)
    return handler_type(job, 1)


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(allowed=TOTAL, reserved=0)

    def set_share(share):
        gpu.allowed = round(share * TOTAL)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (TOTAL - CUDA_CONTEXT_BYTES - gpu.reserved, TOTAL))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: gpu.reserved)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", set_share)
    monkeypatch.setattr(devices, "_gpu_bytes", lambda: TOTAL)
    monkeypatch.setattr(device, "_uses_cuda", lambda: True)
    for name, value in {"_memory_cap": None, "_verifier_bytes": 0, "_warm_models": {}}.items():
        monkeypatch.setattr(device, name, value)
    return gpu


def test_a_cap_ends_with_its_shard(gpu, tmp_path):
    handler = start(tmp_path, device_memory=8 * GB)
    handler.run_shard = lambda *_: str(gpu.allowed).encode()
    worker.run_shard(handler, 0, 0, lambda _: None)
    assert int(handler.store.read(handler.shard_key(0, 0))) == 8 * GB - CUDA_CONTEXT_BYTES
    assert gpu.allowed == TOTAL


def test_the_verifier_s_memory_is_neither_free_nor_under_a_cap(gpu):
    gpu.reserved = 16 * GB
    assert devices.for_running_job(None).taken_bytes == 0
    device.note_verifier(16 * GB)
    assert devices.for_running_job(None).taken_bytes == 16 * GB
    device.limit_memory(24 * GB)
    assert gpu.allowed == 40 * GB - CUDA_CONTEXT_BYTES


def test_another_job_s_model_is_gone_before_a_job_plans(gpu, tmp_path):
    def plan():
        raise LookupError(len(device._warm_models))

    device.warm_model("vLLM", object)
    with pytest.raises(LookupError, match=r"^0$"):
        start(tmp_path).warm_model("model", print, "float32", plan)


def test_colocated_vllm_is_not_held_to_the_trainer_s_part(gpu, tmp_path, monkeypatch):
    planned_caps = []

    def plan(memory, *_):
        planned_caps.append(memory._cap)
        device.limit_memory(memory._cap)
        return SimpleNamespace(apply_to=lambda _: None)

    monkeypatch.setattr(sage_job.JobMemory, "settings", plan)
    monkeypatch.setattr(colocation, "vllm_bytes", lambda *_: 24 * GB)
    ids = {"data": f"dataset-{64 * 'a'}", "model": f"model-{64 * 'a'}"}
    handler = start(tmp_path, sage_job.TrainVariantModel, {"stage": "grpo", "settings": {"colocate": True}, **ids})
    handler.input_artifact = lambda *_: None
    trainer = SimpleNamespace(is_memory_limited=True)
    handler._plan_memory(trainer, None, "bfloat16", 2000)
    assert (planned_caps, trainer.vllm_share, gpu.allowed) == ([56 * GB], 0.3, TOTAL)
