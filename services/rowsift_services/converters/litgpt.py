"""Converts LitGPT's checkpoint of a Pythia model to a folder that transformers loads, with Adam's state beside it."""

import re
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
import yaml
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from rowsift._shared.wire import MOMENTS_FILE
from rowsift.errors import InputError
from rowsift.results import ConversionSummary
from rowsift_services.converters import pickles

# transformers' names for LitGPT's modules: within a block, and outside the blocks.
_BLOCK_MODULES = {
    "norm_1": "input_layernorm",
    "norm_2": "post_attention_layernorm",
    "attn.attn": "attention.query_key_value",
    "attn.qkv": "attention.query_key_value",
    "attn.proj": "attention.dense",
    "mlp.fc": "mlp.dense_h_to_4h",
    "mlp.proj": "mlp.dense_4h_to_h",
}
_OUTER_MODULES = {"transformer.wte": "gpt_neox.embed_in", "transformer.ln_f": "gpt_neox.final_layer_norm"}
# What torch.compile, Fabric and FSDP put into a parameter's name.
_WRAPPERS = re.compile(r"(_orig_mod|_forward_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def convert(source: Path, like: str, output: Path) -> ConversionSummary:
    """Convert a checkpoint. `like` is a model of the same architecture, whose configuration and tokenizer are used."""
    file = source / "lit_model.pth" if source.is_dir() else source
    try:
        config = AutoConfig.from_pretrained(like, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(like, trust_remote_code=False)
    except StrictDataclassError as error:
        raise InputError(f"The config.json of {like} has a wrong value: {error.__cause__}. Correct it.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {like}: {str(error).splitlines()[0]} Give a hub id or a folder.") from None
    if config.model_type != "gpt_neox":
        raise InputError(f"{like} is a {config.model_type} model. Only Pythia's kind, gpt_neox, can be converted.")
    _check_settings(file.with_name("model_config.yaml"), config, like)

    checkpoint = pickles.load(file)
    # A checkpoint from training has the weights under "model", and a final one is the weights alone.
    weights = checkpoint.get("model", checkpoint) if isinstance(checkpoint, dict) else None
    if not (isinstance(checkpoint, dict) and pickles.is_state_dict(weights)):
        raise InputError(f"{file} is not a LitGPT checkpoint. Give lit_model.pth, or its folder.")

    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    translator = _ParameterTranslator(network, like)
    converted = dict(translator.translate(name, weight) for name, weight in weights.items())
    missing = sorted(translator.shapes.keys() - converted.keys())
    if missing:
        raise InputError(f"{file} lacks {missing[0]} of {like}. Give the model that it was trained as.")
    network.load_state_dict(converted, assign=True)
    network.save_pretrained(output)
    tokenizer.save_pretrained(output)

    moments = _convert_moments(checkpoint.get("optimizer", {}).get("state", {}), list(weights), translator)
    if moments:
        (output / MOMENTS_FILE).parent.mkdir()
        safetensors.torch.save_file(moments, output / MOMENTS_FILE)
    steps = next((int(value) for key, value in moments.items() if key.startswith("step/")), None)
    return ConversionSummary(parameters=sum(weight.numel() for weight in converted.values()), optimizer_steps=steps)


class _ParameterTranslator:
    """Gives LitGPT's parameters the names and the layout that they have in a transformers model."""

    def __init__(self, network: PreTrainedModel, like: str) -> None:
        self.shapes = {name: parameter.shape for name, parameter in network.named_parameters()}
        head_name = next(name for name, module in network.named_modules() if module is network.get_output_embeddings())
        self._outer_modules = _OUTER_MODULES | {"lm_head": head_name}
        self._attention_heads = network.config.num_attention_heads
        self._like = like

    def translate(self, name: str, value: Tensor) -> tuple[str, Tensor]:
        """Return a parameter's new name, and its weight or one of its moments in the new layout."""
        module, _, role = _WRAPPERS.sub("", name).rpartition(".")
        in_block = re.fullmatch(r"transformer\.h\.(\d+)\.(.+)", module)
        if in_block:
            new_name = f"gpt_neox.layers.{in_block[1]}.{_BLOCK_MODULES.get(in_block[2])}.{role}"
        else:
            new_name = f"{self._outer_modules.get(module)}.{role}"
        if self.shapes.get(new_name) != value.shape:
            raise InputError(
                f"The checkpoint's {name}, of shape {list(value.shape)}, has no place in {self._like}. Give the model "
                "that it was trained as."
            )
        # Under this newer name all queries come first, then keys, then values. transformers goes head by head.
        if module.endswith("attn.qkv"):
            value = value.unflatten(0, (3, self._attention_heads, -1)).transpose(0, 1).reshape(value.shape)
        return new_name, value.float().contiguous()


def _convert_moments(
    states: Mapping[int | str, Mapping[str, Tensor]], names: list[str], translator: _ParameterTranslator
) -> dict[str, Tensor]:
    """Return Adam's state under the keys that Rowsift's own training saves. `names` are LitGPT's, in its order."""
    moments = {}
    for key, state in states.items():
        if len(states) != len(names) or not state.keys() >= {"exp_avg", "exp_avg_sq", "step"}:
            raise InputError("The checkpoint's optimiser is not Adam over all weights. Save the weights without it.")
        # One process keys the optimiser's state by position, and FSDP by name.
        old_name = names[key] if isinstance(key, int) else key
        for moment in ("exp_avg", "exp_avg_sq"):
            name, value = translator.translate(old_name, state[moment])
            moments[f"{moment}/{name}"] = value
        moments[f"step/{name}"] = torch.tensor(float(state["step"]))
    return moments


def _check_settings(path: Path, config: PreTrainedConfig, like: str) -> None:
    """Fail if LitGPT's configuration differs in a setting that changes results but no shape."""
    try:
        litgpt_settings = dict(yaml.safe_load(path.read_bytes())) if path.is_file() else {}
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{path} is not LitGPT's configuration. Mend or remove it.") from None
    expected = {
        "n_head": config.num_attention_heads,
        "n_query_groups": config.num_attention_heads,
        "parallel_residual": config.use_parallel_residual,
        "norm_eps": config.layer_norm_eps,
        "rotary_percentage": config.rope_parameters["partial_rotary_factor"],
        "rope_base": config.rope_parameters["rope_theta"],
    }
    for name, value in expected.items():
        if litgpt_settings.get(name) is not None and float(litgpt_settings[name]) != value:
            raise InputError(
                f"{name} is {litgpt_settings[name]} in {path}, and {value} in {like}. Give the model that it was "
                "trained as."
            )
