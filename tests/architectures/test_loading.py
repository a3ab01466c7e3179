"""Where and how weights are loaded."""

import gc

import pytest
import torch
import transformers as hf

from rowsift_services.modeling.loading import weights
from rowsift_services.modeling.settings import LoadSpec
from tests.architectures import catalog
from tests.architectures.test_wrappers import FLOAT32, logits


def test_weights_go_straight_to_a_gpu(model, monkeypatch):
    def from_pretrained(_base, **options):
        raise LookupError(options.get("device_map"))

    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", from_pretrained)
    monkeypatch.setattr(weights, "default_device", lambda: torch.device("cuda", 1))
    with pytest.raises(LookupError, match="cuda:1"):
        weights.load_causal_lm(model, None, FLOAT32)


def test_a_vision_tower_is_freed_without_waiting_for_the_garbage_collector(saved):
    gc.collect()
    gc.disable()
    try:
        network = weights.load_causal_lm(saved("gemma3"), None, FLOAT32)
        towers = [value for value in gc.get_objects() if type(value).__name__ == "SiglipVisionModel"]
    finally:
        gc.enable()
    assert network.config.model_type == "gemma3_text"
    assert towers == []


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3.5-moe"])
def test_experts_run_in_float64(saved, architecture):
    network = weights.load_causal_lm(saved(architecture), None, LoadSpec("float64"))
    torch.testing.assert_close(logits(network).float(), logits(catalog.network(architecture)), atol=1e-4, rtol=0)
