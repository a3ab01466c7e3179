"""Which layers LoRA adapts by default, and on request."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rowsift.errors import InputError
from rowsift_services.modeling.loading.weights import load_causal_lm
from rowsift_services.training import networks
from rowsift_services.training.optimizer_state import trainable_parameters
from rowsift_services.training.settings import Settings
from tests.architectures import catalog
from tests.architectures.test_wrappers import FLOAT32, IDS, logits, save_own_adapter


def prepared(base, **settings):
    """Return a network with a new adapter, and the notices about it."""
    network = networks.prepare(base, None, Settings(**settings), FLOAT32)
    return network, " ".join(networks.notices(network, Settings(**settings), had_adapter=False))


@pytest.mark.parametrize("architecture", catalog.ARCHITECTURES)
def test_every_default_weight_learns_and_what_is_left_out_is_said(saved, architecture):
    network, notices = prepared(saved(architecture))
    network.train()(input_ids=IDS, use_cache=False).logits.square().mean().backward()
    weights = trainable_parameters(network)
    assert [name for name, weight in weights.items() if "lora_B" in name and not weight.grad.any()] == []
    assert [name for name in weights if ".experts." in name or ".router." in name or ".gate." in name] == []
    assert ("routed experts" in notices) == catalog.ARCHITECTURES[architecture].has_experts
    assert ("cannot train" in notices) == (architecture in ("mamba2", "granite-hybrid", "nemotron-h"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt", "lfm2", "qwen3.5-text"])
def test_a_dense_model_gets_the_adapter_of_pefts_all_linear(architecture, tmp_path):
    # With this many layers, peft shortens the list of names.
    changes = {"num_hidden_layers": 4} if architecture == "llama" else {}
    network, _ = prepared(catalog.save(tmp_path, architecture, **changes))
    plain = catalog.network(architecture, **changes)
    torch.manual_seed(0)
    plain = get_peft_model(plain, LoraConfig(r=16, target_modules="all-linear", fan_in_fan_out=architecture == "gpt2"))
    torch.testing.assert_close(trainable_parameters(network), trainable_parameters(plain))
    assert network.active_peft_config.target_modules == plain.active_peft_config.target_modules


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("lora_modules", ["all-linear", "q_a_proj,down_proj"])
def test_layers_with_the_names_of_experts_matrices_load_as_they_were_saved(tmp_path, lora_modules):
    base = catalog.save(tmp_path / "base", "deepseek-v3", num_hidden_layers=4)
    expected = save_own_adapter(tmp_path / "adapter", base, lora_modules=lora_modules)
    torch.testing.assert_close(logits(catalog.load_plainly("deepseek-v3", base, tmp_path / "adapter")), expected)
    torch.testing.assert_close(logits(load_causal_lm(base, tmp_path / "adapter", FLOAT32)), expected)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("architecture", ["qwen3-moe", "gpt-oss", "qwen3.5-moe", "llama4"])
def test_experts_are_adapted_on_request(saved, architecture, tmp_path):
    base = saved(architecture)
    network, notices = prepared(base, lora_modules="all-linear,experts")
    assert any(".experts." in name for name in trainable_parameters(network))
    assert "routed experts" not in notices
    expected = save_own_adapter(tmp_path, base, lora_modules="all-linear,experts")
    torch.testing.assert_close(logits(catalog.load_plainly(architecture, base, tmp_path)), expected)
    torch.testing.assert_close(logits(load_causal_lm(base, tmp_path, FLOAT32)), expected)


@pytest.mark.parametrize(
    ("architecture", "name", "message"),
    [
        ("granite-hybrid", "out_proj", "Mamba kernel"),
        ("llama4-text", "router", "routes tokens"),
        ("gemma3", "fc1", "no such layer"),
        ("llama", "experts", "no such layer"),
    ],
)
def test_a_layer_that_cannot_be_adapted_is_refused_by_name(saved, architecture, name, message):
    with pytest.raises(InputError, match=message):
        prepared(saved(architecture), lora_modules=f"q_proj,{name}")
