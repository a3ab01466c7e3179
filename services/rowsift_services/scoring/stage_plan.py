"""Lays out a scoring job as stages, and each stage as shards of rows.

A stage is one of the method's passes, at one checkpoint, for one *block* of columns. There are several blocks when the
references' gradients for all the columns would not fit in memory together.

Stored shards are found by their stage's and their own index. So any change to the layout must raise a version, or a job
that was interrupted before the change would resume with the wrong records.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from rowsift.errors import InputError
from rowsift_services.data.tables import Dataset
from rowsift_services.plugins import Pass
from rowsift_services.scoring.rows import sample_indices

# A shard of an early pass may store arrays as large as the model, so those passes have few, large shards.
EARLY_SHARD_ROWS = 256
MAX_REFERENCE_SHARDS = 24


@dataclass(frozen=True)
class ScoringStage:
    """One stage of a job, by the indices of its checkpoint, its block and its pass."""

    checkpoint: int
    block: int
    pass_index: int


@dataclass(frozen=True)
class StagePlan:
    """The stages and shards of one job. They follow from the job's spec alone, so every worker finds the same."""

    passes: Sequence[Pass]
    # 1 for a method that runs no model.
    checkpoint_count: int
    pool: Dataset
    # The positions of the references in each block. A method that has no references has one empty block.
    block_references: Sequence[Sequence[int]]
    # The most shards into which a block's references are divided.
    max_reference_shards: int = MAX_REFERENCE_SHARDS

    @cached_property
    def stages(self) -> list[ScoringStage]:
        """All the stages, in the order in which they run. A shared pass runs only in each checkpoint's first block."""
        stages = []
        for checkpoint, block in product(range(self.checkpoint_count), range(self._block_count)):
            for pass_index, method_pass in enumerate(self.passes):
                if block == 0 or not method_pass.shared:
                    stages.append(ScoringStage(checkpoint, block, pass_index))
        return stages

    def count_passes_over_pool(self) -> int:
        """Return how many times the job reads the whole pool."""
        passes = (self.passes[stage.pass_index] for stage in self.stages)
        return sum(method_pass.over == "pool" and not method_pass.sample for method_pass in passes)

    def label(self, stage: ScoringStage) -> str:
        """Return the name under which a stage's progress is shown."""
        name = self.passes[stage.pass_index].name
        round_count = self.checkpoint_count * self._block_count
        if round_count == 1:
            return name
        round_number = stage.checkpoint * self._block_count + stage.block + 1
        return f"{name} ({round_number} of {round_count})"

    def shards(self, stage: ScoringStage) -> Sequence[Sequence[int]]:
        """Return the positions in each of a stage's shards: in the references if its pass is over them, or the pool."""
        method_pass = self.passes[stage.pass_index]
        if method_pass.over == "results":
            return [[]]
        if method_pass.over == "references":
            positions = self.block_references[stage.block]
            if not positions:
                raise InputError(
                    "The method has a pass over the references, but its needs_references is False. Mend it."
                )
            shard_rows = max(EARLY_SHARD_ROWS, math.ceil(len(positions) / self.max_reference_shards))
            return [positions] if method_pass.whole else _split(positions, shard_rows)
        if method_pass.sample:
            sample = sample_indices(len(self.pool), method_pass.sample)
            return [sample] if method_pass.whole else _split(sample, EARLY_SHARD_ROWS)
        if method_pass.whole:
            return [range(len(self.pool))]
        return self._last_pass_shards if self._is_last_pass(stage) else self._early_pass_shards

    def index_of_earlier_pass(self, stage: ScoringStage, pass_index: int) -> int:
        """Return the index of the stage from which `stage` reads the result of an earlier pass."""
        block = 0 if self.passes[pass_index].shared else stage.block
        return self.stages.index(ScoringStage(stage.checkpoint, block, pass_index))

    def indices_of_last_passes(self) -> list[int]:
        """Return the indices of the stages that give scores, by checkpoint and then by block."""
        return [index for index, stage in enumerate(self.stages) if self._is_last_pass(stage)]

    def _is_last_pass(self, stage: ScoringStage) -> bool:
        return stage.pass_index == len(self.passes) - 1

    @property
    def _block_count(self) -> int:
        return len(self.block_references)

    @cached_property
    def _last_pass_shards(self) -> list[range]:
        return self.pool.shards()

    @cached_property
    def _early_pass_shards(self) -> list[range]:
        return self.pool.shards(min_rows=EARLY_SHARD_ROWS, few=True)


def _split(positions: Sequence[int], size: int) -> list[Sequence[int]]:
    return [positions[start : start + size] for start in range(0, len(positions), size)]
