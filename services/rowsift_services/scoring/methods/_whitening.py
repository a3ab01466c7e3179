"""Projects a model's inner values to a few dimensions, and whitens them.

Whitening maps vectors so that their covariance over the pool becomes the identity. Directions in which all rows vary
then stop dominating a cosine, and what is unusual about a row counts.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import Shard
from rowsift_services.scoring.methods._common import generator_for

if TYPE_CHECKING:
    from torch import Tensor

LAYERS_READ = 6


def spaced_layers(layer_count: int) -> list[int]:
    """Return the indices of up to six layers, evenly spaced and ending with the last.

    Layer 0 is left out. It is the embeddings, which say only which words there are.
    """
    last = layer_count - 1
    return sorted({math.ceil(last * step / LAYERS_READ) for step in range(1, LAYERS_READ + 1)})


@lru_cache(maxsize=4096)
def random_projection(seed: int, name: str, width: int, max_width: int) -> NDArray[np.float32]:
    """Return [width, max_width] random orthonormal directions, or the identity if `width` is small enough already."""
    if width <= max_width:
        return np.eye(width, dtype=np.float32)
    directions = generator_for(seed, name).standard_normal((width, max_width))
    return np.linalg.qr(directions).Q.astype(np.float32)


def projections_on_device(shard: Shard, seed: int) -> Callable[[str, int, int], "Tensor"]:
    """Return `random_projection` for one seed, as a function that copies each matrix to the model's device once."""
    from rowsift_services.modeling.devices import to_device

    @cache
    def projection(name: str, width: int, max_width: int) -> "Tensor":
        return to_device(random_projection(seed, name, width, max_width), shard.model.device)

    return projection


def whitening_matrix(
    covariance: NDArray[np.float64], relative_damping: float, min_damping: float
) -> NDArray[np.float64]:
    """Return the matrix that whitens centred row vectors, for a covariance or for each of a stack of them.

    The covariance is first damped: `relative_damping` times its mean eigenvalue, plus `min_damping`, is added to its
    diagonal.
    """
    width = covariance.shape[-1]
    mean_eigenvalue = np.linalg.trace(covariance).clip(0) / width
    damping = relative_damping * mean_eigenvalue + min_damping
    damped = covariance + np.multiply.outer(damping, np.eye(width))
    return np.linalg.inv(np.linalg.cholesky(damped)).mT
