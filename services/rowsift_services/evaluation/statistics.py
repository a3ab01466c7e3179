"""95% intervals for an accuracy or a loss, and for the difference between runs."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowsift.errors import InputError
from rowsift_services.data.intervals import QUANTILE, Estimate, wilson

# One value for each test item: from 0 to 1, or its part in a ratio.
Marks = NDArray[np.float64]


def accuracy(marks: Marks) -> Estimate:
    return wilson(float(marks.mean()), len(marks))


def ratio_marks(means: Marks, sizes: Marks) -> Marks:
    """A mean over all tokens or variants is a ratio. These have its mean, and its variance by the delta method."""
    overall = np.average(means, weights=sizes)
    return overall + (means - overall) * sizes / sizes.mean()


def loss(marks: Marks) -> Estimate:
    from scipy.stats import t

    if len(marks) < 2:
        raise InputError("One row cannot show how much a loss varies. Give at least two that can be used.")
    value, half = float(marks.mean()), float(t.ppf(QUANTILE, len(marks) - 1) * marks.std(ddof=1) / len(marks) ** 0.5)
    return Estimate(value, max(0, value - half), value + half)


def mean_of_groups(groups: list[Marks]) -> Estimate:
    """Wilson's interval at the number of items that would weigh as much as these groups of unequal size."""
    return wilson(
        float(np.mean([one.mean() for one in groups])), len(groups) ** 2 / sum(1 / len(one) for one in groups)
    )


def difference(
    marks: Marks, others: list[Marks], controls: list[Marks], chance: float, *, share: bool = True
) -> Estimate:
    """One run less the mean of others on the same items, under two kinds of chance.

    Other test items would give another difference: that is the variance of the paired differences. Another run would
    too: that is `chance` times the variance between the controls, with 1 for each single run and 1/k for a mean of k.
    Few controls measure their variance poorly, so the quantile is Student's, at Welch's degrees of freedom.
    """
    from scipy.stats import t

    paired = marks - np.mean(others, axis=0)
    count = len(paired)
    # One imagined disagreement, so that runs that agree on every one of a few items are not called equal for certain.
    of_items = (((paired - paired.mean()) ** 2).sum() + share) / max(1, count - 1) / count
    of_runs = np.var([one.mean() for one in controls], ddof=1) * chance
    if not of_items + of_runs:
        return Estimate(*[float(paired.mean())] * 3)
    freedom = (of_items + of_runs) ** 2 / (of_items**2 / max(1, count - 1) + of_runs**2 / (len(controls) - 1))
    half = float(t.ppf(QUANTILE, freedom) * (of_items + of_runs) ** 0.5)
    value = float(paired.mean())
    bound = 1 if share else np.inf
    return Estimate(value, max(-bound, value - half), min(bound, value + half))


def judged(difference: Estimate, *, less_is_better: bool = False) -> dict[str, Any]:
    above, below = ("worse", "better") if less_is_better else ("better", "worse")
    verdict = above if difference.low > 0 else below if difference.high < 0 else "no detectable difference"
    return {**asdict(difference), "verdict": verdict}
