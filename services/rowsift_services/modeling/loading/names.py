"""The names that weights have in files that were saved from a multimodal wrapper. This module loads without torch."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeVar

# What peft puts before the name of every module.
PEFT_PREFIX = "base_model.model."

# Wrappers' names for the text model's `model`. Before version 4.52, transformers used the last for most of them.
_DECODER_NAMES = ("model.language_model", "model.text_model", "language_model.model")
# The start of a wrapper's name for a text weight, with the start of the text model's own name for it.
TEXT_PREFIXES = {f"{name}.": "model." for name in _DECODER_NAMES} | {"language_model.lm_head.": "lm_head."}
# The start of the name of a weight that only images or sound pass through.
TOWER_PREFIX = r"(model\.)?(vision\w*|visual|audio\w*|embed_vision|embed_audio|multi_modal_projector|connector)\."

_Value = TypeVar("_Value")


def text_name(name: str) -> str:
    """Return the text model's own name for a module or a weight, with peft's prefix if `name` has it."""
    bare_name = name.removeprefix(PEFT_PREFIX)
    for prefix, own_prefix in TEXT_PREFIXES.items():
        if f"{bare_name}.".startswith(prefix):
            renamed = f"{bare_name}.".replace(prefix, own_prefix, 1).removesuffix(".")
            return name.removesuffix(bare_name) + renamed
    return name


def decoder_name(weight_names: Iterable[str]) -> str:
    """Return what some weights' names call the text model's `model`."""
    bare_names = [name.removeprefix(PEFT_PREFIX) for name in weight_names]
    used = (decoder for decoder in _DECODER_NAMES if any(name.startswith(f"{decoder}.") for name in bare_names))
    return next(used, "model")


def is_in_tower(name: str) -> bool:
    """Return whether a weight belongs to a part that only images or sound pass through."""
    return bool(re.match(TOWER_PREFIX, name.removeprefix(PEFT_PREFIX)))


def with_text_names(moments: Mapping[str, _Value]) -> dict[str, _Value]:
    """Return Adam's moments, whose keys are "KIND/NAME", under the text model's own names."""
    parts = ((key.partition("/"), value) for key, value in moments.items())
    return {kind + slash + text_name(name): value for (kind, slash, name), value in parts}
