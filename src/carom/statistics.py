"""Intervals and tests for success rates. Rates are fractions, and every interval is 95%."""

import math
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean, stdev

import numpy as np
from numpy.typing import ArrayLike

_QUANTILE = 0.975
# Two groups of five can be dealt in 252 ways. With fewer, no outcome could be rarer than 1 in 100 by chance, and a
# bootstrap would claim more than the seeds hold.
FEWEST_SEEDS = 5


def wilson(successes: float, n: int) -> tuple[float, float]:
    """The Wilson score interval of a proportion. With no trials it is all of 0..1."""
    if n == 0:
        return 0.0, 1.0
    z = NormalDist().inv_cdf(_QUANTILE)
    centre = (successes + z**2 / 2) / (n + z**2)
    reach = z * math.sqrt(successes * (n - successes) / n + z**2 / 4) / (n + z**2)
    low = 0.0 if successes == 0 else centre - reach
    high = 1.0 if successes == n else centre + reach
    return low, high


def mean_of_known(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are not None, or None if all are."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def mean_and_deviation(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean and the sample standard deviation, which one value does not have."""
    return fmean(values), stdev(map(float, values)) if len(values) > 1 else None


def paired_difference(a: ArrayLike, b: ArrayLike) -> tuple[float, float, float]:
    """The mean of a − b and its paired t interval. Each holds one success rate in 0..1 for each of the same images."""
    from scipy.special import stdtrit

    differences = np.subtract(a, b, dtype=float)
    n = len(differences)
    mean = float(differences.mean())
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
    at_least_as_large = (gains > observed) | np.isclose(gains, observed)
    return (1 + int(at_least_as_large.sum())) / (1 + resamples)


def p_over_seeds(baseline: Sequence[float], improved: Sequence[float]) -> float | None:
    """`bootstrap_p`, or None where the seeds cannot support a p-value."""
    if min(len(baseline), len(improved)) < FEWEST_SEEDS:
        return None
    # The seeds of two attacks that draw nothing are copies, and would make any difference look significant.
    if len(set(baseline)) == 1 and len(set(improved)) == 1:
        return None
    return bootstrap_p(baseline, improved)
