"""What `sage train` asks of TRL and of a host's GPUs."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.shapes import SHAPES
from rowsift.errors import PreconditionError
from rowsift_services.runtime import allocation, device
from rowsift_services.runtime.jobs.job import Job
from rowsift_services.runtime.jobs.progress import ProgressRecorder
from rowsift_services.runtime.store.store import Store
from rowsift_services.runtime.workers import processes
from rowsift_services.runtime.workers.stages import StageRunner
from rowsift_services.training.sage import colocation, examples
from rowsift_services.training.sage.train_variant_model_job import TrainVariantModel
from rowsift_services.training.sage.trainers import StageTrainer
from rowsift_services.variants import catalog, prompts
from tests import questions
from tests.services.training.test_sage import accepting, grpo_prompt, start, weights

GB = 10**9


def test_a_stage_sees_one_gpu_of_a_hosts_several(tmp_path, monkeypatch):
    """TRL's trainers refuse to run in a process that sees more."""

    class Started(Exception):
        pass

    def start_worker(_arguments, environment):
        raise Started(environment["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(allocation, "_DRIVER_FILES", [tmp_path])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(device, "_pool", None)
    monkeypatch.setattr(processes, "_FreshProcess", start_worker)
    spec = {"stage": "verifier", "data": f"dataset-{64 * 'a'}", "model": f"model-{64 * 'a'}"}
    job = Job.declare(Store(tmp_path), TrainVariantModel.kind, spec, {}, "")
    job.begin_attempt(1, "none", {"workers": 3})
    with pytest.raises(Started, match=r"^5$"):
        StageRunner(TrainVariantModel(job, 1), 0, ProgressRecorder(job, 1)).run()


def test_vllm_is_given_its_share_and_a_length_that_holds_every_sample(instruction_model, tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(StageTrainer, "_run_trl", lambda *_, **arguments: given.update(arguments))
    run, network, tokenizer = start(instruction_model, tmp_path, batch_size=2, samples=4, colocate=True)
    network.config.max_position_embeddings = 131072
    run.vllm_share, run.is_memory_limited = 0.4, True
    run.train_grpo([grpo_prompt("causal"), grpo_prompt("ordering")], prompts.ModelCard(()), accepting)

    config = given["args"]
    encode = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    longest = max(len(encode(row["prompt"])) for row in given["train_dataset"]) + config.max_completion_length
    assert longest <= config.vllm_max_model_length < longest + 64
    assert config.vllm_gpu_memory_utilization == 0.4
    assert config.per_device_train_batch_size * longest <= max(longest, run.batch_tokens)


def test_vllms_share_holds_llama_and_its_samples_and_leaves_room_to_train():
    with torch.device("meta"):
        llama = AutoModelForCausalLM.from_config(SHAPES["Llama-3.1-8B"](), dtype=torch.bfloat16)
        network = get_peft_model(llama, LoraConfig(target_modules=["q_proj"]))
    # Llama's weights take 16.1 GB, and a token's keys and values 128 KiB.
    sample_bytes = 2000 * 128 * 1024
    assert 17 * GB + 64 * sample_bytes < colocation.vllm_bytes(network, 64, 2000, 80 * GB) < 40 * GB
    assert 17 * GB + sample_bytes < colocation.vllm_bytes(network, 64, 2000, 40 * GB) < 40 * GB - 18 * GB
    with pytest.raises(PreconditionError, match=r"second copy of the model.*grpo.colocate=false"):
        colocation.vllm_bytes(network, 64, 2000, 24 * GB)


@pytest.mark.parametrize("stage", ["sft", "grpo"])
def test_checkpointing_runs_each_block_again_and_gives_the_same_weights(
    instruction_model, tmp_path, stage, monkeypatch
):
    monkeypatch.setattr(prompts, "token_limit", lambda *_: 4)
    monkeypatch.setattr("rowsift_services.training.sage.reward.rewards", lambda *_: [0.0, 1.0])

    def train(checkpointing):
        run, network, tokenizer = start(instruction_model, tmp_path, batch_size=1, samples=2)
        run.checkpointing = checkpointing
        calls = []
        network.get_base_model().model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        if stage == "grpo":
            run.train_grpo([grpo_prompt("causal")], prompts.ModelCard(catalog.SAGE_TYPES), accepting)
        else:
            run.train_sft([examples.make_generator_example(questions.variants(1)[0], tokenizer)])
        return weights(run), len(calls)

    (plain, plain_calls), (checkpointed, calls) = train(False), train(True)
    assert calls == plain_calls + 1
    torch.testing.assert_close(checkpointed, plain)
