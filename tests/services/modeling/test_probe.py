"""The probe must send a parameter to the slow path whenever its rule is wrong, and only then."""

from dataclasses import replace

import pytest
import torch

from rowsift_services.modeling import matmul
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.gradients.factors import Outer
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec

LAYER = "model.layers.1.mlp.up_proj"


def slow_parameters(model):
    return Gradients.for_model(model, "all").slow_parameters


@pytest.mark.parametrize(("precision", "error"), [("float32", 0.001), ("bfloat16", 0.04)])
def test_a_layer_that_computes_something_slightly_different_is_found(model, precision, error):
    loaded = LanguageModel.load(model, None, LoadSpec(precision))
    layer = loaded.network.get_submodule(LAYER)
    layer.forward = lambda inputs: torch.nn.functional.linear(inputs, layer.weight) * (1 + error)
    assert slow_parameters(loaded) == [f"{LAYER}.weight"]


def test_a_rule_that_gives_tokens_to_the_wrong_row_is_found(model, monkeypatch):
    add_to = Outer.add_to

    def add_with_tokens_moved(factor, total, row_weights):
        add_to(replace(factor, left=factor.left.roll(3, 0), right=factor.right.roll(3, 0)), total, row_weights)

    monkeypatch.setattr(Outer, "add_to", add_with_tokens_moved)
    assert f"{LAYER}.weight" in slow_parameters(LanguageModel.load(model, None, LoadSpec("float32")))


def test_tf32_is_off_in_the_probe_and_the_weights_are_left_as_they_were(model):
    loaded = LanguageModel.load(model, None, LoadSpec("float32"))
    allowed = []
    loaded.network.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.matmul.allow_tf32))
    with matmul.tf32(allowed=True):
        assert slow_parameters(loaded) == []
    assert allowed == [False]
    assert not any(parameter.requires_grad or parameter.grad is not None for parameter in loaded.network.parameters())
