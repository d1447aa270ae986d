"""Splits a row's tokens into windows that fit the context, so that each target is scored once."""

import numpy as np

from learnscope.data.examples import IGNORE_INDEX, Segment
from learnscope.data.values import UnusableRowError


def split_causal_windows(ids: np.ndarray, labels: np.ndarray, length: int) -> list[Segment]:
    """Return windows that, after the first, begin with at least `length // 4` unscored tokens."""
    targets = labels[1:]  # position t predicts token t + 1
    pending = np.flatnonzero(targets != IGNORE_INDEX)
    segments: list[Segment] = []
    while len(pending):
        # A short completion gets as much of a long prompt as fits in the window.
        start = max(0, min(int(pending[0]) - length // 4, int(pending[-1]) + 1 - length))
        if pending[0] < length and not segments:
            start = 0
        scored, pending = np.split(pending, [np.searchsorted(pending, start + length)])
        positions = np.arange(start, scored[-1] + 1)
        size = len(positions)
        window_targets = np.full(size, IGNORE_INDEX)
        window_targets[scored - start] = targets[scored]
        segments.append(Segment(ids[positions], size, len(scored), window_targets, positions))
    return segments


def split_encoder_windows(sequence_ids: np.ndarray, length: int) -> list[np.ndarray]:
    """Return each window's positions: a slice of the longest sequence, and all other tokens.

    `sequence_ids` has the index of each token's text, and is negative for special tokens.
    """
    positions = np.arange(len(sequence_ids))
    if len(sequence_ids) <= length:
        return [positions]
    in_longest = sequence_ids == np.bincount(sequence_ids[sequence_ids >= 0]).argmax()
    fixed, sliding = positions[~in_longest], positions[in_longest]
    stride = length - len(fixed)
    if stride < max(1, length // 8):
        raise UnusableRowError(f"both texts are too long for a window of {length} tokens")
    starts = range(0, len(sliding), stride)
    return [np.sort(np.concatenate([fixed, sliding[start : start + stride]])) for start in starts]
