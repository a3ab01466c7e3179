"""Applies a peft adapter to its base model.

An adapter that was trained with added tokens brings embeddings, a tokenizer and stop tokens of its own.
"""

import copy
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from rowsift.errors import InputError
from rowsift_services.modeling import patterns
from rowsift_services.modeling.loading import names

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from torch import nn
    from transformers import PreTrainedModel

WEIGHTS_FILE = "adapter_model.safetensors"
GENERATION_FILE = "generation_config.json"
# The key of an embedding's or a head's whole weight. The first group is the layer's name.
_TABLE_KEY = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out)(\.token_adapter)?(\.base_layer)?\.weight$"
)
# peft saves a resized layer that was trained whole under its wrapper's names too.
_WRAPPER_KEY = re.compile(r"modules_to_save|original_module")


def attach(network: "PreTrainedModel", adapter: Path, *, trainable: bool) -> "PeftModel":
    """Return a network with an adapter applied. Every weight must find its place, but those of a vision tower.

    A network on the meta device needs only the adapter's settings.
    """
    import torch

    from rowsift_services.modeling.loading import adapter_names

    is_meta = network.device.type == "meta"
    shapes = {} if is_meta and not (adapter / WEIGHTS_FILE).exists() else _weight_shapes(adapter)
    if shapes and all(map(names.is_in_tower, shapes)):
        raise InputError("The adapter changes only how the model reads images or sound. Give its base model instead.")
    try:
        config = _read_config(adapter, network, list(shapes))
        config.inference_mode = not trainable
        _resize_embeddings(network, _table_sizes(shapes))
        _use_own_stop_tokens(network, adapter)
        if is_meta:
            return _inject_on_meta(network, config)
        adapted = inject(network, config)
        report = adapted.load_adapter(
            str(adapter),
            "default",
            is_trainable=trainable,
            torch_device="cpu",
            key_mapping=adapter_names.KEY_MAPPING,
            strict_adapter_check="ignore",
        )
    except (InputError, torch.OutOfMemoryError):
        raise
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The adapter does not fit its base model: {cause} Give its own with --base-model.") from error
    text_keys = (key for key in report.unexpected_keys if adapter_names.LEFT_OUT not in key)
    unexpected = [key for key in text_keys if not _WRAPPER_KEY.search(key)]
    misfits = [*report.missing_keys, *unexpected]
    if misfits:
        raise InputError(f"The adapter does not fit its base model, at {misfits[0]}. Give its own with --base-model.")
    return adapted


def inject(network: "PreTrainedModel", config: "PeftConfig") -> "PeftModel":
    """Return a network with a new adapter, whose settings will choose the same layers when they are loaded again."""
    from peft import get_peft_model

    targets = copy.copy(config.target_modules)
    adapted = get_peft_model(network, config)
    if isinstance(targets, set) and expert_weights(network):
        # peft shortens many full names to one such as "down_proj", which it would later take to mean the experts' too.
        config.target_modules = targets
    return adapted


def expert_weights(network: "nn.Module") -> list[str]:
    """Return the names of the parameters that each hold a matrix for every routed expert of a layer."""
    stacks = (name for name, parameter in network.named_parameters() if parameter.ndim == 3)
    return [name for name in stacks if "Experts" in type(network.get_submodule(name.rpartition(".")[0])).__name__]


def vocabulary_size(adapter: Path) -> int | None:
    """Return how many tokens an adapter's own embedding or head has, or None if it holds neither."""
    return max(_table_sizes(_weight_shapes(adapter)).values(), default=None)


def added_tokens(base: Path, adapter_vocabulary: Mapping[str, int]) -> frozenset[str]:
    """Return the tokens of an adapter's tokenizer that its base model's does not have."""
    base_tokenizer = _base_tokenizer(base)
    if base_tokenizer is None:
        return frozenset()
    return frozenset(adapter_vocabulary.keys() - base_tokenizer.get_vocab().keys())


