"""The floating-point precision in which a model computes."""

from pathlib import Path

import torch
from torch import Tensor

from rowsift_services.modeling import matmul
from rowsift_services.modeling.devices import default_device
from rowsift_services.modeling.loading.configs import saved_dtype


def upcast(tensor: Tensor) -> Tensor:
    """Return the tensor in at least float32, for sums that bfloat16 would ruin. float64 stays as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def native_precision(base: Path) -> str:
    """Return "bfloat16" for a model that was saved in it, on a GPU that supports it, and otherwise "float32".

    A model that was saved in another precision may be ruined by bfloat16.
    """
    device = default_device()
    if device.type != "cpu" and saved_dtype(base) == torch.bfloat16 and matmul.bfloat16_is_faster(device):
        return "bfloat16"
    return "float32"
