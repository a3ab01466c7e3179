"""95% intervals for an accuracy, and for the difference between runs."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

_QUANTILE = 0.975
_Z = NormalDist().inv_cdf(_QUANTILE)

# One value from 0 to 1 for each test item.
Marks = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def accuracy(marks: Marks) -> Estimate:
    """Wilson's interval, which keeps its width at 0 and at 1."""
    return _wilson(float(marks.mean()), len(marks))


def mean_of_groups(groups: list[Marks]) -> Estimate:
    """Wilson's interval at the number of items that would weigh as much as these groups of unequal size."""
    return _wilson(
        float(np.mean([one.mean() for one in groups])), len(groups) ** 2 / sum(1 / len(one) for one in groups)
    )


def _wilson(share: float, count: float) -> Estimate:
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    half = _Z * (share * (1 - share) / count + pull / count / 4) ** 0.5 / (1 + pull)
    return Estimate(share, min(share, max(0, centre - half)), max(share, min(1, centre + half)))


def difference(marks: Marks, others: list[Marks], controls: list[Marks], chance: float) -> Estimate:
    """One run less the mean of others on the same items, under two kinds of chance.

    Other test items would give another difference: that is the variance of the paired differences. Another run would
    too: that is `chance` times the variance between the controls, with 1 for each single run and 1/k for a mean of k.
    Few controls measure their variance poorly, so the quantile is Student's, at Welch's degrees of freedom.
    """
    from scipy.stats import t

    paired = marks - np.mean(others, axis=0)
    count = len(paired)
    # One imagined disagreement, so that runs that agree on every one of a few items are not called equal for certain.
    of_items = (((paired - paired.mean()) ** 2).sum() + 1) / max(1, count - 1) / count
    of_runs = np.var([one.mean() for one in controls], ddof=1) * chance
    freedom = (of_items + of_runs) ** 2 / (of_items**2 / max(1, count - 1) + of_runs**2 / (len(controls) - 1))
    half = float(t.ppf(_QUANTILE, freedom) * (of_items + of_runs) ** 0.5)
    value = float(paired.mean())
    return Estimate(value, max(-1, value - half), min(1, value + half))
