"""Attention takes a form that a GPU's fused kernels accept, and gives the same values in it."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.counting.counter import counting
from rowsift_services.modeling import fused_attention
from rowsift_services.modeling.model import LanguageModel
from rowsift_services.modeling.settings import LoadSpec

LAYER = SimpleNamespace(num_key_value_groups=4, is_causal=True)


class OnGpu(torch.Tensor):
    """Has values, and yet takes a GPU's branch."""

    is_cpu = False


def queries_keys_values(tokens, **kwargs):
    return [torch.randn(2, heads, tokens, 16, **kwargs) for heads in (8, 2, 2)]


@pytest.mark.parametrize("masked", [False, True])
def test_repeated_heads_give_the_values_of_shared_ones(masked):
    torch.manual_seed(0)
    query, key, value = queries_keys_values(9)
    mask = torch.ones(9, 9).tril().triu(-3).bool()[None, None] if masked else None
    found, _ = fused_attention.attend(LAYER, query.as_subclass(OnGpu), key, value, mask, scaling=0.3)
    expected, _ = sdpa_attention_forward(LAYER, query, key, value, mask, scaling=0.3)
    torch.testing.assert_close(found.as_subclass(torch.Tensor), expected)


def test_float32_attention_with_shared_key_heads_forms_no_matrix_of_all_pairs(model):
    LanguageModel.load(model, None, LoadSpec("float32"))
    matrix_bytes = 2 * 8 * 2048 * 2048 * 4

    def peak_bytes(attend):
        with counting() as counter:
            attend(LAYER, *queries_keys_values(2048, device="meta", requires_grad=True), None)
        return counter.peak_bytes

    assert peak_bytes(sdpa_attention_forward) > matrix_bytes
    assert peak_bytes(AttentionInterface()["sdpa"]) < matrix_bytes / 10


def test_cudnn_is_not_left_to_plan_attention_for_every_new_shape(model):
    torch.backends.cuda.enable_cudnn_sdp(True)
    LanguageModel.load(model, None, LoadSpec("float32"))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
