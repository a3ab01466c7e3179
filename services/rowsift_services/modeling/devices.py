"""The device on which a model computes, and how values get there."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def default_device() -> torch.device:
    """Return this process's GPU if it has one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a few values from the host, such as indices or counts, as a tensor on a device.

    Hot loops use this. `torch.tensor(values, device=...)`, `new_tensor` and indexing by a list each make the host wait
    until a GPU has finished all that it was given, and the GPU then stands idle until more work arrives.
    """
    on_host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        # Only pinned memory is copied in the background.
        on_host = on_host.pin_memory()
    return on_host.to(device, non_blocking=True)
