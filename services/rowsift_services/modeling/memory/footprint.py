"""Measures what a model's weights and activations take, without any weights, on the meta device."""

from functools import lru_cache
from pathlib import Path

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from rowsift_services.modeling.gradients.selection import select_parameters
from rowsift_services.modeling.loading.weights import Network
from rowsift_services.modeling.settings import LoadSpec


class Footprint:
    """The sizes of one model, as it is held in one precision."""

    def __init__(self, network: Network, value_bytes: int) -> None:
        self.network = network
        self.value_bytes = value_bytes
        self.vocabulary, self.width = network.get_output_embeddings().weight.shape
        self.parameter_count = sum(parameter.numel() for parameter in network.parameters())
        linear = [module.weight for module in network.modules() if isinstance(module, nn.Linear | Conv1D)]
        self.linear_sides = sum(sum(weight.shape) for weight in linear) - self.vocabulary - self.width
        self.blocks = network.config.get_text_config().num_hidden_layers

    @staticmethod
    @lru_cache(maxsize=8)
    def measure(base: Path, adapter: Path | None, load_spec: LoadSpec) -> "Footprint":
        """Return a model's footprint. It reads only the configuration in a folder, which must never change."""
        dtype = getattr(torch, load_spec.precision)
        with torch.device("meta"):
            network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base), dtype=dtype)
        return Footprint(network, dtype.itemsize)

    def scored_count(self, selector: str) -> int:
        """Return how many weights a value of `--parameters` chooses."""
        if selector == "lora":
            return 16 * self.linear_sides
        return sum(parameter.numel() for parameter in select_parameters(self.network, selector).values())
