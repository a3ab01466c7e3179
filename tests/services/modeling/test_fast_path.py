"""Each row's gradient for each parameter, from one batched pass, against plain autograd on that row alone."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, MambaConfig

from benchmarks.counting.counter import counting
from rowsift_services.modeling.batching import target_inputs
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.gradients import products
from rowsift_services.modeling.gradients.batch_layout import NoRuleError
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.gradients.selection import select_parameters
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec
from tests import quantized, support
from tests.architectures import catalog

# Between them, these use every rule.
USUAL = ["qwen3", "cohere2", "opt", "gpt-oss", "llama4-text", "deepseek-v3", "mamba2", "qwen3.5-text"]
OTHERS = [name for name in catalog.ARCHITECTURES if name not in (*USUAL, *catalog.WRAPPERS)]


def make_rows(lengths=(21, 5, 18, 9, 21)):
    random = np.random.default_rng(0)
    return [Encoded(random.integers(4, 900, length, np.int32), np.arange(length) >= length // 2) for length in lengths]


def by_autograd(network, names, rows):
    """Return [rows, *shape] by parameter."""
    network = copy.deepcopy(network).requires_grad_(True)
    parameters = [network.get_parameter(name) for name in names]
    by_row = []
    for row in rows:
        ids, targets = torch.tensor(row.ids).long(), torch.tensor(row.targets)
        logits = network(input_ids=ids[None, :-1], use_cache=False).logits[0]
        loss = nn.functional.cross_entropy(logits[targets[1:]], ids[targets])
        by_row.append(torch.autograd.grad(loss, parameters, materialize_grads=True))
    return dict(zip(names, map(torch.stack, zip(*by_row, strict=True)), strict=True))


def check(network, selector="all", rows=None, *, checkpointing=False, slow=(), plain=None):
    rows = rows or make_rows()
    network.eval().requires_grad_(False)
    expected = by_autograd(plain or network, list(select_parameters(network, selector)), rows)
    model = LanguageModel(network)
    model.checkpointing = checkpointing
    classes = [type(parameter) for parameter in network.parameters()]
    gradients = Gradients.for_model(model, selector)
    assert gradients.slow_parameters == list(slow)

    found = {name: torch.full_like(values, torch.nan) for name, values in expected.items()}
    squares = {name: torch.zeros(len(rows), dtype=torch.float64) for name in expected}

    def keep(parameter):
        squares[parameter.name][parameter.rows] += parameter.squared_norms()
        for indices, formed in parameter.formed():
            found[parameter.name][indices] = formed

    gradients.visit(rows, keep)
    for name, values in expected.items():
        allowed = 1e-4 * float(values.norm()) + 1e-5
        assert (found[name] - values).norm() <= allowed, name
        assert (squares[name].clamp(min=0).sqrt() - values.reshape(len(rows), -1).norm(dim=1)).norm() <= allowed, name
    assert [type(parameter) for parameter in network.parameters()] == classes
    return expected


@pytest.mark.parametrize("checkpointing", [False, True], ids=["", "checkpointing"])
@pytest.mark.parametrize("architecture", [*USUAL, *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS)])
def test_every_parameter_is_exact_and_fast(architecture, checkpointing):
    check(catalog.network(architecture), checkpointing=checkpointing)


def test_gemma_4_s_experts_and_their_scales_are_exact_and_fast():
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
    config = catalog.config("gemma4", **experts).get_text_config()
    torch.manual_seed(0)
    assert any("per_expert_scale" in name for name in check(AutoModelForCausalLM.from_config(config)))


def test_mamba_1_s_layer_that_is_never_called_is_exact_and_fast():
    torch.manual_seed(0)
    config = MambaConfig(vocab_size=900, hidden_size=32, num_hidden_layers=1, state_size=4)
    check(AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3-moe"])
def test_a_gpu_s_arithmetic_is_exact_too(architecture, monkeypatch):
    monkeypatch.setattr(products, "is_launch_bound", lambda _: True)
    check(catalog.network(architecture))


@pytest.mark.parametrize("lengths", [(2,), (2, 2), (3, 3), (2, 2, 2, 2), (5, 5, 5, 5)], ids=str)
@pytest.mark.parametrize("architecture", ["qwen3", "gpt-oss"])
def test_batches_with_as_many_rows_or_tokens_as_heads_or_experts_are_exact(architecture, lengths):
    check(catalog.network(architecture), rows=make_rows(lengths))


@pytest.mark.parametrize("architecture", ["qwen3-moe", "gpt-oss", "llama4-text"])
def test_all_linear_chooses_experts_and_routers(architecture):
    network = catalog.network(architecture)
    chosen = check(network, "all-linear")
    others = ("norm", "bias", "sinks", "embed_tokens", "lm_head")
    assert list(chosen) == [name for name, _ in network.named_parameters() if not any(map(name.__contains__, others))]


@pytest.mark.parametrize(
    ("architecture", "selector", "checkpointing"),
    [
        ("qwen3-moe", "lora", True),
        ("qwen3-moe", "lora_B", False),
        ("qwen3-moe", "all", False),
        ("gpt-oss", "lora", False),
        ("llama4-text", "lora", False),
    ],
)
def test_an_adapter_on_experts_and_routers_is_exact_and_fast(architecture, selector, checkpointing):
    targets = ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight", "mlp.router.weight"]
    config = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    chosen = check(get_peft_model(catalog.network(architecture), config), selector, checkpointing=checkpointing)
    assert any("experts.lora_B" in name for name in chosen)


def test_experts_in_four_bits_are_exact_and_fast(tmp_path):
    base = catalog.save(tmp_path, "qwen3-moe")
    network = LanguageModel.load(base, None, LoadSpec("float32", quantization="nf4")).network
    check(network, "all-linear", plain=quantized.round_weights(catalog.load_plainly("qwen3-moe", base)))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3-moe"])
def test_a_gpu_is_given_packed_rows_and_is_never_waited_for(architecture, tmp_path):
    """The meta device takes a GPU's path. The first model's head is tied to its embedding."""
    catalog.config(architecture).save_pretrained(tmp_path)
    rows = make_rows()

    def use_every_result(parameter):
        totals = torch.zeros(2, *parameter.shape, device="meta")
        parameter.add_to(totals, torch.eye(2, len(parameter.rows), dtype=torch.float64))
        parameter.dots_and_squares(totals[:1])
        parameter.factors()
        list(parameter.formed())

    with counting() as counter:
        model = LanguageModel.load(tmp_path, None, LoadSpec("bfloat16", device="meta"))
        gradients = Gradients.for_model(model, "all")
        assert gradients.slow_parameters == []
        assert all(batch.packing for batch in model.gradient_batches([target_inputs([row]) for row in rows]))
        counter.reset()
        gradients.visit(rows, use_every_result)
        assert not counter.waits


def test_parameters_that_no_text_reaches_have_zero_gradients_and_cause_no_slow_pass():
    network = support.network()
    network.tower = nn.Sequential(nn.Conv2d(3, 8, 2), nn.Linear(8, 8), nn.LayerNorm(8))
    assert not check(network)["tower.1.weight"].any()


class Scale(nn.Module):
    """A norm's stand-in, which applies its weight by a given function."""

    def __init__(self, apply):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.rand(32))
        self.apply_weight = apply

    def forward(self, states):
        return self.apply_weight(states, self.weight)


