"""Gradients under nf4 are autograd's for the dequantised weights, and what they cost can be counted without weights."""

import numpy as np
import pytest
import torch

from benchmarks import shapes
from benchmarks.counting.counter import counting
from rowsift_services.modeling.encoding.encoder import Encoded
from rowsift_services.modeling.gradients.capture import Gradients
from rowsift_services.modeling.loading.quantization import stored_bytes
from rowsift_services.modeling.loading.weights import load_causal_lm
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec
from tests import quantized, support
from tests.architectures import catalog

ROWS = support.pairs(3)
ON_META = LoadSpec("bfloat16", device="meta", quantization="nf4")
_COMMON = ("gpt2", "qwen3-moe")
_ALL = [name if name in _COMMON else pytest.param(name, marks=pytest.mark.long) for name in catalog.ARCHITECTURES]


def encoded(row):
    ids, first_target = support.pair_tokens(row)
    return Encoded(np.array(ids, np.int32), np.arange(len(ids)) >= first_target)


@pytest.mark.parametrize("architecture", _ALL)
def test_gradients_match_autograd_on_a_dequantised_copy(architecture, tmp_path):
    base = catalog.save(tmp_path, architecture)
    gradients = Gradients.for_model(LanguageModel.load(base, None, LoadSpec("float32", quantization="nf4")), "all")
    unquantized = Gradients.for_model(LanguageModel.load(base, None, LoadSpec("float32")), "all")
    assert gradients.slow_parameters == unquantized.slow_parameters

    plain = quantized.round_weights(catalog.load_plainly(architecture, base))
    by_row = []
    for row in ROWS:
        found = torch.autograd.grad(support.pair_loss(plain, row), list(plain.parameters()), allow_unused=True)
        by_row.append(torch.cat([gradient.flatten() for gradient in found if gradient is not None]))
    expected = torch.cosine_similarity(torch.stack(by_row), by_row[0][None])

    rows = [encoded(row) for row in ROWS]
    direction = gradients.weighted_sums(rows[:1], [[1.0]], unit=True)
    np.testing.assert_allclose(gradients.dots(rows, direction, unit=True)[:, 0], expected, atol=1e-4)
    by_token = gradients.dots_by_target(rows[1], {name: values[0] for name, values in direction.items()})
    assert by_token.sum() == pytest.approx(expected[1].item(), abs=1e-4)


@pytest.mark.parametrize(("shape", "gigabytes"), [("Llama-3.1-8B", 6.03), ("Qwen3-30B-A3B", 18.09)])
def test_a_large_model_has_its_packed_size_on_the_meta_device(shape, gigabytes, tmp_path):
    """Every weight takes 4.5 bits, but for the embeddings, the head, the norms and the routers, which take 16."""
    shapes.SHAPES[shape]().save_pretrained(tmp_path)
    network = load_causal_lm(tmp_path, None, ON_META)
    assert sum(map(stored_bytes, network.parameters())) / 1e9 == pytest.approx(gigabytes, abs=0.01)


def test_a_pass_on_the_meta_device_holds_one_dequantised_weight_at_a_time(tmp_path):
    shapes.qwen_30b_a3b(layers=3).save_pretrained(tmp_path)
    with counting() as counter:
        network = load_causal_lm(tmp_path, None, ON_META).requires_grad_(False)
        counter.reset()
        weight_bytes = counter.live_bytes
        inputs = torch.empty(1, 8, 2048, dtype=torch.bfloat16, device="meta", requires_grad=True)
        network(inputs_embeds=inputs).logits.sum().backward()
    assert weight_bytes == pytest.approx(sum(map(stored_bytes, network.parameters())), rel=0.001)
    assert counter.peak_bytes - weight_bytes == pytest.approx(max(map(torch.numel, network.parameters())) * 2, rel=0.05)
