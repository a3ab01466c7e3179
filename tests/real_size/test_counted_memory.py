"""Rowsift's own code, counted with its defaults and rows of 2,048 tokens, fits the GPUs that people have."""

import functools

import pytest
import torch
import transformers

from benchmarks import random_models
from benchmarks.counting.counter import MemoryCounter
from benchmarks.counting.jobs import count_job
from benchmarks.model_jobs import COMMANDS
from benchmarks.shapes import SHAPES

# One process takes them all, since the commands share their jobs' counts.
pytestmark = pytest.mark.xdist_group("counted memory")


@pytest.fixture(scope="module")
def count(tmp_path_factory):
    @functools.cache
    def folder(model):
        return random_models.save_without_weights(tmp_path_factory.mktemp("shape"), SHAPES[model]())

    return functools.cache(lambda model, *arguments: count_job(folder(model), *arguments))


@pytest.mark.parametrize(
    ("model", "gigabytes", "quantization", "command"),
    [
        *(("Llama-3.1-8B", 80, None, command) for command in ("curate", "clean", "trace", "eval")),
        *(("Llama-3.1-8B", 24, "nf4", command) for command in ("curate", "clean")),
        *(("Qwen2.5-14B", 80, None, command) for command in ("train", "score", "clean", "eval")),
        *(pytest.param("Qwen3-30B-A3B", 80, None, command, marks=pytest.mark.long) for command in ("curate", "clean")),
    ],
)
def test_a_default_command_fits_with_a_tenth_to_spare(count, model, gigabytes, quantization, command):
    for job_name in COMMANDS[command]:
        job = count(model, job_name, gigabytes * 10**9, quantization)
        assert job.peak_bytes <= 0.9 * gigabytes * 1e9, f"{job_name} peaks at {job.peak_place}"
        assert job.plan.peak_bytes == pytest.approx(job.peak_bytes, rel=0.15), job_name
        assert getattr(job.plan.workload, "parameters", "all") in ("all", "all-linear"), "no parameter is left out"


@pytest.mark.parametrize(
    ("model", "billions"),
    [("Llama-3.2-1B", 1.24), ("Llama-3.1-8B", 8.03), ("Qwen2.5-14B", 14.77), ("Qwen3-30B-A3B", 30.53)],
)
def test_a_shape_has_the_published_number_of_parameters(model, billions):
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(SHAPES[model]())
    assert round(network.num_parameters() / 1e9, 2) == billions


def test_the_meta_device_counts_what_the_allocator_of_a_cpu_holds():
    def train(device):
        layers = [torch.nn.Linear(256, 256, device=device) if number % 2 else torch.nn.GELU() for number in range(8)]
        network = torch.nn.Sequential(*layers)
        for _ in range(2):
            network(torch.ones(3, 100, 256, device=device)).log_softmax(-1).sum().backward()

    with MemoryCounter() as counter:
        train("meta")
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profiler:
        train("cpu")

    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    assert counter.peak_bytes == pytest.approx(int(changes.cumsum(0).max()), rel=0.01)
