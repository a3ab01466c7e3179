"""Each target token's part of a dot product, against one backward pass of plain autograd for each token."""

import numpy as np
import pytest
import torch

from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec
from tests import quantized, support
from tests.architectures import catalog

IDS = np.random.default_rng(0).integers(5, 200, 19, dtype=np.int32)
ROW = Encoded(IDS, np.isin(np.arange(len(IDS)), [3, 9, 10, 18]))
# Attention, experts and a state space. The long tests have the rest.
QUICK = ("llama", "gpt-oss", "mamba2")


def random_direction(network):
    torch.manual_seed(0)
    return {name: torch.randn(parameter.shape) for name, parameter in network.named_parameters()}


def parts_by_autograd(network, direction):
    network.requires_grad_(True)
    ids = torch.tensor(IDS, dtype=torch.long)
    logits = network(ids[None], use_cache=False).logits[0]
    parameters = [network.get_parameter(name) for name in direction]
    by_target = []
    for position in np.flatnonzero(ROW.targets):
        loss = torch.nn.functional.cross_entropy(logits[position - 1], ids[position]) / ROW.target_count
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
        by_target.append(torch.cat([gradient.flatten() for gradient in gradients]).double())
    network.requires_grad_(False)
    by_target = torch.stack(by_target)
    flat_direction = torch.cat([values.flatten() for values in direction.values()]).double()
    return (by_target @ flat_direction / by_target.sum(0).norm()).numpy()


def find_parts(model, direction, selector="all"):
    notices = []
    parts = Gradients.for_model(model, selector).dots_by_target(ROW, direction, add_notice=notices.append)
    return parts, notices


@pytest.mark.parametrize(
    "architecture",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in catalog.ARCHITECTURES],
)
def test_one_pass_gives_every_targets_part(tmp_path, architecture):
    model = LanguageModel.load(catalog.save(tmp_path, architecture), None, LoadSpec("float32"))
    direction = random_direction(model.network)
    expected = parts_by_autograd(model.network, direction)
    for model.checkpointing in (False, True):
        parts, notices = find_parts(model, direction)
        np.testing.assert_allclose(parts, expected, atol=1e-4 * np.abs(expected).max())
        assert notices == []


@pytest.mark.parametrize("selector", [r"layers\.1\.mlp", "lm_head", "embed"])
def test_the_chosen_parameters_may_lie_in_one_place(tmp_path, selector):
    model = LanguageModel.load(support.save_model(tmp_path, "llama-untied"), None, LoadSpec("float32"))
    everywhere = random_direction(model.network)
    direction = {name: values for name, values in everywhere.items() if selector.replace("\\", "") in name}
    parts, notices = find_parts(model, direction, selector)
    np.testing.assert_allclose(parts, parts_by_autograd(model.network, direction), atol=1e-4)
    assert notices == []


def test_bfloat16_takes_one_pass_too(model):
    exact = LanguageModel.load(model, None, LoadSpec("float32"))
    direction = random_direction(exact.network)
    expected = parts_by_autograd(exact.network, direction)
    parts, notices = find_parts(LanguageModel.load(model, None, LoadSpec("bfloat16")), direction)
    np.testing.assert_allclose(parts, expected, atol=0.05 * np.abs(expected).max())
    assert notices == []


def test_quantised_weights_have_the_parts_of_the_rounded_model(model):
    loaded = LanguageModel.load(model, None, LoadSpec("float32", quantization="nf4"))
    rounded = support.load_plainly(model, dtype="float32")
    quantized.round_weights(rounded)
    direction = random_direction(rounded)
    parts, notices = find_parts(loaded, direction)
    np.testing.assert_allclose(parts, parts_by_autograd(rounded, direction), atol=1e-4)
    assert notices == []


class _Kernel(torch.autograd.Function):
    """Doubles its input. As in a Triton kernel, autograd sees nothing of its backward pass, and raises no error."""

    @staticmethod
    def forward(ctx, inputs):
        return 2 * inputs

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient.detach()


def test_a_layer_with_no_second_derivative_is_noticed_and_stays_exact(model):
    loaded = LanguageModel.load(model, None, LoadSpec("float32"))
    for block in loaded.network.model.layers:
        block.mlp.act_fn.register_forward_hook(lambda _module, _inputs, output: _Kernel.apply(output))
    direction = random_direction(loaded.network)
    parts, notices = find_parts(loaded, direction)
    np.testing.assert_allclose(parts, parts_by_autograd(loaded.network, direction), atol=1e-4)
    assert "a backward pass of its own" in notices[0]
