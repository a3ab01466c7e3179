"""Reads a model's configuration from its folder."""

from pathlib import Path

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from rowsift.errors import InputError


def read_config(base: Path) -> PreTrainedConfig:
    """Return a model's config. That of a multimodal wrapper holds its text model's, in `get_text_config()`."""
    try:
        return AutoConfig.from_pretrained(base, trust_remote_code=False)
    except StrictDataclassError as error:
        cause = " ".join(str(error.__cause__ or error).split()).removesuffix(".")
        raise InputError(f"The model's config.json has a wrong value: {cause}. Correct it in that file.") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Cannot load the model's configuration: {cause} Give another model.") from error


def context_length(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that a model can read, if it has a limit."""
    text_config = config.get_text_config()
    return getattr(text_config, "max_position_embeddings", getattr(text_config, "max_seq_len", None))


def saved_dtype(base: Path) -> torch.dtype | None:
    """Return the precision in which a model's text weights were saved, if its config says."""
    config = read_config(base)
    return config.get_text_config().dtype or config.dtype
