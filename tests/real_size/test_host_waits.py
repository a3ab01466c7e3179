"""No hot loop makes the host wait for a GPU: a job with many batches waits as often as a job with one."""

from dataclasses import replace

import pytest

from benchmarks import random_models, shapes
from benchmarks.counting.counter import counting
from benchmarks.model_jobs import JOBS, PlannedJob, read_fusion_features
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.memory.planner import Planner
from rowsift_services.modeling.memory.plans import DeviceMemory
from rowsift_services.training import networks
from rowsift_services.training.settings import Settings

ROWS = random_models.conversations(8, 256)


def evaluation(job):
    model = job.load_model()
    return model, lambda: model.likelihoods(job.encode(ROWS))


def hidden_states(job):
    model = job.load_model()
    return model, lambda: model.hidden_states(job.encode(ROWS))


def grad_sim(job):
    model = job.load_model()
    gradients = Gradients.for_model(model, "all")
    assert gradients.slow_parameters == []
    rows = job.encode(ROWS)
    return model, lambda: gradients.dots(rows, gradients.weighted_sums(rows, [[1.0] * len(rows)], unit=True), unit=True)


def fusion(job):
    model = job.load_model()
    return model, lambda: read_fusion_features(job, model, ROWS)


def training(job):
    settings = Settings(epochs=3)
    trainer = job.make_trainer(networks.prepare(job.folder, None, settings, job.load_spec), job.encode(ROWS), settings)
    return trainer.model, trainer.step


@pytest.mark.parametrize("prepare", [evaluation, hidden_states, grad_sim, fusion, training])
@pytest.mark.parametrize("shape", [shapes.llama_8b, shapes.qwen_30b_a3b])
def test_more_batches_bring_no_more_waits(tmp_path, shape, prepare):
    config = shape()
    config.num_hidden_layers = 1
    folder = random_models.save_without_weights(tmp_path, config)
    workload = replace(JOBS["fusion"][0], precision="bfloat16")
    plan = Planner(folder, None, DeviceMemory(80 * 10**9, is_gpu=True)).plan(workload)

    waits = []
    with counting() as counter:
        model, run = prepare(PlannedJob(folder, plan, device="meta"))
        # The first run also probes the model.
        for model.batch_tokens in (4096, 4096, 128):
            counter.waits.clear()
            run()
            waits.append(dict(counter.waits))

    _, in_one_batch, in_many_batches = waits
    assert in_one_batch, "the results must be read"
    assert in_many_batches == in_one_batch
