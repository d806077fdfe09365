"""Intervals and tests for success rates. Rates are fractions, and every interval is 95%."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

import numpy as np
from numpy.typing import ArrayLike

_QUANTILE = 0.975


def wilson(successes: float, n: int) -> tuple[float, float]:
    """The Wilson score interval of a proportion. With no trials it is all of 0..1."""
    if n == 0:
        return 0.0, 1.0
    z = NormalDist().inv_cdf(_QUANTILE)
    centre = (successes + z**2 / 2) / (n + z**2)
    reach = z * math.sqrt(successes * (n - successes) / n + z**2 / 4) / (n + z**2)
    return 0.0 if successes == 0 else centre - reach, 1.0 if successes == n else centre + reach


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean and the sample standard deviation, which one value does not have."""
    return fmean(values), stdev(map(float, values)) if len(values) > 1 else None


def paired_difference(a: ArrayLike, b: ArrayLike) -> tuple[float, float, float]:
    """The mean of a − b and its paired t interval. Each holds one success rate in 0..1 for each of the same images."""
    from scipy.special import stdtrit

    differences = np.subtract(a, b, dtype=float)
    n, mean = len(differences), float(differences.mean())
    if np.allclose(differences, mean):
        # The t interval would have no width. Bound instead the share of unseen images that could go either way.
        unseen = wilson(0, n)[1]
        return mean, mean - unseen * (1 + mean), mean + unseen * (1 - mean)
    reach = float(stdtrit(n - 1, _QUANTILE) * differences.std(ddof=1)) / math.sqrt(n)
    return mean, max(mean - reach, -1.0), min(mean + reach, 1.0)


def bootstrap_p(baseline: Sequence[float], improved: Sequence[float], resamples: int = 10_000) -> float:
    """One-sided p-value that `improved` has the higher mean, from one rate per seed.

    Both groups are redrawn from their pool, as if the attacks were the same, and p is the share of draws with at
    least the observed gain. The observed sample counts as one draw, so p is never 0.
    """
    pool = np.concatenate([baseline, improved])
    drawn = np.random.default_rng(0).choice(pool, (resamples, len(pool)))
    gains = drawn[:, len(baseline) :].mean(axis=1) - drawn[:, : len(baseline)].mean(axis=1)
    observed = fmean(improved) - fmean(baseline)
    return (1 + int(np.sum((gains > observed) | np.isclose(gains, observed)))) / (1 + resamples)
