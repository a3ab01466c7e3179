"""Between a pass's stored arrays and the tensors that gradients are worked on with."""

from typing import TYPE_CHECKING, Any

from rowsift_services.plugins import Arrays, Shard

if TYPE_CHECKING:
    from torch import Tensor

# No parameter has this name.
ROWS = "#rows"


def on_device(arrays: Arrays, shard: Shard) -> dict[str, "Tensor"]:
    import torch

    return {name: torch.as_tensor(value, device=shard.model.device) for name, value in arrays.items()}


def add(totals: dict[str, "Tensor"], name: str, value: "Tensor") -> None:
    totals[name] = totals[name].add_(value) if name in totals else value


def stored(totals: dict[str, "Tensor"], shard: Shard) -> dict[str, Any]:
    """With the number of rows that went into them."""
    return {name: value.cpu().numpy() for name, value in totals.items()} | {ROWS: len(shard.positions)}
