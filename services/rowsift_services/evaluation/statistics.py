"""95% intervals for an accuracy, and for the difference between runs."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowsift_services.data.intervals import QUANTILE, Estimate, wilson

# One value from 0 to 1 for each test item.
Marks = NDArray[np.float64]


def accuracy(marks: Marks) -> Estimate:
    return wilson(float(marks.mean()), len(marks))


def mean_of_groups(groups: list[Marks]) -> Estimate:
    """Wilson's interval at the number of items that would weigh as much as these groups of unequal size."""
    return wilson(
        float(np.mean([one.mean() for one in groups])), len(groups) ** 2 / sum(1 / len(one) for one in groups)
    )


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
    half = float(t.ppf(QUANTILE, freedom) * (of_items + of_runs) ** 0.5)
    value = float(paired.mean())
    return Estimate(value, max(-1, value - half), min(1, value + half))


def judged(difference: Estimate) -> dict[str, Any]:
    verdict = "better" if difference.low > 0 else "worse" if difference.high < 0 else "no detectable difference"
    return {**asdict(difference), "verdict": verdict}
