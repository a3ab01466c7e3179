"""Describes a job by the few facts that decide how much memory it needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

# The shape of each scored parameter, by its name.
Shapes = Mapping[str, Sequence[int]]


class HoldsMemory(Protocol):
    """A way to score rows, as every `plugins.Method` is."""

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        """Return the bytes that it keeps on the device while it scores some columns in one pass."""

    def host_bytes(self, shapes: Shapes, rows: int | None) -> int:
        """Return the bytes of the host's memory that it needs between passes."""


@dataclass(frozen=True)
class WholeGradients:
    """Holds one gradient in float32 for each column, as `grad-sim` and `trace` do."""

    def held_bytes(self, shapes: Shapes, columns: int) -> int:
        return 4 * columns * sum(math.prod(shape) for shape in shapes.values())

    def host_bytes(self, shapes: Shapes, rows: int | None) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What every job that runs a model has."""

    # The most tokens that the model reads as one sequence.
    longest_row: int = 2048
    # How many rows there are, if that is known. A small job may never fill a batch.
    rows: int | None = None
    # "auto", "float32" or "bfloat16".
    precision: str = "auto"
    # Whether the planner may choose or suggest bfloat16.
    allows_bfloat16: bool = True
    quantization: str | None = None
    # The user's own `--batch-tokens`, which the planner then leaves alone.
    batch_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Inference(Workload):
    """Forward passes only: evaluation, and the methods that read losses, hidden states or a judge's verdict."""

    # Whether it writes text, and so keeps keys and values. `longest_row` then includes the new tokens.
    generates: bool = False
    # Whether it reads the hidden states of every layer.
    reads_all_layers: bool = False
    # Whether "auto" may be float32 even where the model is faster in bfloat16, as it may for a scoring method.
    checks_precision: bool = False
    # Whether the model is one for sequence classification.
    is_classifier: bool = False


@dataclass(frozen=True, kw_only=True)
class Training(Workload):
    """Fine-tuning with AdamW. The fields are those of the training settings."""

    tuning: Literal["lora", "full"] = "lora"
    lora_rank: int = 16
    lora_modules: str = "all-linear"
    lora_dropout: float = 0
    # The rows in one step.
    batch_size: int = 8
    # How many devices train together.
    processes: int = 1
    # Whether the model or its adapter drops out. The masks follow the batches, so then those are kept if they can be.
    has_dropout: bool = False


@dataclass(frozen=True, kw_only=True)
class GradientScoring(Workload):
    """Backward passes over a frozen model: the gradient methods, `index` and `trace`."""

    # The value of `--parameters`.
    parameters: str = "all"
    # Whether the user left `parameters` unset, so that the planner may choose fewer.
    has_default_parameters: bool = False
    # How many columns of scores there are: one for a mean, one for each reference in a matrix, and none for an index.
    columns: int = 1
    # The user's own `--block`: how many columns are scored in one pass.
    block: int | None = None
    # It says what is held beside the model and the batch.
    method: HoldsMemory = WholeGradients()
    # Whether it also divides scores among a row's tokens, as `trace` does.
    scores_tokens: bool = False