def with_last_norm(apply):
    network = catalog.network("cohere2")
    network.model.norm = Scale(apply)
    return network


@pytest.mark.parametrize(
    "apply",
    [
        lambda states, weight: states * weight.softmax(0)[None, None].flip(-1) + weight.mean(),
        lambda states, weight: nn.functional.rms_norm(states, [32], weight * weight),
        lambda states, weight: (states.transpose(1, 2) * weight[:, None]).transpose(1, 2) + torch.ones_like(weight)[0],
    ],
)
def test_a_layer_of_one_s_own_needs_no_rule(apply):
    check(with_last_norm(apply))


@pytest.mark.parametrize(
    "apply",
    [
        lambda states, weight: states * weight + states.abs() ** weight,
        lambda states, weight: states * torch.cat(weight.chunk(2)),
        lambda states, weight: (
            (states.transpose(0, 1).flatten(0, 1) * weight).view(-1, len(states), 32).transpose(0, 1)
        ),
    ],
    ids=["unknown operation", "untracked step", "tokens in another order"],
)
def test_a_use_that_the_rules_miss_takes_the_slow_path(apply):
    check(with_last_norm(apply), slow=["model.norm.weight"])


def test_a_use_that_the_probe_did_not_meet_is_an_error_and_not_a_wrong_number():
    network = with_last_norm(lambda states, weight: states / weight if states.shape[1] > 16 else states * weight)
    with pytest.raises(NoRuleError, match=r"model\.norm\.weight is used in a way"):
        check(network)