def check_tokenizer(base: Path, adapter_vocabulary: Mapping[str, int]) -> None:
    """Fail if an adapter's tokenizer gives words other ids than its base's. It may add tokens, and rename reserved."""
    base_tokenizer = _base_tokenizer(base)
    if base_tokenizer is None:
        return
    base_vocabulary = base_tokenizer.get_vocab(with_added_tokens=False)
    moved = sum(adapter_vocabulary.get(token, token_id) != token_id for token, token_id in base_vocabulary.items())
    if moved:
        raise InputError(
            f"The adapter's tokenizer is not its base model's: {moved:,} tokens have other ids. Give the model "
            "that it was trained on with --base-model."
        )


def _base_tokenizer(base: Path) -> Tokenizer | None:
    path = base / "tokenizer.json"
    return Tokenizer.from_file(str(path)) if path.exists() else None


def _read_config(adapter: Path, network: "PreTrainedModel", weight_names: list[str]) -> "PeftConfig":
    """Return an adapter's settings, in the network's names for its layers."""
    from peft import PeftConfig

    from rowsift_services.modeling.loading import adapter_names, wrappers

    config = PeftConfig.from_pretrained(adapter)
    if config.is_prompt_learning:
        raise ValueError("it learns a prompt, and only adapters of weights are supported.")
    config.base_model_name_or_path = None
    origin = wrappers.origin_of(network)
    # With no weights to go by, an adapter of a wrapper most likely has the wrapper's names.
    decoder_name = origin.decoder_name if origin and not weight_names else names.decoder_name(weight_names)
    saved_names = adapter_names.saved_names(network, decoder_name)
    patterns.check_adapter_patterns(vars(config), list(saved_names.values()))
    if origin or decoder_name != "model":
        adapter_names.retarget(config, network, saved_names)
    return config


def _inject_on_meta(network: "PreTrainedModel", config: "PeftConfig") -> "PeftModel":
    import torch

    if hasattr(config, "init_lora_weights"):
        # Other ways to start LoRA, such as PiSSA, read the base's weights.
        config.init_lora_weights = True
    with torch.device("meta"):
        return inject(network, config)


def _table_sizes(shapes: Mapping[str, list[int]]) -> dict[str, int]:
    """Return the number of tokens in each embedding and head that the adapter holds whole, by its layer's name."""
    matches = filter(None, map(_TABLE_KEY.search, shapes))
    return {match[1]: shapes[match.string][0] for match in matches if not names.is_in_tower(match.string)}


def _weight_shapes(adapter: Path) -> dict[str, list[int]]:
    try:
        with safe_open(adapter / WEIGHTS_FILE, "numpy") as file:
            weight_names = file.keys()
            return {name: file.get_slice(name).get_shape() for name in weight_names}
    except (OSError, SafetensorError) as error:
        raise InputError(f"The adapter's weights are damaged ({error}). Save or copy them again.") from None


def _resize_embeddings(network: "PreTrainedModel", table_sizes: dict[str, int]) -> None:
    """Make room for the adapter's own tables. It must hold every table that grows, or new rows would be random."""
    base_size = len(network.get_input_embeddings().weight)
    adapter_size = max(table_sizes.values(), default=base_size)
    if adapter_size == base_size:
        return
    is_tied = network.get_output_embeddings().weight is network.get_input_embeddings().weight
    if adapter_size > base_size and len(table_sizes) < 2 and not is_tied:
        raise InputError(
            f"The adapter was trained with {adapter_size - base_size} added tokens, and holds their weights in "
            f"{min(table_sizes)} only. Give --base-model the resized model that it was trained on."
        )
    network.resize_token_embeddings(adapter_size, mean_resizing=False)


def _use_own_stop_tokens(network: "PreTrainedModel", adapter: Path) -> None:
    """Make the base stop where the adapter was taught to, if the adapter says where that is."""
    path = adapter / GENERATION_FILE
    stop_tokens = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
    if stop_tokens is not None:
        network.generation_config.eos_token_id = stop_tokens
