"""Top-k selection of rows by score. Among equal scores, the earlier candidate ranks first."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

ScoreBlock = tuple[int, Tensor]
"""The index of the block's first row, and `[queries, rows]` scores."""
Ranking = tuple[Tensor, Tensor]
"""Each query's scores and their row indices, in rank order."""


def select_top_rows(scores: Tensor, rows: Tensor, count: int, largest: bool = True) -> Ranking:
    """Rank the last dimension of `scores`, whose row indices are `rows`."""
    order = scores.argsort(dim=-1, descending=largest, stable=True)[..., :count]
    return scores.gather(-1, order), rows.gather(-1, order)


def list_top_rows(scores: np.ndarray, rows: np.ndarray, count: int) -> list[int]:
    """Return the `count` indices among `rows` at which the vector `scores` is largest."""
    candidate_scores = torch.from_numpy(scores[rows].astype(np.float64))
    return select_top_rows(candidate_scores, torch.from_numpy(rows), count)[1].tolist()


def merge_top_rows(
    blocks: Iterable[ScoreBlock], is_usable: np.ndarray, count: int, largest: bool
) -> Ranking:
    """Rank the usable rows of `blocks`, with one block in memory at a time."""
    top: Ranking | None = None
    for start, scores in blocks:
        mask = torch.from_numpy(is_usable[start : start + scores.shape[1]])
        if top is not None and top[0].shape[1] == count:  # sort only the rows that can enter
            threshold = top[0][:, -1:]
            mask = mask & (scores > threshold if largest else scores < threshold).any(0)
        offsets = mask.nonzero()[:, 0]
        scores, rows = scores[:, offsets], (offsets + start).expand(len(scores), -1)
        if top is not None:
            scores, rows = torch.cat([top[0], scores], 1), torch.cat([top[1], rows], 1)
        top = select_top_rows(scores, rows, count, largest)
    assert top is not None
    return top
