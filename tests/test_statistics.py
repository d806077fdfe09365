import itertools

import numpy as np
import pytest
from scipy import stats

from carom.statistics import bootstrap_p, mean_and_deviation, p_over_seeds, paired_difference, wilson


@pytest.mark.parametrize(("successes", "n"), [(0, 1), (1, 1), (0, 20), (7, 20), (20, 20), (452, 1000)])
def test_wilson_agrees_with_scipy(successes, n):
    expected = stats.binomtest(successes, n).proportion_ci(method="wilson")
    assert wilson(successes, n) == pytest.approx(tuple(expected), abs=1e-12)


def test_wilson_knows_nothing_without_trials():
    assert wilson(0, 0) == (0, 1)


def test_deviation_is_the_sample_deviation():
    rates = np.array([0.44, 0.45, 0.437, 0.449, 0.441])
    assert mean_and_deviation(rates) == pytest.approx((stats.tmean(rates), stats.tstd(rates)))
    assert mean_and_deviation([0.3]) == (0.3, None)


@pytest.mark.parametrize("trials", [1, 6])
def test_paired_difference_agrees_with_scipy(trials):
    generator = np.random.default_rng(0)
    a, b = (generator.binomial(trials, rate, 80) / trials for rate in (0.6, 0.45))
    expected = stats.ttest_rel(a, b).confidence_interval()
    assert paired_difference(a, b) == pytest.approx((np.mean(a - b), *expected))


def test_paired_difference_takes_booleans():
    assert paired_difference([True, False, True], [False, True, False]) == pytest.approx((1 / 3, -1, 1))


@pytest.mark.parametrize("n", [1, 4, 1000])
def test_images_that_all_agree_give_no_false_certainty(n):
    unseen = stats.binomtest(0, n).proportion_ci(method="wilson").high
    assert paired_difference([1] * n, [1] * n) == pytest.approx((0, -unseen, unseen))
    assert paired_difference([1] * n, [0] * n) == pytest.approx((1, 1 - 2 * unseen, 1))


@pytest.mark.parametrize("improved", [[0.42, 0.47, 0.45], [0.6, 0.61, 0.62], [0.3, 0.41, 0.35]])
def test_bootstrap_agrees_with_full_enumeration(improved):
    baseline = [0.40, 0.44, 0.43]
    every = np.array(list(itertools.product(baseline + improved, repeat=6)))
    gains = every[:, 3:].mean(1) - every[:, :3].mean(1)
    exact = np.mean(gains >= np.mean(improved) - np.mean(baseline) - 1e-12)
    assert bootstrap_p(baseline, improved) == pytest.approx(exact, abs=4 * np.sqrt(exact * (1 - exact) / 10_000))


def test_bootstrap_agrees_with_scipy():
    baseline, improved = [0.44, 0.45, 0.43, 0.46, 0.42], [0.45, 0.47, 0.44, 0.48, 0.46]
    generator = np.random.default_rng(1)
    expected = stats.monte_carlo_test(
        (improved, baseline),
        [lambda size: generator.choice(baseline + improved, size)] * 2,
        lambda a, b, axis: (a.mean(axis) - b.mean(axis)).round(12),
        n_resamples=100_000,
        alternative="greater",
    )
    assert bootstrap_p(baseline, improved) == pytest.approx(expected.pvalue, abs=0.008)


def test_bootstrap_finds_nothing_in_equal_rates_and_is_never_zero():
    assert bootstrap_p([0.1] * 5, [0.1] * 5) == 1
    assert bootstrap_p([0.1] * 30, [0.9] * 30) == 1 / 10_001


def test_a_p_value_needs_five_seeds_that_differ():
    baseline, improved = [0.44, 0.45, 0.43, 0.46, 0.42], [0.63, 0.62, 0.64, 0.62, 0.65]
    assert p_over_seeds(baseline, improved) == bootstrap_p(baseline, improved)
    assert p_over_seeds([0.44] * 5, improved) == bootstrap_p([0.44] * 5, improved)
    assert p_over_seeds(baseline[:4], improved) is None
    assert p_over_seeds(baseline, improved[:2]) is None
    assert p_over_seeds([0.44] * 5, [0.63] * 5) is None
