"""Recognises how a checkpoint's weights were quantised. This module loads without torch."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rowsift.errors import InputError

# The formats of bitsandbytes, which stay packed in memory. "mxfp4" and "fp8" are dequantised as they are loaded.
PACKED_FORMATS = ("nf4", "fp4", "int8")
# The tensors that a quantised checkpoint keeps beside its weights.
_SCALES = re.compile(r".*(\.(weight\..+|SCB|weight_format|(weight|input|activation)_scale)|_proj_scales|_scale_inv)")
# How many 4-bit weights one entry holds, by safetensors' name for the dtype that bitsandbytes has saved them as.
_WEIGHTS_PER_ENTRY = {"U8": 2, "I8": 2, "F16": 4, "BF16": 4, "F32": 8}


def saved_config(base: Path) -> dict[str, object]:
    """Return the values in a model's config.json, or none if transformers would not be able to read them either."""
    try:
        return dict(json.loads((base / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def quantization_settings(config: Mapping[str, object]) -> Mapping[str, object]:
    """Return what a config says of its quantisation. A multimodal model may say it in its text model's part."""
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and (settings := part.get("quantization_config") or part.get("quantization")):
            return settings if isinstance(settings, Mapping) else {"quant_method": settings}
    return {}


def stored_format(config: Mapping[str, object], name: str = "The model") -> str | None:
    """Return "nf4", "fp4", "int8", "mxfp4" or "fp8" for a quantised checkpoint, and None for any other.

    Refuse a format that Rowsift cannot read. `name` is what the message calls the model.
    """
    settings = quantization_settings(config)
    if not settings:
        return None
    method = settings.get("quant_method")
    if method in ("mxfp4", "fp8"):
        return str(method)
    # Early versions of transformers named no method for bitsandbytes.
    if method in ("bitsandbytes", None):
        kind = settings.get("bnb_4bit_quant_type", "fp4")
        if settings.get("load_in_4bit") and kind in ("nf4", "fp4"):
            return str(kind)
        if settings.get("load_in_8bit"):
            return "int8"
    how = f"with {method}" if method else "in a format that it does not name"
    raise InputError(
        f"{name} is quantised {how}, and Rowsift reads only bitsandbytes' 4-bit and 8-bit weights, MXFP4 and FP8. Give "
        "the model that it was made from (for an adapter, with --base-model), and add --quantization nf4."
    )


def held_format(stored: str | None, requested: str | None) -> str | None:
    """Return the format in which a checkpoint's weights are held in memory, or None if they are not quantised there."""
    return requested or (stored if stored in PACKED_FORMATS else None)


def count_weights(headers: Mapping[str, tuple[Sequence[int], str]]) -> int:
    """Count a checkpoint's weights, packed or not, from the shape and the dtype of each tensor in its files."""
    count = 0
    for name, (shape, dtype) in headers.items():
        if f"{name}.absmax" in headers or name.endswith("_proj_blocks"):
            count += math.prod(shape) * _WEIGHTS_PER_ENTRY.get(dtype, 1)
        # Older checkpoints also hold each layer's causal mask, which has four axes.
        elif len(shape) < 4 and not _SCALES.fullmatch(name):
            count += math.prod(shape)
    return count
