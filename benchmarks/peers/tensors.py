"""Models, rows and a loss for the tools that take tensors, set up so that each is at its fastest."""

import re
from functools import cache

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.peers.jobs import Pairs, PeerWorkload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IGNORED = -100

_load_tokenizer = cache(AutoTokenizer.from_pretrained)


def load(name: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).eval()


def encode(job: PeerWorkload, rows: Pairs) -> list[dict[str, list[int]]]:
    """Return each row's `input_ids`, and `labels` in which only the completion and end-of-text count."""
    tokenizer = _load_tokenizer(job.model)
    encoded = []
    for row in rows:
        tokens = tokenizer(row["prompt"] + row["completion"] + tokenizer.eos_token, return_offsets_mapping=True)
        labels = []
        for token_id, (_, end) in zip(tokens.input_ids, tokens.offset_mapping, strict=True):
            labels.append(token_id if end > len(row["prompt"]) else IGNORED)
        encoded.append({"input_ids": tokens.input_ids, "labels": labels})
    return encoded


def sort_by_length(job: PeerWorkload, rows: Pairs) -> tuple[list[dict[str, Tensor]], Tensor]:
    """Return the rows from the longest down, so that batches have little padding, and where each original now is."""
    encoded = encode(job, rows)
    order = torch.tensor([len(row["labels"]) for row in encoded]).argsort(descending=True, stable=True)
    return [_as_tensors(**encoded[index]) for index in order], order.argsort()


def _as_tensors(input_ids: list[int], labels: list[int]) -> dict[str, Tensor]:
    """Return a row as the model's inputs and its loss's weights. The last token is only predicted, and not read."""
    targets = torch.tensor(labels[1:]) != IGNORED
    ids = torch.tensor(input_ids)
    read = {"input_ids": ids[:-1], "attention_mask": torch.ones_like(ids[:-1])}
    return read | {"following": ids[1:], "weights": targets / targets.sum()}


def pad_batch(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: nn.utils.rnn.pad_sequence([row[name] for row in rows], batch_first=True) for name in rows[0]}


def loss(model: PreTrainedModel, batch: dict[str, Tensor]) -> Tensor:
    """Return the sum of the rows' mean losses, with the output head run on targets alone."""
    targets = batch["weights"] > 0
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, states: states[0][targets]):
        logits = model(input_ids=batch["input_ids"], position_ids=batch.get("position_ids"), use_cache=False).logits
    token_losses = nn.functional.cross_entropy(logits, batch["following"][targets], reduction="none")
    return token_losses @ batch["weights"][targets]


class _Bias(nn.Module):
    """Adds a constant bias."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.register_buffer("bias", bias.detach())

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


def load_with_layers(job: PeerWorkload) -> tuple[PreTrainedModel, list[str]]:
    """Return the model with only the job's weights unfrozen, and their layers' names.

    dattri-llm and kronfluence always score a layer's bias, so it is moved out into a layer of its own.
    """
    model = load(job.model).requires_grad_(False)
    names = []
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and re.search(job.layers or "", name):
            after = [] if layer.bias is None else [_Bias(layer.bias)]
            layer.bias = None
            model.set_submodule(name, nn.Sequential(layer.requires_grad_(True), *after))
            names.append(f"{name}.0")
    return model.eval(), names
