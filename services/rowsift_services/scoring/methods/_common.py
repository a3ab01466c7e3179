"""The names and the arithmetic that several methods share."""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rowsift_services.plugins import InputError

# A pass's name is shown as progress, and is the key of its result in `Shard.results`.
REFERENCES_PASS = "Reading references"
SAMPLE_PASS = "Reading a sample"
WHITENING_PASS = "Whitening"
SCORING_PASS = "Scoring rows"

# For a method that cannot average the references before it compares a row with them.
UNPOOLED_AGGREGATES = ("mean", "max", "group", "matrix")

# As in DATE-LM, this is added to each norm in a cosine of gradients.
NORM_EPSILON = 1e-8

ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.999
ADAM_EPSILON = 1e-8


def normalise_rows(vectors: NDArray[np.float64], epsilon: float = 0) -> NDArray[np.float64]:
    """Divide each row of a matrix by its norm plus epsilon."""
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + epsilon)


def checkpoint_rates(recorded: Sequence[float | None], given: Sequence[float]) -> list[float]:
    """Return each checkpoint's learning rate: those that the user gave, or else those that training recorded."""
    if given:
        if len(given) != len(recorded) or min(given) <= 0:
            raise InputError(
                f"rates needs a number above 0 for each of {len(recorded)} checkpoints, with --model's last."
            )
        return list(given)
    if None in recorded and len(recorded) > 1:
        raise InputError(
            "A checkpoint was trained elsewhere, so its learning rate is unknown. Give --option rates=[...]."
        )
    # The rate of a lone checkpoint only scales the scores.
    return [rate or 1 for rate in recorded]


def generator_for(seed: int, name: str) -> np.random.Generator:
    """Return the random numbers that belong to a name, such as a parameter's. They are the same on every device."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])
