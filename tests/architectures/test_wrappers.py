"""The text model of a multimodal wrapper, and adapters that pass between it, the wrapper and peft."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model

from rowsift.errors import InputError
from rowsift_services.modeling import precision
from rowsift_services.modeling.loading import names
from rowsift_services.modeling.loading.adapters import WEIGHTS_FILE
from rowsift_services.modeling.loading.weights import load_causal_lm
from rowsift_services.modeling.settings import LoadSpec
from rowsift_services.training import networks
from rowsift_services.training.settings import Settings
from tests.architectures import catalog

FLOAT32 = LoadSpec("float32")
IDS = torch.arange(20, 60)[None]


@torch.no_grad()
def logits(network):
    return network.eval()(input_ids=IDS).logits


def save_foreign_adapter(folder, network, **settings):
    """Save an adapter with peft alone, and return the logits that it gives there."""
    torch.manual_seed(1)
    defaults = {"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    adapted = get_peft_model(network, LoraConfig(**defaults | settings))
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name or "trainable_tokens" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return logits(adapted)


def save_own_adapter(folder, base, start=None, **settings):
    """Save an adapter as training does, with random steps in place of real ones, and return its logits."""
    network = networks.prepare(base, start, Settings(**settings), FLOAT32)
    for weight in network.parameters():
        weight.data += 0.05 * torch.randn_like(weight) * weight.requires_grad
    networks.save(network, folder, start, {"artifact": "base"})
    return logits(network)


def rename_weights(path, old, new):
    weights = safetensors.torch.load_file(path)
    renamed = {re.sub(old, new, name): weight.clone() for name, weight in weights.items()}
    assert renamed.keys() != weights.keys()
    safetensors.torch.save_file(renamed, path)


@pytest.mark.parametrize("architecture", catalog.WRAPPERS)
def test_only_the_text_model_is_loaded_and_it_gives_the_wrappers_logits(saved, architecture):
    network = load_causal_lm(saved(architecture), None, FLOAT32)
    torch.testing.assert_close(logits(network), logits(catalog.load_plainly(architecture, saved(architecture))))
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    assert [name for name in shapes if not re.match(r"model\.(layers|embed_tokens|norm|per_layer)|lm_head", name)] == []
    assert network.config.hidden_size == 32

    on_meta = load_causal_lm(saved(architecture), None, LoadSpec("float32", device="meta"))
    assert {name: weight.shape for name, weight in on_meta.named_parameters()} == shapes


def test_a_wrapper_that_treats_its_logits_otherwise_than_its_text_model_is_followed(tmp_path):
    """Cohere 2 scales its logits, and this wrapper of it does not."""
    text = catalog.config("cohere2").to_dict()
    vision = catalog.ARCHITECTURES["gemma3"].vision | {"model_type": "siglip_vision_model"}
    wrapper = hf.AutoModelForImageTextToText.from_config(hf.AyaVisionConfig(text_config=text, vision_config=vision))
    wrapper.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(load_causal_lm(tmp_path, None, FLOAT32)), logits(wrapper))


def test_only_missing_text_weights_are_refused(saved, tmp_path):
    base = shutil.copytree(saved("gemma3"), tmp_path / "base")
    rename_weights(base / "model.safetensors", "^vision_tower", "gone")
    torch.testing.assert_close(logits(load_causal_lm(base, None, FLOAT32)), logits(catalog.network("gemma3")))
    rename_weights(base / "model.safetensors", r"model\.norm", "gone")
    with pytest.raises(InputError, match=r"lack 1 weights, such as model\.language_model\.norm"):
        load_causal_lm(base, None, FLOAT32)


def test_the_precision_is_read_from_the_text_config(tmp_path, monkeypatch):
    base = catalog.save(tmp_path, "qwen3.5", dtype="bfloat16")
    assert "dtype" not in json.loads((base / "config.json").read_text())
    monkeypatch.setattr(precision, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(precision.matmul, "bfloat16_is_faster", lambda _: True)
    assert precision.native_precision(base) == "bfloat16"


@pytest.mark.parametrize("architecture", [name for name in catalog.WRAPPERS if name != "qwen3-vl"])
def test_full_tuning_saves_a_text_model_that_transformers_loads(saved, architecture, tmp_path):
    expected = save_own_adapter(tmp_path, saved(architecture), tuning="full")
    loaded, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    assert loaded.config.architectures == [type(loaded).__name__]
    torch.testing.assert_close(logits(loaded), expected)


def test_full_tuning_is_refused_where_the_text_model_could_not_be_saved(saved):
    with pytest.raises(InputError, match=r"Qwen3VLForConditionalGeneration .* Give --tuning lora"):
        networks.prepare(saved("qwen3-vl"), None, Settings(tuning="full"), FLOAT32)


@pytest.mark.filterwarnings("error:.*adapter keys")
@pytest.mark.parametrize("architecture", catalog.WRAPPERS)
def test_a_saved_adapter_works_on_the_wrapper_in_peft(saved, architecture, tmp_path):
    expected = save_own_adapter(tmp_path, saved(architecture))
    torch.testing.assert_close(logits(catalog.load_plainly(architecture, saved(architecture), tmp_path)), expected)
    torch.testing.assert_close(logits(load_causal_lm(saved(architecture), tmp_path, FLOAT32)), expected)


@pytest.mark.filterwarnings("error:.*adapter keys")
def test_a_saved_adapter_works_on_the_text_model_in_peft_as_the_manual_says(saved, tmp_path):
    expected = save_own_adapter(tmp_path, saved("qwen3.5"))
    text_model = hf.AutoModelForCausalLM.from_pretrained(saved("qwen3.5"))
    adapted = PeftModel.from_pretrained(text_model, tmp_path, key_mapping={r"^model\.language_model\.": "model."})
    torch.testing.assert_close(logits(adapted), expected)


# peft's "all-linear" breaks Llama 4's routers.
@pytest.mark.parametrize("architecture", [name for name in catalog.WRAPPERS if name != "llama4"])
def test_an_adapter_of_the_whole_wrapper_loads_without_its_vision_weights(saved, architecture, tmp_path):
    expected = save_foreign_adapter(tmp_path, catalog.network(architecture))
    assert any(map(names.is_in_tower, safetensors.torch.load_file(tmp_path / WEIGHTS_FILE)))
    torch.testing.assert_close(logits(load_causal_lm(saved(architecture), tmp_path, FLOAT32)), expected)


@pytest.mark.parametrize("architecture", ["qwen3.5", "llama4"])
def test_an_adapter_of_the_text_model_loads_on_the_wrapper(saved, architecture, tmp_path):
    """Rowsift 0.1.0 saved these."""
    text_model = hf.AutoModelForCausalLM.from_pretrained(saved(architecture))
    expected = save_foreign_adapter(tmp_path, text_model, target_modules=r"model\.layers\.1\..*_proj")
    torch.testing.assert_close(logits(load_causal_lm(saved(architecture), tmp_path, FLOAT32)), expected)


def test_an_adapter_of_the_wrapper_loads_on_its_text_model(tmp_path):
    catalog.save(tmp_path / "wrapper", "qwen3.5")
    hf.AutoModelForCausalLM.from_pretrained(tmp_path / "wrapper").save_pretrained(tmp_path / "text")
    expected = save_foreign_adapter(tmp_path / "adapter", catalog.network("qwen3.5"))
    torch.testing.assert_close(logits(load_causal_lm(tmp_path / "text", tmp_path / "adapter", FLOAT32)), expected)


FOREIGN_SETTINGS = {
    "expression": {"target_modules": r".*language_model.*\.(q|up)_proj"},
    "exclusion": {"target_modules": ["q_proj", "v_proj"], "exclude_modules": r"model\.language_model\.layers\.0\..*"},
    "some layers": {"target_modules": ["q_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
    "own scales": {"rank_pattern": {"language_model.layers.1.mlp.up_proj": 2}, "alpha_pattern": {"^model.lang.*": 64}},
    "whole layers": {"modules_to_save": ["language_model.norm", "multi_modal_projector", "lm_head"]},
    "single tokens": {"trainable_token_indices": {"language_model.embed_tokens": [21, 22]}},
    "dora": {"use_dora": True},
}


@pytest.mark.parametrize("case", FOREIGN_SETTINGS)
def test_settings_that_name_the_wrappers_layers_keep_their_meaning(saved, case, tmp_path):
    base = saved("mistral3")
    foreign, further = tmp_path / "foreign", tmp_path / "further"
    expected = save_foreign_adapter(foreign, catalog.network("mistral3"), **FOREIGN_SETTINGS[case])
    torch.testing.assert_close(logits(load_causal_lm(base, foreign, FLOAT32)), expected)

    expected = save_own_adapter(further, base, start=foreign)
    torch.testing.assert_close(logits(catalog.load_plainly("mistral3", base, further)), expected)
    torch.testing.assert_close(logits(load_causal_lm(base, further, FLOAT32)), expected)


def test_an_adapter_with_the_names_of_older_transformers_loads(saved, tmp_path):
    expected = save_foreign_adapter(tmp_path, catalog.network("gemma3"), target_modules=["q_proj", "down_proj"])
    rename_weights(tmp_path / WEIGHTS_FILE, r"model\.language_model\.", "language_model.model.")
    rename_weights(tmp_path / WEIGHTS_FILE, r"model\.vision_tower\.", "vision_tower.vision_model.")
    torch.testing.assert_close(logits(load_causal_lm(saved("gemma3"), tmp_path, FLOAT32)), expected)


@pytest.mark.parametrize("new_name", ["language_model.layers.7.mlp.up_proj", "other_model.layers.1.mlp.up_proj"])
def test_an_adapter_with_one_stray_text_weight_is_refused(saved, tmp_path, new_name):
    save_foreign_adapter(tmp_path, catalog.network("gemma3"))
    weights = safetensors.torch.load_file(tmp_path / WEIGHTS_FILE)
    weights[f"base_model.model.model.{new_name}.lora_A.weight"] = torch.ones(4, 32)
    safetensors.torch.save_file({name: weight.clone() for name, weight in weights.items()}, tmp_path / WEIGHTS_FILE)
    with pytest.raises(InputError, match="does not fit its base model"):
        load_causal_lm(saved("gemma3"), tmp_path, FLOAT32)


def test_on_the_meta_device_an_adapter_needs_only_its_settings(saved, tmp_path):
    save_foreign_adapter(tmp_path, catalog.network("gemma3"), **FOREIGN_SETTINGS["expression"])
    real = load_causal_lm(saved("gemma3"), tmp_path, FLOAT32)
    (tmp_path / WEIGHTS_FILE).unlink()
    on_meta = load_causal_lm(saved("gemma3"), tmp_path, LoadSpec("float32", device="meta"))
    torch.testing.assert_close(on_meta.state_dict(), real.to("meta").state_dict())


def test_an_adapter_of_the_vision_tower_alone_is_refused(saved, tmp_path):
    save_foreign_adapter(tmp_path, catalog.network("gemma3"), target_modules=["fc1"])
    with pytest.raises(InputError, match="only how the model reads images"):
        load_causal_lm(saved("gemma3"), tmp_path, FLOAT32)
