"""What one model's weights and activations take, found from its configuration alone."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from rowsift_services.modeling import lora_targets
from rowsift_services.modeling.gradients.selection import select_parameters
from rowsift_services.modeling.library_internals import transformer_blocks
from rowsift_services.modeling.loading import configs, weights
from rowsift_services.modeling.loading.quantization import stored_bytes
from rowsift_services.modeling.loading.quantized_weight import QuantizedWeight
from rowsift_services.modeling.memory.activations import BlockMemory, PassKind, measure_blocks
from rowsift_services.modeling.memory.workloads import Shapes, Training
from rowsift_services.modeling.settings import LoadSpec

# The model is built in torch's default precision, since transformers changes that for every thread to build in another.
_ON_META = LoadSpec("float32", device="meta")
# Rows are measured at a multiple of this length, so that jobs with similar rows share one measurement.
_LENGTH_STEP = 128
# The settings by which a model scales or caps its head's output.
_LOGIT_SETTINGS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


class LoraSize(NamedTuple):
    """The shapes of an adapter's parameters, and how many weights of routed experts it adapts."""

    shapes: Shapes
    adapted_expert_count: int


class Footprint:
    """The sizes of one model, with or without quantisation. Its network is on the meta device."""

    def __init__(self, base: Path, adapter: Path | None, quantization: str | None, is_classifier: bool) -> None:
        self._base = base
        self._adapter = adapter
        load_spec = replace(_ON_META, quantization=quantization)
        self._network: PreTrainedModel = (
            weights.load_classifier(base, load_spec) if is_classifier else weights.load_causal_lm(base, None, load_spec)
        )
        # It guards the network, whose precision each measurement sets.
        self._lock = threading.Lock()
        self._measured: dict[tuple[str, int, PassKind], Sequence[BlockMemory]] = {}
        self._shapes: dict[str, Shapes] = {}
        self._lora_targets: dict[str, lora_targets.LoraTargets] = {}

        parameters = list(self._network.parameters())
        packed = [parameter for parameter in parameters if isinstance(parameter, QuantizedWeight)]
        self.weight_count = sum(parameter.numel() for parameter in parameters)
        self._packed_count = sum(parameter.numel() for parameter in packed)
        self._packed_bytes = sum(map(stored_bytes, packed))
        # A quantised weight is decoded whole each time that it is used.
        self.largest_packed_count = max((parameter.numel() for parameter in packed), default=0)
        _unpack(self._network)
        # A layer with a matrix then keeps its input, as it does for an adapter and for a row's own gradient.
        for parameter in self._network.parameters():
            parameter.requires_grad_(parameter.ndim > 1)

        config = self._network.config.get_text_config()
        self.vocabulary, self.width = self._network.get_input_embeddings().weight.shape
        self.attention_heads: int = getattr(config, "num_attention_heads", 0)
        head = self._network.get_output_embeddings()
        self.is_head_tied = head is not None and head.weight is self._network.get_input_embeddings().weight
        self.changes_logits = any(getattr(config, name, None) not in (None, 1) for name in _LOGIT_SETTINGS)

        blocks = set(transformer_blocks(self._network))
        self.block_names = [name for name, module in self._network.named_modules() if module in blocks]
        block_counts = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks]
        self.largest_block_count = max(block_counts, default=self.weight_count)
        sizes_in_blocks = (parameter.numel() for block in blocks for parameter in block.parameters())
        self.largest_parameter_in_block = max(sizes_in_blocks, default=0)
        self.count_outside_blocks = self.weight_count - sum(block_counts)

    @staticmethod
    @lru_cache(maxsize=8)
    def shared(base: Path, adapter: Path | None, quantization: str | None, is_classifier: bool) -> "Footprint":
        """Return a cached footprint, for folders that never change."""
        return Footprint(base, adapter, quantization, is_classifier)

    @cached_property
    def saved_dtype(self) -> torch.dtype | None:
        """The precision of the weights in the model's files, if its configuration says."""
        return configs.saved_dtype(self._base)

    def weight_bytes(self, value_bytes: int) -> int:
        """Return the memory of the base model's weights, when each that is not quantised takes `value_bytes`."""
        return self._packed_bytes + value_bytes * (self.weight_count - self._packed_count)

    @cached_property
    def adapter_count(self) -> int:
        """How many weights the model's adapter has."""
        return count_weights(self.shapes("all")) - self.weight_count if self._adapter else 0

    def new_lora(self, rank: int, modules: str) -> LoraSize:
        """Return the size of a new adapter, for values of `--lora-rank` and `--lora-modules`."""
        if modules not in self._lora_targets:
            names = [name.strip() for name in modules.split(",")]
            self._lora_targets[modules] = lora_targets.choose(self._network, names)
        targets = self._lora_targets[modules]
        experts = {name: self._network.get_parameter(name) for name in targets.parameters}
        matrices = {name: self._network.get_parameter(f"{name}.weight") for name in targets.modules} | experts
        shapes = {
            f"{name}.{side}": (*weight.shape[:-2], rank, weight.shape[side])
            for name, weight in matrices.items()
            for side in (-2, -1)
        }
        return LoraSize(shapes, sum(weight.numel() for weight in experts.values()))

    def shapes(self, selector: str) -> Shapes:
        """Return the shapes of the parameters that a value of `--parameters` chooses.

        For a model with no adapter, "lora" stands for the one that a workflow's training would add by default.
        """
        if selector == "lora" and not self._adapter:
            return self.new_lora(Training.lora_rank, Training.lora_modules).shapes
        if selector not in self._shapes:
            chosen = select_parameters(self._adapted_network, selector)
            self._shapes[selector] = {name: tuple(parameter.shape) for name, parameter in chosen.items()}
        return self._shapes[selector]

    def includes_head(self, selector: str) -> bool:
        """Return whether a value of `--parameters` chooses the output head, or anything else as tall as it."""
        return any(self.vocabulary in shape for shape in self.shapes(selector).values())

    def blocks(self, precision: str, length: int, kind: PassKind) -> Sequence[BlockMemory]:
        """Return what each block needs for each token of rows of some length."""
        key = (precision, math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP, kind)
        with self._lock:
            if key not in self._measured:
                self._measured[key] = measure_blocks(self._network.to(getattr(torch, precision)), *key[1:])
            return self._measured[key]

    @cached_property
    def _adapted_network(self) -> weights.Network:
        return weights.load_causal_lm(self._base, self._adapter, _ON_META) if self._adapter else self._network


def count_weights(shapes: Shapes) -> int:
    """Return how many weights some parameters have."""
    return sum(math.prod(shape) for shape in shapes.values())


def _unpack(network: nn.Module) -> None:
    """Put plain weights in place of a network's quantised ones, so that decoding is not taken for activations."""
    for module in network.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if isinstance(parameter, QuantizedWeight):
                setattr(module, name, nn.Parameter(torch.empty(parameter.shape, device="meta")))
