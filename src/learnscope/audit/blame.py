"""Selects suspects from gradient alignments, or none if the regressions are diffuse.

Some row always ranks first, so a ranking alone would always flag one. A row is a suspect only if it
contradicts a keep row, or is in a small set that accounts for much of the loss increase on many.
The thresholds were tuned on other seeds of `benchmarks/planted.py` than those reported.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_MIN_LOSS_INCREASE = 0.3  # nats, for a keep row to count as contradicted
_STRONG_ALIGNMENT, _STRONG_OVERLAP = 0.15, 0.9  # weak conflicts count only if a strong one exists
_WEAK_ALIGNMENT, _WEAK_OVERLAP = 0.04, 0.65
_CANDIDATE_COUNT = 200  # per keep row
_TOP_FRACTION = 0.05  # of training rows, which must explain both fractions of the loss increase:
_MIN_HELD_OUT_FRACTION, _MIN_NON_NEIGHBOR_FRACTION = 0.3, 0.15
_OUTLIER_RATIO, _MIN_RATIO_TO_MAX = 2.5, 2e-4
_NEIGHBOR_COUNT, _MAX_DECILE_TO_QUARTILE = 2, 8
_MIN_OUTLIER_ALIGNMENT = 0.03


@dataclass(frozen=True)
class Attribution:
    suspects: list[int]
    """Indices of training rows, by descending score."""
    scores: np.ndarray
    """For each training row, at most 1."""
    contradicts: np.ndarray
    """`[keep rows, training rows]`"""
    suspect_alignments: np.ndarray
    """`[keep rows, training rows]`, zero unless the regression is attributed to that suspect."""


def select_suspects(
    alignments: np.ndarray,
    norms: np.ndarray,
    loss_increases: np.ndarray,
    compute_overlap: Callable[[int, int], float],
    is_significant: bool,
) -> Attribution:
    """Select among the training rows, whose dot products are `alignments * norms`.

    `loss_increases` has one value per keep row, and `is_significant` refers to the whole keep set.
    """
    alignments = alignments.clip(min=0)
    overlaps = np.zeros_like(alignments)
    for keep_index in np.flatnonzero(loss_increases >= _MIN_LOSS_INCREASE):
        for index in np.argsort(-alignments[keep_index])[:_CANDIDATE_COUNT]:
            if alignments[keep_index, index] >= _WEAK_ALIGNMENT:
                overlaps[keep_index, index] = compute_overlap(int(keep_index), int(index))
    has_strong_conflict = ((alignments >= _STRONG_ALIGNMENT) & (overlaps >= _STRONG_OVERLAP)).any()
    contradicts = (overlaps >= _WEAK_OVERLAP) & has_strong_conflict
    dots = alignments * norms.astype(np.float64)
    contributions = _allocate_loss(dots**2, loss_increases)
    # Even a benign row affects the keep rows that are most similar to it, so exclude those.
    fractions = np.sort(contributions, axis=0)[:-_NEIGHBOR_COUNT].sum(0)
    top_count = max(1, round(_TOP_FRACTION * len(fractions)))
    is_concentrated = (
        is_significant
        and np.sort(fractions)[-top_count:].sum() >= _MIN_NON_NEIGHBOR_FRACTION
        and _sum_held_out(contributions, _allocate_loss(dots, loss_increases), top_count)
        >= _MIN_HELD_OUT_FRACTION
    )
    quartile, decile = np.quantile(fractions, (0.75, 0.9))
    baseline = min(decile, _MAX_DECILE_TO_QUARTILE * quartile)  # over 10% may be outliers
    threshold = max(_OUTLIER_RATIO * baseline, _MIN_RATIO_TO_MAX * fractions.max())
    is_outlier = (fractions > threshold) & is_concentrated
    scores = np.maximum(fractions, (alignments * overlaps * contradicts).max(0))
    indices = np.flatnonzero(contradicts.any(0) | is_outlier)
    suspects = indices[np.argsort(-scores[indices], kind="stable")].tolist()
    is_attributed = contradicts | is_outlier & (alignments >= _MIN_OUTLIER_ALIGNMENT)
    return Attribution(suspects, scores, contradicts, alignments * is_attributed)


def _allocate_loss(weights: np.ndarray, increases: np.ndarray) -> np.ndarray:
    """Divide each keep row's fraction of the total increase among training rows, by `weights`."""
    return weights * (increases / increases.sum() / weights.sum(1).clip(min=1e-30))[:, None]


def _sum_held_out(contributions: np.ndarray, votes: np.ndarray, count: int) -> float:
    """Sum each keep row's `contributions` from the `count` rows with most `votes` from the others.

    Leaving out its votes removes the selection bias.
    """
    total_votes = votes.sum(0)
    top_indices = (np.argpartition(row - total_votes, count - 1)[:count] for row in votes)
    return float(sum(row[top].sum() for row, top in zip(contributions, top_indices, strict=True)))
