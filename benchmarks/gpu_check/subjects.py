"""The models that are checked, in their real shapes and in small ones for a CPU."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from benchmarks import random_models, shapes
from benchmarks.model_jobs import PlannedJob
from rowsift_services.modeling.devices import default_device
from rowsift_services.modeling.memory.planner import Planner
from rowsift_services.modeling.memory.plans import DeviceMemory
from rowsift_services.modeling.memory.workloads import Workload

# What a measurement returns. One with `passed` is a test, and any other only reports.
Figures = dict[str, object]
Measurements = dict[str, Callable[[], Figures]]

_CONFIGS = {
    "1b": shapes.llama_1b,
    "8b": shapes.llama_8b,
    # A quarter of Qwen3-30B-A3B's layers make 8 billion parameters, so plain autograd still fits beside them.
    "experts": lambda: shapes.qwen_30b_a3b(layers=12),
}
MODELS = list(_CONFIGS)
_SMALL_SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "moe_intermediate_size": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_SHALLOW_LAYERS = 2
# On a CPU, jobs are planned as if for a GPU of this size.
_PRETENDED_GPU_BYTES = 80 * 10**9


@dataclass(frozen=True)
class Subject:
    """One of `MODELS`, and how much work to give it."""

    name: str
    is_small: bool
    # Where its weights are saved, so that the next part finds them.
    cache: Path

    @property
    def longest_row(self) -> int:
        return 64 if self.is_small else 2048

    @property
    def timed_rows(self) -> int:
        return 8 if self.is_small else 256

    def folder(self, *, shallow: bool = False) -> Path:
        """Return the saved model. A shallow one has only two layers, and so fits in float32 with its gradients."""
        folder = self.cache / f"{self.name}{'-small' * self.is_small}{'-shallow' * shallow}"
        if not folder.exists():
            # A part that is stopped half-way must not leave something that passes for a model.
            unfinished = folder.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            random_models.save_with_weights(unfinished, self._config(shallow)).rename(folder)
        return folder

    def plan(self, workload: Workload, *, shallow: bool = False, cap_bytes: int | None = None) -> PlannedJob:
        """Plan a job as a server would for this GPU, or for one with `cap_bytes`."""
        folder = self.folder(shallow=shallow)
        on_gpu = default_device().type == "cuda"
        total_bytes = cap_bytes or (torch.cuda.mem_get_info()[1] if on_gpu else _PRETENDED_GPU_BYTES)
        # A batch of the size that suits a GPU would keep a CPU busy for too long.
        batch_tokens = 4 * self.longest_row if self.is_small else None
        workload = replace(workload, longest_row=self.longest_row, batch_tokens=batch_tokens)
        return PlannedJob(folder, Planner(folder, None, DeviceMemory(total_bytes, is_gpu=True)).resolve(workload))

    def _config(self, shallow: bool) -> PreTrainedConfig:
        config = _CONFIGS[self.name]()
        if self.is_small:
            config.update({name: size for name, size in _SMALL_SIZES.items() if hasattr(config, name)})
        if shallow:
            config.num_hidden_layers = _SHALLOW_LAYERS
        return config
