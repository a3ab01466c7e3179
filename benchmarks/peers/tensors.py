"""Models, rows and a loss for the tools that take tensors, set up so that each is at its fastest."""

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers.jobs import Job, Rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IGNORED = -100

tokenizer = cache(AutoTokenizer.from_pretrained)


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()


def encode(job: Job, rows: Rows) -> list[dict[str, list[int]]]:
    split, encoded = tokenizer(job.model), []
    for row in rows:
        tokens = split(row["prompt"] + row["completion"] + split.eos_token, return_offsets_mapping=True)
        ends = (end for _, end in tokens.offset_mapping)
        labels = [one if end > len(row["prompt"]) else IGNORED for one, end in zip(tokens.input_ids, ends, strict=True)]
        encoded.append({"input_ids": tokens.input_ids, "labels": labels})
    return encoded


def by_length(job: Job, rows: Rows) -> tuple[list[dict[str, Tensor]], Tensor]:
    """The rows from the longest down, so that batches have little padding, and where each original row now is."""
    encoded = encode(job, rows)
    order = torch.tensor([len(one["labels"]) for one in encoded]).argsort(descending=True, stable=True)
    return [_as_tensors(**encoded[index]) for index in order], order.argsort()


def _as_tensors(input_ids: list[int], labels: list[int]) -> dict[str, Tensor]:
    """The last token is only predicted, so it is not read."""
    targets = torch.tensor(labels[1:]) != IGNORED
    ids = torch.tensor(input_ids)
    read = {"input_ids": ids[:-1], "attention_mask": torch.ones_like(ids[:-1])}
    return read | {"following": ids[1:], "weights": targets / targets.sum()}


def padded(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: nn.utils.rnn.pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}


def loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """The sum of the rows' mean losses, with the output head run on targets alone."""
    targets = batch["weights"] > 0
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, states: states[0][targets]):
        logits = model(input_ids=batch["input_ids"], position_ids=batch.get("position_ids"), use_cache=False).logits
    return (
        nn.functional.cross_entropy(logits, batch["following"][targets], reduction="none") @ batch["weights"][targets]
    )


class _Bias(nn.Module):
    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("bias", bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


def with_layers(job: Job) -> tuple[Any, list[str]]:
    """The model with only the job's weights unfrozen, and their layers' names.

    dattri-llm and kronfluence always score a layer's bias, so it is moved out into a layer of its own.
    """
    model, names = load(job.model).requires_grad_(False), []
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and re.search(job.layers or "", name):
            after = [] if layer.bias is None else [_Bias(layer.bias)]
            layer.bias = None
            model.set_submodule(name, nn.Sequential(layer.requires_grad_(True), *after))
            names.append(f"{name}.0")
    return model.eval(), names
