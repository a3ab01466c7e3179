import numpy as np
import pytest
from scipy import stats

from rowsift_services.evaluation import statistics


@pytest.mark.parametrize(("right", "count"), [(0, 10), (10, 10), (37, 200), (1, 1)])
def test_the_interval_of_an_accuracy_is_wilsons(right, count):
    found = statistics.accuracy((np.arange(count) < right).astype(float))
    assert (found.low, found.high) == pytest.approx(stats.binomtest(right, count).proportion_ci(method="wilson"))


def test_equal_groups_weigh_as_their_items_do():
    marks = (np.arange(60) % 7 < 3).astype(float)
    assert vars(statistics.mean_of_groups(np.split(marks, 3))) == pytest.approx(vars(statistics.accuracy(marks)))


def experiments(gain, run_spread, items, count=600):
    """Items differ in difficulty, and runs in skill."""
    draw = np.random.default_rng(0)
    for _ in range(count):
        ease = draw.uniform(0.2, 0.7, items)
        runs = [(draw.random(items) < ease + shift + draw.normal(0, run_spread)) * 1.0 for shift in (gain, 0, 0, 0)]
        yield statistics.difference(runs[0], runs[1:], runs[1:], 1 + 1 / 3)


@pytest.mark.parametrize(("run_spread", "items"), [(0, 30), (0, 800), (0.02, 800), (0.05, 5000)])
def test_intervals_cover_the_truth_under_both_kinds_of_chance(run_spread, items):
    assert np.mean([one.low <= 0 <= one.high for one in experiments(0, run_spread, items)]) >= 0.9


def test_a_real_gain_is_detected():
    assert np.mean([one.low > 0 for one in experiments(0.15, 0.005, 800)]) > 0.9


def test_with_steady_controls_it_is_the_paired_t_interval():
    first, second = (np.random.default_rng(0).random((2, 2000)) < [[0.6], [0.5]]) * 1.0
    found = statistics.difference(first, [second], [second, second], 2)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(first, second).confidence_interval(), abs=1e-4)
