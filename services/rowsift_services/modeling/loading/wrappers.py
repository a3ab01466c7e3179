"""Takes the text model out of a multimodal wrapper, such as Gemma 3, Mistral 3 or Qwen3.5.

transformers loads the wrapper, since only it knows each checkpoint's layout. The wrapper's decoder and head are then
put into a plain causal language model, and the rest is dropped. So everything else in Rowsift sees a text config, and
layers named `model.layers.N`.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from rowsift.errors import InputError

_ORIGIN_ATTRIBUTE = "rowsift_origin"


@dataclass(frozen=True)
class Origin:
    """Where a text model stood in its wrapper."""

    # The wrapper's class, such as "Gemma3ForConditionalGeneration".
    wrapper_class: str
    # The wrapper's names for the modules `model` and `lm_head`.
    decoder_name: str
    head_name: str
    # Its names for the modules that were dropped, such as its vision tower.
    dropped_names: tuple[str, ...]
    # Whether transformers has a class for the text model alone, without which that cannot be saved.
    stands_alone: bool

    def name_in_wrapper(self, name: str) -> str:
        """Return the wrapper's name for one of the text model's modules or weights."""
        first, dot, rest = name.partition(".")
        return {"model": self.decoder_name, "lm_head": self.head_name}.get(first, first) + dot + rest


def is_wrapper(config: PreTrainedConfig) -> bool:
    """Return whether a config is of a model that holds a text model beside others."""
    return "text_config" in config.sub_configs and not config.is_encoder_decoder


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM]:
    """Return the class that loads a causal language model whole."""
    if is_wrapper(config) and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    return AutoModelForCausalLM


def origin_of(network: nn.Module) -> Origin | None:
    """Return where a network came from, or None if it was not taken out of a wrapper."""
    return getattr(network, _ORIGIN_ATTRIBUTE, None)


def text_weight_names(wrapper: PreTrainedModel) -> set[str]:
    """Return a wrapper's names for the weights of its text model."""
    prefixes = tuple(f"{_name_of(part, wrapper)}." for part in _text_parts(wrapper))
    return {name for name in wrapper.state_dict() if name.startswith(prefixes)}


def text_model(wrapper: PreTrainedModel) -> PreTrainedModel:
    """Return a causal language model that shares a wrapper's text weights, and gives the same logits."""
    decoder, head = _text_parts(wrapper)
    decoder_name = _name_of(decoder, wrapper)
    head_name = _name_of(head, wrapper)
    # A wrapper's own setting overrides its text model's.
    decoder.config.tie_word_embeddings = head.weight is decoder.get_input_embeddings().weight
    for network, stands_alone in _empty_models(decoder):
        network.config = decoder.config
        network.model = decoder
        network.lm_head = head
        with torch.device("meta"):
            network.post_init()
        network.generation_config = wrapper.generation_config
        if _gives_same_logits(network.eval(), wrapper):
            dropped_names = tuple(_names_beside(wrapper, [decoder_name, head_name]))
            origin = Origin(type(wrapper).__name__, decoder_name, head_name, dropped_names, stands_alone)
            setattr(network, _ORIGIN_ATTRIBUTE, origin)
            return network
    raise InputError(
        f"The text model inside {type(wrapper).__name__} gives other results when it is run alone. Give another model."
    )


def _text_parts(wrapper: PreTrainedModel) -> tuple[PreTrainedModel, nn.Module]:
    """Return a wrapper's decoder and its head."""
    embedding = wrapper.get_input_embeddings()
    stacks = (
        module for module in wrapper.modules() if isinstance(module, PreTrainedModel) and hasattr(module, "layers")
    )
    decoder = next((stack for stack in stacks if embedding in stack.children()), None)
    head = wrapper.get_output_embeddings()
    if decoder is None or head is None:
        raise InputError(f"Cannot find the text model inside {type(wrapper).__name__}. Give a causal language model.")
    return decoder, head


def _empty_models(decoder: PreTrainedModel) -> Iterator[tuple[PreTrainedModel, bool]]:
    """Yield weightless causal language models that could hold a decoder, each with whether it is the decoder's own.

    Many decoders, such as Qwen3-VL's, have none of their own. Llama's serves, since it only adds a linear head.
    """
    if type(decoder.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        with torch.device("meta"):
            own = AutoModelForCausalLM.from_config(copy.deepcopy(decoder.config))
        if {name for name, _ in own.named_children()} == {"model", "lm_head"} and type(own.model) is type(decoder):
            yield own, True
    with torch.device("meta"):
        plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=0))
    yield plain, False


def _gives_same_logits(network: PreTrainedModel, wrapper: PreTrainedModel) -> bool:
    """Return whether two models with one decoder agree. They may scale or cap its input and output differently."""
    if network.device.type == "meta":
        return True
    ids = torch.tensor([[5, 6, 7]], device=network.device)
    with torch.no_grad(), _without_blocks(network.model):
        try:
            expected = wrapper(input_ids=ids, use_cache=False).logits
        except (TypeError, ValueError) as error:
            raise InputError(f"{type(wrapper).__name__} cannot read text alone ({error}). Give another.") from error
        logits = network(input_ids=ids, use_cache=False).logits
    return logits.shape == expected.shape and torch.allclose(logits.float(), expected.float(), equal_nan=True)


@contextmanager
def _without_blocks(decoder: PreTrainedModel) -> Iterator[None]:
    """Skip a decoder's blocks, which would be slow to run before they are on their device."""
    blocks = decoder.layers
    decoder.layers = nn.ModuleList()
    try:
        yield
    finally:
        decoder.layers = blocks


def _name_of(part: nn.Module, wrapper: nn.Module) -> str:
    return next(name for name, module in wrapper.named_modules() if module is part)


def _names_beside(module: nn.Module, kept_names: list[str], prefix: str = "") -> Iterator[str]:
    """Yield the names of the outermost modules that are not kept, and hold none that is."""
    for child_name, child in module.named_children():
        name = prefix + child_name
        if any(kept.startswith(f"{name}.") for kept in kept_names):
            yield from _names_beside(child, kept_names, f"{name}.")
        elif name not in kept_names:
            yield name
