"""Makes and searches an index of a pool's gradients.

The index has a *sketch* of each row: a random projection of its gradient, scaled to length 1 and stored as a byte for
each dimension. The dot product of two sketches estimates the cosine of the two gradients.
"""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Arrays
from rowsift_services.scoring.rows import UsableRows

if TYPE_CHECKING:
    from torch import Tensor

    from rowsift_services.modeling.gradients.capture import Gradients
    from rowsift_services.modeling.gradients.sketches import Sketcher

# A file has an array of this name if its sketches fold stacks of experts.
_FOLDED = "folded"


def make_sketcher(dimensions: int, *, folds_stacks: bool = True) -> "Sketcher":
    """Return what projects gradients to so many dimensions, on the model's device."""
    from rowsift_services.modeling.devices import default_device
    from rowsift_services.modeling.gradients.sketches import Sketcher

    return Sketcher(dimensions, default_device(), folds_stacks=folds_stacks)


def sketch_rows(
    sketcher: "Sketcher", gradients: "Gradients", rows: UsableRows, advance: Callable[[int], None] = lambda _: None
) -> "Tensor":
    """Return a sketch for each entry, on the CPU. It is NaN for a row that is skipped.

    A long row's sketch is the weighted mean of its windows', so its products estimate the mean of their cosines.
    """
    import torch

    window_sketches = sketcher.sketch(gradients, rows.encoded, advance).cpu().numpy()
    return torch.as_tensor(rows.mean_by_row(window_sketches), dtype=torch.float32)


def make_part(rows: UsableRows, sketches: "Tensor", *, is_folded: bool) -> Arrays:
    """Return the arrays of one of an index's files. A row whose sketch is not finite is left out, and marked."""
    from rowsift_services.modeling.gradients.sketches import quantise

    is_finite = sketches.isfinite().all(1).numpy()
    rows.skip_where(~is_finite, "its gradient is not finite")
    quantised, scales = quantise(sketches[is_finite])
    positions = np.array([entry.position for entry in rows.entries], np.int64)
    part = {"sketches": quantised.numpy(), "scales": scales.numpy(), "rows": positions[is_finite]}
    return {**part, _FOLDED: np.array(True)} if is_folded else part


def search(
    part_files: Iterable[Path], pool_rows: int, gradients: "Gradients", answer: UsableRows
) -> NDArray[np.float64]:
    """Return each pool row's estimated cosine with an answer, or NaN if the row is not indexed."""
    import safetensors.torch

    from rowsift_services.modeling.gradients.sketches import cosines

    @cache
    def sketch_answer(dimensions: int, is_folded: bool) -> "Tensor":
        return sketch_rows(make_sketcher(dimensions, folds_stacks=is_folded), gradients, answer)[0]

    estimates = np.full(pool_rows, np.nan)
    for file in part_files:
        part = safetensors.torch.load_file(file)
        positions = part["rows"].numpy()
        if len(positions):
            query = sketch_answer(part["sketches"].shape[1], _FOLDED in part)
            estimates[positions] = cosines(part["sketches"], part["scales"], query).numpy()
    return estimates
