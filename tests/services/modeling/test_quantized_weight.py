"""A quantised weight acts as the plain tensor that bitsandbytes would decode, and stays packed while it does."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from rowsift.errors import InputError
from rowsift_services.modeling import matmul
from rowsift_services.modeling.loading.quantization import stored_bytes
from rowsift_services.modeling.loading.quantized_weight import QuantizedWeight
from tests.quantized import round_trip

CPU = torch.device("cpu")


def weight_and_copy(*shape, dtype=torch.float32):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return QuantizedWeight.quantize(values, dtype, CPU), round_trip(values).to(dtype)


@pytest.mark.parametrize("shape", [(4, 8, 64), (3, 10, 6), (2, 1100, 500)])
def test_views_stay_packed_and_have_the_dequantised_values(shape):
    weight, plain = weight_and_copy(*shape)
    for view in (
        lambda tensor: tensor,
        lambda tensor: tensor[1],
        lambda tensor: tensor[1].T,
        lambda tensor: tensor.transpose(1, 2)[-1, 2:5],
        lambda tensor: tensor[:, 1:, ::2],
        lambda tensor: tensor[:, :0],
        lambda tensor: tensor.flatten(0, 1).detach().double(),
    ):
        assert isinstance(view(weight), QuantizedWeight)
        assert torch.equal(view(weight).clone(), view(plain))
        with torch.inference_mode():
            assert torch.equal(view(weight).clone(), view(plain))
    assert torch.equal(weight.transpose(1, 2).reshape(-1), plain.transpose(1, 2).reshape(-1))
    assert torch.equal(weight[torch.tensor([1, 0])], plain[torch.tensor([1, 0])])


def test_it_takes_four_and_a_half_bits_a_weight():
    weight, plain = weight_and_copy(32, 64)
    assert (stored_bytes(weight), stored_bytes(plain)) == (32 * 64 * 4.5 / 8, 32 * 64 * 4)


@pytest.mark.parametrize(("width", "stays_packed"), [(32, True), (5, False)])
def test_experts_are_joined_without_being_decoded_where_their_blocks_allow(width, stays_packed):
    gate, plain_gate = weight_and_copy(4, width)
    up, plain_up = weight_and_copy(6, width)
    joined = torch.cat([torch.stack([gate, gate]), torch.stack([up, up])], 1)
    assert isinstance(joined, QuantizedWeight) == stays_packed
    assert torch.equal(joined, torch.cat([plain_gate, plain_up]).expand(2, -1, -1))


@pytest.mark.parametrize("library", ["torch", "onednn"])
@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_saves_only_the_packed_weight(library, autocast, monkeypatch):
    monkeypatch.setattr(matmul, "library", lambda: library)
    weight, plain = weight_and_copy(24, 16)
    layer = nn.Linear(16, 24, bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    matmul.accelerate(layer)
    inputs = torch.randn(2, 20, 16, requires_grad=True)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same)
    with torch.autocast("cpu", enabled=autocast):
        expected = nn.functional.linear(inputs, plain)
        with hooks:
            outputs = layer(inputs)
    assert [type(tensor) for tensor in saved] == [QuantizedWeight]
    torch.testing.assert_close(outputs, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in (outputs, expected)))


def test_derivatives_are_those_for_the_dequantised_weight():
    inputs, direction = torch.randn(5, 16, dtype=torch.float64), torch.randn(24, 16, dtype=torch.float64)

    def derivatives(weight):
        with forward_ad.dual_level():
            dual = nn.functional.linear(inputs, forward_ad.make_dual(weight, direction))
            tangent = forward_ad.unpack_dual(dual).tangent
        parameter = nn.Parameter(weight)
        loss = nn.functional.linear(inputs, parameter).tanh().matmul(parameter).sum()
        (gradient,) = torch.autograd.grad(loss, parameter, create_graph=True)
        return tangent, gradient, torch.autograd.grad(gradient, parameter, direction)

    torch.testing.assert_close(*map(derivatives, weight_and_copy(24, 16, dtype=torch.float64)))


def test_a_module_takes_it_packed_to_another_device_or_dtype():
    layer = nn.Linear(16, 24)
    layer.weight = nn.Parameter(weight_and_copy(24, 16)[0])
    layer.to("meta", torch.bfloat16)
    assert (layer.weight.codes.device.type, layer.weight.dtype) == ("meta", torch.bfloat16)
    assert layer(torch.empty(3, 16, device="meta", dtype=torch.bfloat16)).shape == (3, 24)


def test_a_change_is_refused_rather_than_lost():
    weight, plain = weight_and_copy(24, 16)
    parameter = nn.Parameter(weight, requires_grad=False)
    parameter.grad = plain
    for change in (
        lambda: parameter.data.add_(1),
        lambda: parameter[2].copy_(plain[0]),
        lambda: torch.optim.AdamW([parameter], fused=True).step(),
        lambda: setattr(parameter, "data", plain),
    ):
        with pytest.raises(InputError, match="Quantised weights cannot be changed"):
            change()
