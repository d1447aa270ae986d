"""Streams scores over an index, one block of rows at a time."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from learnscope.bm25 import compute_bm25_scores
from learnscope.errors import LearnscopeError
from learnscope.index.reader import IndexReader
from learnscope.index.rollouts import fit_rollout_baseline
from learnscope.index.sketching import Queries
from learnscope.index.transforms import SketchTransformPipeline, get_group_indices
from learnscope.influence.ranking import ScoreBlock
from learnscope.settings.index import SearchSettings

_MIN_GROUP_SIZE = 8  # a smaller group's deviation is too noisy to divide by


class GradientScorer:
    def __init__(
        self, pipeline: SketchTransformPipeline, queries: Queries, settings: SearchSettings
    ) -> None:
        self.pipeline, self.reader, cosine = pipeline, pipeline.reader, settings.score == "cosine"
        sketches = queries.sketches[queries.usable_indices]
        self.directions = pipeline.compute_directions(sketches, cosine)
        self.norms = _replace_zeros(pipeline.compute_row_norms()) if cosine else None
        self.groups: Tensor | None = None
        if column := settings.balance_groups:
            self.groups = torch.from_numpy(get_group_indices(self.reader, column)).long()
            self.means, self.scales = _compute_group_statistics(self._iter_raw_blocks, self.groups)
        self.baseline = None
        if settings.rollout_baseline and not (column or settings.approximate or settings.rerank):
            self.baseline = fit_rollout_baseline(self.reader, self._iter_raw_blocks(), cosine)

    def iter_blocks(self) -> Iterator[ScoreBlock]:
        for start, scores in self._iter_raw_blocks():
            if self.groups is not None:
                groups = self.groups[start : start + scores.shape[1]]
                scores = (scores - self.means[:, groups]) / self.scales[:, groups] * (groups >= 0)
            elif self.baseline:
                rows = slice(start, start + scores.shape[1])
                scores = scores * self.baseline.scales[rows] + self.baseline.get_offsets(rows)
            yield start, scores

    def score_rows(self, query_index: int, rows: np.ndarray) -> Tensor:
        """Return one query's unbalanced scores for `rows`, which must be in ascending order."""
        sketches = self.reader.read_sketches(rows.tolist())
        scores = sketches.flatten(1) @ self.directions[query_index].flatten()
        return scores if self.norms is None else scores / self.norms[rows]

    def compute_linear_form(self, row: int, queries: slice) -> tuple[Tensor, Tensor]:
        """Return each query's direction and baseline, in: score = direction . sketch + baseline."""
        directions = self.directions[queries] / (1 if self.norms is None else self.norms[row])
        if self.baseline:
            offsets = self.baseline.get_offsets(slice(row, row + 1))[queries, 0]
            return directions * self.baseline.scales[row], offsets
        if self.groups is None:
            return directions, torch.zeros(len(directions))
        means, scales = (s[queries, self.groups[row]] for s in (self.means, self.scales))
        return directions / scales[:, None, None], -means / scales

    def _iter_raw_blocks(self) -> Iterator[ScoreBlock]:
        for shard, scores in self.reader.iter_dot_products(self.directions):
            if self.norms is not None:
                scores = scores / self.norms[shard.start : shard.stop]
            yield shard.start, scores


class BM25Scorer:
    def __init__(self, reader: IndexReader, queries: Queries) -> None:
        texts = [queries.examples[index].text for index in queries.usable_indices]
        self.scores = torch.from_numpy(compute_bm25_scores(reader.iter_column("text"), texts))

    def iter_blocks(self) -> Iterator[ScoreBlock]:
        yield 0, self.scores


Scorer = GradientScorer | BM25Scorer


def combine_queries(scores: Tensor, settings: SearchSettings) -> Tensor:
    if settings.combine == "max":  # the extreme in the direction of the search
        return (scores.amin if settings.harmful else scores.amax)(0, keepdim=True)
    return scores.mean(0, keepdim=True) if settings.combine == "mean" else scores


def iter_combined_blocks(scorer: Scorer, settings: SearchSettings) -> Iterator[ScoreBlock]:
    return ((start, combine_queries(scores, settings)) for start, scores in scorer.iter_blocks())


def _replace_zeros(divisors: Tensor) -> Tensor:
    return divisors.where(divisors > 0, 1)


def _compute_group_statistics(
    iter_blocks: Callable[[], Iterable[ScoreBlock]], groups: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the `[queries, groups]` mean and mean absolute deviation of the scores.

    In a small group, the true matches would inflate a standard deviation.
    """
    counts = torch.bincount(groups[groups >= 0])
    if counts.max() < _MIN_GROUP_SIZE:
        raise LearnscopeError(
            f"--balance-groups requires a group of {_MIN_GROUP_SIZE} rows or more, and the largest "
            f"has {int(counts.max())}. Pass a column with fewer values."
        )

    def compute_group_means(transform: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        sums = torch.zeros((), dtype=torch.float64)
        for start, scores in iter_blocks():
            labels = groups[start : start + scores.shape[1]]
            scores, labels = scores[:, labels >= 0].double(), labels[labels >= 0]
            block_sums = scores.new_zeros(len(scores), len(counts))
            sums = sums + block_sums.index_add_(1, labels, transform(scores, labels))
        pooled_means = sums.sum(1, keepdim=True) / counts.sum()
        return torch.where(counts >= _MIN_GROUP_SIZE, sums / counts, pooled_means).float()

    means = compute_group_means(lambda scores, _: scores)
    deviations = compute_group_means(lambda scores, labels: (scores - means[:, labels]).abs())
    return means, _replace_zeros(deviations)
