"""Trains tiny models in two processes that talk over loopback, and saves what `test_processes.py` checks.

It is one program for all those tests, which imports the libraries once and then forks.
"""

import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from rowsift_services.modeling.memory.plans import MemorySettings
from rowsift_services.modeling.objectives import CROSS_ENTROPY
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.runtime.failures import Interrupted
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.jobs.memory_retries import MemoryRetries
from rowsift_services.runtime.store.store import Store
from rowsift_services.training import log_probs, loop, networks
from rowsift_services.training.checkpoints import Checkpointer
from rowsift_services.training.process_group import join_process_group
from rowsift_services.training.settings import Settings
from rowsift_services.training.sharding import gather_full
from tests.services.training.runs import Handler, fail_once, random_rows

ROWS = random_rows([2, 9, 5, 12, 3])
EXPERTS = Settings(lora_modules="all-linear,experts", lora_rank=2, batch_size=5, clip=0)
FULL = Settings(tuning="full", batch_size=5, epochs=3, clip=0, learning_rate=0.01)


def trainer(base, settings, precision, group=None, rows=ROWS):
    network = networks.prepare(base, None, settings, LoadSpec(precision))
    return loop.LanguageModelTrainer(
        network, rows, settings, CROSS_ENTROPY, bfloat16=precision == "bfloat16", group=group
    )


def whole_state(run):
    return {name: gather_full(tensor).clone() for name, tensor in run.state().items()}


def stored_job(folder):
    return Job.declare(Store(folder / "store"), "test", {}, {}, "")


def adapt_experts(folder, group):
    """Take a step with checkpointing, in which the second process alone runs out of memory."""
    run = trainer(folder / "experts", EXPERTS, "float32", group)
    memory = MemoryRetries(lambda _: None)
    memory.plan_once(lambda: MemorySettings(batch_tokens=128, checkpointing=True))
    memory.apply_to(run.model)
    run.run_that_fits = memory.run
    if group.rank == 1:
        fail_once(run)
    run.step()
    return {"state": whole_state(run), "batch_tokens": run.model.batch_tokens}


def sum_unused_gradients(_folder, group):
    both, second_only, neither = parameters = [torch.nn.Parameter(torch.zeros(2)) for _ in range(3)]
    both.grad = torch.full((2,), 1.0 + group.rank)
    second_only.grad = torch.full((2,), 5.0) if group.rank else None
    group.sum_gradients(parameters)
    return both.grad.tolist(), second_only.grad.tolist(), neither.grad


def shard_and_resume(folder, group):
    """Take a step with chunks of logits, checkpointing and unequal numbers of passes. Then drain, and resume."""
    log_probs._CPU_WHOLE_LOGITS, log_probs._MIN_CHUNK_POSITIONS = 0, 1

    def start():
        run = trainer(folder / "capped", FULL, "float64", group)
        run.model.batch_tokens, run.model.checkpointing = 4, True
        handler = Handler(stored_job(folder), 1)
        handler.scratch_name = "shared"
        return run, handler, Checkpointer(handler, group)

    first, handler, checkpointer = start()
    handler.draining = group.rank == 1
    with suppress(Interrupted):
        checkpointer.train(first, first.steps)
    drained = whole_state(first)
    resumed, _, checkpointer = start()
    resumed.restore(checkpointer.load())
    for run in (first, resumed, first, resumed):
        run.step()
    return {"drained": drained, "unstopped": whole_state(first), "resumed": whole_state(resumed)}


def shard_in_bfloat16(folder, group):
    """Take a step, and measure what autograd holds as the backward pass starts. The rows are too short to count."""
    network = networks.prepare(folder / "deep", None, FULL, LoadSpec("bfloat16"), for_sharding=True)
    loaded_types = {str(parameter.dtype) for parameter in network.parameters()}
    run = loop.LanguageModelTrainer(network, random_rows([2, 3]), FULL, CROSS_ENTROPY, bfloat16=True, group=group)
    storages, held_bytes = set(), []

    def pack(tensor):
        storages.add(tensor.untyped_storage())
        return tensor

    def unpack(tensor):
        if not held_bytes:
            held_bytes.append(sum(storage.nbytes() for storage in storages))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        run.step()
    bytes_per_weight = held_bytes[0] / network.num_parameters()
    return {"loaded_types": loaded_types, "bytes_per_weight": bytes_per_weight, "state": whole_state(run)}


def work(folder, rank):
    os.environ |= {"TORCHELASTIC_RUN_ID": "test", "RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with join_process_group(str(folder / "rendezvous")) as group:
        scenarios = (adapt_experts, sum_unused_gradients, shard_and_resume, shard_in_bfloat16)
        torch.save({scenario.__name__: scenario(folder, group) for scenario in scenarios}, folder / f"{rank}.pt")
        group.barrier()


if __name__ == "__main__":
    shared_folder = Path(sys.argv[1])
    # The store's threads would not survive a fork, so this process must not use it.
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=work, args=(shared_folder, rank)) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))
