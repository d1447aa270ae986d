"""Retrieval metrics of a ranking, for queries whose relevant rows are known."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from learnscope.errors import LearnscopeError
from learnscope.index.sketching import get_label
from learnscope.stats import Estimate, estimate_mean, estimate_proportion

RETRIEVAL_DEPTH = 100
"""A relevant row ranked lower than this counts as not retrieved."""


def compute_retrieval_metrics(
    queries: Sequence[Any],
    rows: Mapping[int, Any],
    ranking: np.ndarray,
    key_column: str,
    group_column: str | None = None,
) -> dict[str, Estimate]:
    """Return recall@k, MRR and leakage, from records and each query's ranked row indices."""
    hits = _compare_labels(queries, rows, ranking[:, :RETRIEVAL_DEPTH], key_column)
    metrics = {f"recall@{k}": estimate_proportion(hits[:, :k].any(axis=1)) for k in (1, 5, 10)}
    metrics["mrr"] = estimate_mean(hits.any(axis=1) / (hits.argmax(axis=1) + 1), bounds=(0, 1))
    if group_column:
        is_same_group = _compare_labels(queries, rows, ranking[:, :1], group_column)[:, 0]
        metrics["leakage"] = estimate_proportion(is_same_group & ~hits[:, 0])
    return metrics


def _compare_labels(
    queries: Sequence[Any], rows: Mapping[int, Any], ranking: np.ndarray, column: str
) -> np.ndarray:
    query_labels = [get_label(record, column) for record in queries]
    row_labels = {row: get_label(rows[row], column) for row in np.unique(ranking).tolist()}
    if None in query_labels:
        raise LearnscopeError(f"Query {query_labels.index(None)} has no `{column}`. Add one.")
    if not any(row_labels.values()):
        raise LearnscopeError(f"The indexed rows have no column `{column}`.")
    pairs = zip(query_labels, ranking.tolist(), strict=True)
    return np.array([[row_labels[row] == label for row in ranked] for label, ranked in pairs])
