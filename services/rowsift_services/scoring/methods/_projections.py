"""How methods make a model's inner values small enough to whiten."""

import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Shard

if TYPE_CHECKING:
    from torch import Tensor

_LAYERS = 6


def some_layers(count: int) -> list[int]:
    """Evenly through the model, up to the last. Layer 0, the embeddings, says only which words there are."""
    return sorted({-(-(count - 1) * step // _LAYERS) for step in range(1, _LAYERS + 1)})


def bases(shard: Shard, seed: int) -> Callable[[str, int, int], "Tensor"]:
    """For a name, a size and a smaller one: at most that many random directions at right angles, on the device."""
    import torch

    return cache(lambda name, size, to: torch.as_tensor(_basis(seed, name, size, to), device=shard.model.device))


@lru_cache(maxsize=4096)
def _basis(seed: int, name: str, size: int, to: int) -> NDArray[np.float32]:
    """NumPy draws it, so that every device has the same."""
    if size <= to:
        return np.eye(size, dtype=np.float32)
    draw = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return np.linalg.qr(draw.standard_normal((size, to))).Q.astype(np.float32)
