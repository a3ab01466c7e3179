"""Opens a torch pickle without running anything in it."""

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from rowsift.errors import InputError


def load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors and plain values, and opening it could run code. Save only those."
        ) from None
    except (OSError, RuntimeError, EOFError) as error:
        raise InputError(f"Cannot read {path} as a torch file: {str(error)[:200]}. Save or copy it again.") from None


def convert_scores(source: Path, output: Path) -> None:
    """From a tensor, or lists of numbers or of tensors, to a JSON array."""
    try:
        text = json.dumps(load(source), default=torch.Tensor.tolist)
    except TypeError:
        text = ""
    if not text.startswith("["):
        raise InputError(f"{source} is not a tensor or a list of scores. Save the scores alone.")
    output.write_text(text)
