"""Ordinary torch and transformers, as anyone would write it. Rowsift's values and speed are compared with this."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel

from rowsift_services.modeling.devices import default_device
from rowsift_services.modeling.encoding.encoder import Encoded

_IGNORED_LABEL = -100


def load(folder: Path, precision: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, precision)).to(default_device())


def token_losses(network: nn.Module, row: Encoded) -> Tensor:
    """Return the cross-entropy of each of a row's targets, from a pass over that row alone."""
    ids = torch.as_tensor(row.ids, dtype=torch.long, device=default_device())
    logits = network(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    losses = nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    return losses[torch.as_tensor(row.targets[1:], device=ids.device)]


def gradient(network: nn.Module, loss: Tensor) -> Sequence[Tensor]:
    """Return a loss's gradient for every parameter that is not frozen."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.autograd.grad(loss, parameters, materialize_grads=True)


def dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Return the dot product of two gradients."""
    return sum((left.float() * right.float()).sum().double() for left, right in zip(first, second, strict=True))


def cosine(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    return float(dot(first, second) / (dot(first, first) * dot(second, second)).sqrt())


def padded_batches(rows: Sequence[Encoded], budget: int) -> Iterator[dict[str, Tensor]]:
    """Yield a model's arguments for batches of up to `budget` tokens. Rows are sorted, so that little is padding."""
    remaining = sorted(rows, key=lambda row: -len(row.ids))
    while remaining:
        count = max(1, budget // len(remaining[0].ids))
        batch, remaining = remaining[:count], remaining[count:]
        ids = pad_sequence([torch.as_tensor(row.ids, dtype=torch.long) for row in batch], batch_first=True)
        is_target = pad_sequence([torch.as_tensor(row.targets) for row in batch], batch_first=True)
        labels = ids.where(is_target, _IGNORED_LABEL)
        # Padding on the right needs no mask under causal attention, and without one the fastest kernel is used.
        yield {"input_ids": ids.to(default_device()), "labels": labels.to(default_device())}
