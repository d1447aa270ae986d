"""Point estimates and fits. Every confidence interval is two-sided, at the 95% level."""

__lazy_modules__ = ["scipy.stats"]

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest, rankdata, spearmanr, wilcoxon
from scipy.stats import t as student_t

_UNBOUNDED = (-np.inf, np.inf)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None = None
    """None when there are too few observations for an interval."""
    high: float | None = None

    def __format__(self, spec: str) -> str:
        if self.low is None or self.high is None:
            return format(self.value, spec)
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def estimate_proportion(outcomes: ArrayLike) -> Estimate:
    """Return the fraction of true `outcomes`, with its Wilson interval."""
    test = binomtest(int(np.count_nonzero(outcomes)), np.size(outcomes))
    return Estimate(*map(float, (test.statistic, *test.proportion_ci(method="wilson"))))


def estimate_mean(values: ArrayLike, bounds: tuple[float, float] = _UNBOUNDED) -> Estimate:
    """Return the mean, with its Student's t interval clipped to `bounds`."""
    sample = np.asarray(values, dtype=float)
    mean = float(sample.mean())
    if sample.size < 2:
        return Estimate(mean)
    # Scaled afterwards, because `interval` returns NaN for `scale=0`.
    quantiles = np.array(student_t.interval(0.95, sample.size - 1))
    low, high = (mean + quantiles * sample.std(ddof=1) / sample.size**0.5).tolist()
    return Estimate(mean, max(bounds[0], low), min(bounds[1], high))


def estimate_ratio(
    sums: ArrayLike, counts: ArrayLike, bounds: tuple[float, float] = _UNBOUNDED
) -> Estimate:
    """Return `sum(sums) / sum(counts)`, with a delta-method interval clustered by row."""
    sums, counts = np.asarray(sums, dtype=float), np.asarray(counts, dtype=float)
    ratio = sums.sum() / counts.sum()
    return estimate_mean(ratio + (sums - ratio * counts) / counts.mean(), bounds)


def compute_spearman(x: ArrayLike, y: ArrayLike) -> float | None:
    x, y = np.asarray(x), np.asarray(y)
    return float(spearmanr(x, y).statistic) if np.ptp(x) > 0 and np.ptp(y) > 0 else None


def is_significantly_positive(values: np.ndarray) -> bool:
    """Apply Wilcoxon's one-sided signed-rank test, at the 1% level."""
    return bool(values.any() and wilcoxon(values, alternative="greater").pvalue < 0.01)


def estimate_mean_spearman(x: np.ndarray, y: np.ndarray) -> tuple[Estimate, list[float]]:
    """Return the mean rank correlation of matching columns, and each column's (0 if constant).

    The interval is a bootstrap over both the rows and the columns.
    """

    def correlate_columns(rows: np.ndarray) -> np.ndarray:
        x_ranks, y_ranks = (rankdata(side[rows], axis=0) - (len(rows) + 1) / 2 for side in (x, y))
        norms = np.linalg.norm(x_ranks, axis=0) * np.linalg.norm(y_ranks, axis=0)
        return (x_ranks * y_ranks).sum(0) / np.where(norms > 0, norms, 1)

    rng, (row_count, column_count) = np.random.default_rng(0), x.shape
    bootstrap_means = []
    for _ in range(500):
        resampled = correlate_columns(rng.choice(row_count, (row_count,)))
        bootstrap_means.append(resampled[rng.integers(column_count, size=column_count)].mean())
    correlations = correlate_columns(np.arange(row_count))
    interval = np.percentile(bootstrap_means, (2.5, 97.5)).tolist()
    return Estimate(float(correlations.mean()), *interval), correlations.tolist()


def estimate_quadratic_r_squared(
    x: np.ndarray, y: np.ndarray, groups: np.ndarray
) -> Estimate | None:
    """Return R squared of a quadratic fit, with an interval from a bootstrap over `groups`."""
    if len(x) < 4 or not (np.ptp(x) > 0 and np.ptp(y) > 0):
        return None
    design = np.vander((x - x.mean()) / x.std(), 3)
    group_indices = np.unique(groups, return_inverse=True)[1]

    def compute_r_squared(group_weights: np.ndarray) -> float:
        weights = group_weights[group_indices]
        predicted = design @ np.linalg.lstsq(design * weights[:, None] ** 0.5, y * weights**0.5)[0]
        total = weights @ (y - np.average(y, weights=weights)) ** 2
        return float(1 - weights @ (y - predicted) ** 2 / total) if total > 0 else np.nan

    count = group_indices.max() + 1
    r_squared = compute_r_squared(np.ones(count))
    if count < 3:
        return Estimate(r_squared)
    resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), 1000)
    interval = np.nanpercentile(list(map(compute_r_squared, resamples)), (2.5, 97.5))
    return Estimate(r_squared, *interval.tolist())
