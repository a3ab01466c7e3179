"""The memory planner: what it measures of a model, what it chooses, and what it tells the user to change."""

import shlex
from dataclasses import replace

import peft
import pytest
import torch
import transformers

from benchmarks import shapes
from rowsift.errors import PreconditionError
from rowsift_services.modeling.library_internals import transformer_blocks
from rowsift_services.modeling.loading.weights import load_causal_lm
from rowsift_services.modeling.memory import activations
from rowsift_services.modeling.memory.footprint import Footprint
from rowsift_services.modeling.memory.planner import Planner
from rowsift_services.modeling.memory.plans import MIN_GRADIENT_BYTES, DeviceMemory, MemorySettings
from rowsift_services.modeling.memory.workloads import GradientScoring, Inference, Training
from rowsift_services.modeling.settings import LoadSpec
from tests import support
from tests.architectures import catalog

GB = 10**9
DEFAULT_SCORING = GradientScoring(has_default_parameters=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder with nothing but the config of Llama-3.1-8B."""
    folder = tmp_path_factory.mktemp("llama-8b")
    shapes.llama_8b().save_pretrained(folder)
    return folder


def on_gpu(folder, gigabytes, **fields):
    return Planner(folder, None, DeviceMemory(gigabytes * GB, is_gpu=True, **fields))


def saved_by_autograd(network, length):
    """Return the bytes that autograd really keeps within a network's blocks, on the CPU."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    blocks = transformer_blocks(network)
    saved = {}
    running = []

    def pack(tensor):
        storage = tensor.untyped_storage()
        if running and storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    for block in blocks:
        block.register_forward_pre_hook(lambda *_: running.append(True))
        block.register_forward_hook(lambda *_: running.clear())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = network(input_ids=torch.randint(5, 900, (1, length)), use_cache=False)
    assert output.logits.requires_grad
    return sum(saved.values())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3-moe", "gpt-oss", "mamba2", "qwen3.5", "gemma4"])
def test_the_activations_are_those_that_autograd_keeps(architecture, tmp_path):
    folder = catalog.save(tmp_path, architecture)
    network = load_causal_lm(folder, None, LoadSpec("float32"))
    for parameter in network.parameters():
        parameter.requires_grad_(parameter.ndim > 1)
    blocks = Footprint(folder, None, None, is_classifier=False).blocks("float32", 128, "backward")
    assert 128 * sum(block.kept for block in blocks) == pytest.approx(saved_by_autograd(network, 128), rel=0.1)


def test_dropout_on_a_cpu_keeps_attention_s_matrices(tmp_path):
    folder = catalog.save(tmp_path, "gpt2", attn_pdrop=0.1, resid_pdrop=0.1)
    network = load_causal_lm(folder, None, LoadSpec("float32")).train()
    footprint = Footprint(folder, None, None, is_classifier=False)
    on_cpu, fused = (footprint.blocks("float32", 256, kind) for kind in ("training on a CPU", "training"))
    assert 256 * sum(block.kept for block in on_cpu) == pytest.approx(saved_by_autograd(network, 256), rel=0.1)
    assert on_cpu[0].kept > 2 * fused[0].kept


def test_the_cache_is_the_keys_and_values_of_each_layer(llama):
    blocks = Footprint.shared(llama, None, None, False).blocks("bfloat16", 2048, "caching")
    layers, key_heads, head_width = 32, 8, 128
    assert sum(block.kept for block in blocks) == layers * 2 * key_heads * head_width * 2


def test_a_model_that_cannot_run_without_values_gets_a_guess_of_the_right_size(llama):
    network = load_causal_lm(llama, None, LoadSpec("float32", device="meta"))
    measured = activations.measure_blocks(network, 128, "backward")
    network.model.layers[0].register_forward_pre_hook(lambda _, inputs: inputs[0].nonzero())
    guessed = activations.measure_blocks(network, 128, "backward")
    assert guessed != measured
    assert sum(block.kept for block in guessed) == pytest.approx(sum(block.kept for block in measured), rel=0.5)


def test_less_memory_gives_smaller_batches_and_then_checkpointing(llama):
    settings = [on_gpu(llama, size).plan(Training()).settings for size in (141, 80, 40, 24)]
    assert [setting.checkpointing for setting in settings] == [False, False, False, True]
    assert settings[0].batch_tokens > settings[1].batch_tokens > settings[2].batch_tokens


def test_a_little_less_free_memory_changes_nothing(llama):
    assert on_gpu(llama, 80, taken_bytes=GB).plan(Training()).settings == on_gpu(llama, 80).plan(Training()).settings


def test_dropout_keeps_its_batches_by_checkpointing(llama):
    settings = on_gpu(llama, 80).plan(Training(has_dropout=True)).settings
    assert (settings.batch_tokens, settings.checkpointing) == (16384, True)


def test_the_user_s_batch_size_stays(llama):
    plan = on_gpu(llama, 80).plan(Training(batch_tokens=12000))
    assert (plan.settings.batch_tokens, plan.settings.checkpointing, plan.fits) == (12000, True, True)


def test_defaults_give_way_only_as_far_as_they_must(llama):
    roomy, tight, tighter = (on_gpu(llama, size).resolve(DEFAULT_SCORING) for size in (141, 70, 40))
    assert (roomy.workload, roomy.notices) == (DEFAULT_SCORING, ())
    assert tight.workload == replace(DEFAULT_SCORING, precision="bfloat16")
    assert [notice.split(",")[0] for notice in tight.notices] == ["The model runs in bfloat16"]
    assert tighter.fits
    assert f"--parameters '{tighter.workload.parameters}'" in tighter.notices[1]
    assert "16 of 32 blocks (43% of the weights)" in tighter.notices[1]


def test_what_the_user_set_is_refused_and_not_changed(llama):
    planner = on_gpu(llama, 40)
    asked = GradientScoring(precision="float32", parameters="all")
    plan = planner.resolve(asked)
    assert plan.workload == asked
    with pytest.raises(PreconditionError, match=r"Scoring does not fit: .* of the GPU's 40 GB\. Give --"):
        planner.refuse_if_hopeless(plan, "Scoring")


@pytest.mark.parametrize(
    ("gigabytes", "workload", "first_remedy"),
    [
        (16, Training(), "--quantization nf4"),
        (80, Training(tuning="full"), "--tuning lora"),
        (16, Training(tuning="full"), "--tuning lora --quantization nf4"),
        (24, Inference(precision="float32"), "--precision bfloat16"),
        (24, Inference(longest_row=131072), "--max-length 32768"),
        (40, GradientScoring(), r"--parameters 'layers\.(1|3|5|7|9|11|13|15|17|19|21|23|25|27|29|31)\.'"),
    ],
)
def test_each_remedy_makes_the_job_fit(llama, gigabytes, workload, first_remedy):
    planner = on_gpu(llama, gigabytes)
    plan = planner.resolve(workload)
    assert not plan.fits
    remedies = planner.remedies(workload)
    assert first_remedy in [remedy.flags for remedy in remedies]
    fields = {"--max-length": "longest_row", "--workers": "processes"}
    for remedy in remedies:
        words = shlex.split(remedy.flags)
        changes = {
            fields.get(flag, flag[2:]): int(value) if value.isdigit() else value
            for flag, value in zip(words[::2], words[1::2], strict=True)
        }
        assert planner.resolve(replace(workload, **changes)).fits
    assert Planner(llama, None, DeviceMemory(planner.size_needed(plan), is_gpu=True)).resolve(workload).fits


def test_a_job_that_may_just_fit_is_tried_unless_a_cpu_s_cap_forbids_it(llama):
    workload = Inference(precision="bfloat16", longest_row=32768)
    for device, is_refused in ((DeviceMemory(1, is_gpu=True), False), (DeviceMemory(1, False, is_capped=True), True)):
        least_bytes = Planner(llama, None, device).plan(workload).peak_bytes
        plan = Planner(llama, None, replace(device, total_bytes=int(0.99 * least_bytes))).plan(workload)
        assert (plan.fits, plan.is_hopeless) == (False, is_refused)
    # The weights alone take 16.06 GB.
    assert on_gpu(llama, 16).plan(Inference()).is_hopeless


def test_references_go_in_as_few_even_blocks_as_fit(llama):
    # One column takes 0.87 GB, and the weights 16 GB.
    workload = GradientScoring(precision="bfloat16", parameters=r"layers\.3\.", columns=100)
    assert [on_gpu(llama, size).plan(workload).block for size in (141, 80, 40)] == [100, 50, 20]
    assert on_gpu(llama, 80).plan(replace(workload, block=3)).block == 3
    assert on_gpu(llama, 80).largest_block(workload, most_bytes=9 * GB) == 10


def reductions(settings):
    steps = []
    while reduction := settings.reduced():
        settings, _ = reduction
        steps.append((settings.batch_tokens, settings.checkpointing, settings.gradient_bytes == MIN_GRADIENT_BYTES))
    return steps


def test_retries_halve_batches_down_to_the_longest_row_before_anything_else():
    start = MemorySettings(
        batch_tokens=1024, longest_row=300, has_gradients=True, gradient_bytes=4 * MIN_GRADIENT_BYTES
    )
    assert reductions(start) == [
        (512, False, False),
        (256, False, False),
        (256, True, False),
        (256, True, True),
        (128, True, True),
        (64, True, True),
    ]
    assert reductions(replace(start, has_dropout=True))[0] == (1024, True, False)
    assert [size for size, *_ in reductions(replace(start, has_gradients=False))] == [512, 256, 128, 64]


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules="all-linear", use_dora=True, modules_to_save=["lm_head"]),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["dora", "ia3"],
)
def test_an_adapter_s_weights_are_counted_from_its_settings(config, model, tmp_path):
    plain = support.load_plainly(model)
    plain_count = sum(parameter.numel() for parameter in plain.parameters())
    adapted = peft.get_peft_model(plain, config)
    config.save_pretrained(tmp_path)
    added_count = sum(parameter.numel() for parameter in adapted.parameters()) - plain_count
    assert Planner(model, tmp_path, DeviceMemory(GB, is_gpu=True)).plan(Inference()).parts["adapter"] == 4 * added_count


def test_a_classifier_is_planned_as_one(tmp_path):
    folder = support.save_encoder(tmp_path, labels=["bad", "good"])
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    plan = on_gpu(folder, 24).plan(Inference(is_classifier=True, longest_row=64, checks_precision=True))
    assert plan.parts["weights"] == 4 * network.num_parameters()
    assert plan.parts["activations"] > 0


@pytest.mark.parametrize(("peak_gb", "cpu_gb", "gpu_gb"), [(0.9, 1.2, 1.0), (9, 10, 10)])
def test_a_small_job_on_a_cpu_is_left_more_than_a_tenth_to_spare(peak_gb, cpu_gb, gpu_gb):
    for is_gpu, gigabytes in ((False, cpu_gb), (True, gpu_gb)):
        size = DeviceMemory(1, is_gpu).size_for(int(peak_gb * 1e9))
        assert size == pytest.approx(gigabytes * 1e9)
        assert DeviceMemory(size, is_gpu).usable_bytes == pytest.approx(peak_gb * 1e9)
