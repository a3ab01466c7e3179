"""The private names of torch and transformers that Rowsift relies on still exist, and still do the same."""

import pytest
import torch
from transformers import AttentionInterface

from rowsift_services.modeling import library_internals
from tests import support

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")


@needs_onednn
def test_onednn_computes_a_linear_layer():
    inputs, weight, bias = torch.randn(2, 40, 8), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(library_internals.onednn_linear(inputs, weight, bias), inputs @ weight.T + bias)


@needs_onednn
def test_onednn_says_whether_it_has_bfloat16():
    assert isinstance(library_internals.onednn_supports_bfloat16(), bool)


def test_a_model_s_layers_call_the_attention_function_that_is_set():
    network = support.network("llama-tied")
    assert library_internals.attention_implementation(network.config) == "sdpa"
    calls = []

    def counting(module, *arguments, **options):
        calls.append(module)
        return AttentionInterface()["sdpa"](module, *arguments, **options)

    AttentionInterface.register("counting", counting)
    library_internals.set_attention_implementation(network.config, "counting")
    network(torch.tensor([[5, 6, 7]]))
    assert calls == [layer.self_attn for layer in network.model.layers]


def test_a_model_names_its_blocks():
    network = support.network("llama-tied")
    assert library_internals.transformer_blocks(network) == list(network.model.layers)


def test_a_subclass_is_not_shown_operations_while_subclasses_are_off():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    values = torch.ones(2).as_subclass(Refusing)
    with library_internals.without_tensor_subclasses():
        assert values.sum() == 2


def test_experts_are_kept_to_grouped_products_for_a_while():
    experts = support.network("mixtral").model.layers[0].mlp.experts
    experts.config._experts_implementation = "auto"
    with library_internals.grouped_experts(experts):
        assert experts.config._experts_implementation == "grouped_mm"
    assert experts.config._experts_implementation == "auto"
