"""Two real processes against plain autograd. `two_processes.py` says what they do."""

import os
import subprocess
import sys

import pytest
import torch

from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.training import networks
from rowsift_services.training.checkpoints import Checkpointer
from rowsift_services.training.process_group import ProcessGroup
from tests import support
from tests.services.training import two_processes
from tests.services.training.runs import Handler, assert_first_step_had, plain_gradients, random_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shared = tmp_path_factory.mktemp("processes")
    support.network("mixtral", num_local_experts=16).save_pretrained(shared / "experts")
    support.network("gemma2", vocab_size=901).save_pretrained(shared / "capped")
    deep = support.network(hidden_size=128, intermediate_size=512, num_hidden_layers=8, initializer_range=0.02)
    deep.bfloat16().save_pretrained(shared / "deep")
    two_processes.stored_job(shared).begin_attempt(1, "none", {})
    command = [sys.executable, "-m", two_processes.__name__, shared]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, cwd=support.ROOT, env=environment, check=True, timeout=240)
    return shared


def outcome(folder, scenario, rank=0):
    return torch.load(folder / f"{rank}.pt")[scenario.__name__]


def test_adapted_experts_get_autograds_gradient_though_one_process_ran_out_of_memory(folder):
    first, second = (outcome(folder, two_processes.adapt_experts, rank) for rank in range(2))
    assert (first["batch_tokens"], second["batch_tokens"]) == (128, 64)
    torch.testing.assert_close(first["state"], second["state"], atol=0, rtol=0)
    network = networks.prepare(folder / "experts", None, two_processes.EXPERTS, LoadSpec("float32"))
    assert_first_step_had(first["state"], plain_gradients(network, two_processes.ROWS), 1e-5)


def test_a_parameter_gets_a_gradient_only_if_some_process_used_it(folder):
    assert outcome(folder, two_processes.sum_unused_gradients) == ([3, 3], [5, 5], None)


def test_a_sharded_model_with_chunked_logits_and_checkpointing_gets_autograds_gradient(folder):
    gradients = plain_gradients(support.load_plainly(folder / "capped"), two_processes.ROWS)
    assert_first_step_had(outcome(folder, two_processes.shard_and_resume)["drained"], gradients, 1e-6)


def test_a_checkpoint_in_parts_resumes_to_the_same_bytes_and_in_one_process(folder):
    states = outcome(folder, two_processes.shard_and_resume)
    assert len(states["resumed"]["history"]) == 3
    torch.testing.assert_close(states["resumed"], states["unstopped"], atol=0, rtol=0)

    job = two_processes.stored_job(folder)
    assert sorted(job.store.names(job.key("work", "checkpoints"))) == ["1.shared.2/0", "1.shared.2/1"]
    alone = two_processes.trainer(folder / "capped", two_processes.FULL, "float64")
    alone.restore(Checkpointer(Handler(job, 1), ProcessGroup()).load())
    torch.testing.assert_close(alone.state(), states["drained"], atol=0, rtol=0)


def test_fsdp_keeps_no_whole_copy_in_bfloat16_or_float32_and_trains_in_float32(folder, record_property):
    found = outcome(folder, two_processes.shard_in_bfloat16)
    record_property("bytes_per_weight", found["bytes_per_weight"])
    assert found["bytes_per_weight"] < 0.3
    assert found["loaded_types"] == {"torch.bfloat16"}
    assert {tensor.dtype for name, tensor in found["state"].items() if name != "history"} == {torch.float32}
    gradients = plain_gradients(support.load_plainly(folder / "deep", dtype="float32"), random_rows([2, 3]))
    assert_first_step_had(found["state"], gradients, 0.05)
