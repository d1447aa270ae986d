"""Reduces per-prediction metrics to means, intervals and the most changed rows and tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from learnscope import stats
from learnscope.data.examples import IGNORE_INDEX, Example, SkippedRow
from learnscope.drift.results import DataDrift, RowDrift, TokenDrift
from learnscope.models.base import ModelWrapper
from learnscope.models.text import LanguageModel

_PERCENTILES = (50, 90, 95, 99, 99.9, 100)
_PERPLEXITY_LOSSES = {
    "base_perplexity": "base_loss",
    "tuned_perplexity": "tuned_loss",
    "perplexity_ratio": "loss_change",
}
_MAX_EXPONENT = 700
_CONTEXT_TOKENS = 12
_DISTANCES = ("forward_kl", "reverse_kl", "total_variation", "distribution_l2")


def summarize_columns(
    model: ModelWrapper,
    columns: dict[str, np.ndarray],
    examples: Sequence[Example],
    skipped: list[SkippedRow],
    top: int,
) -> DataDrift:
    """Reduce `columns`: each prediction's metrics, `weight` and index in `examples` (`owner`)."""
    row_indices, weights = columns["owner"], columns["weight"]
    counts = np.bincount(row_indices, weights)
    per_row = {"row": np.array([example.row for example in examples]), "predictions": counts}
    metrics = _compute_prediction_metrics(columns)
    means: dict[str, Any] = dict.fromkeys([*metrics, *_PERPLEXITY_LOSSES])
    intervals, percentiles = {}, {}
    for name, values in metrics.items():
        sums = np.bincount(row_indices, values * weights)
        per_row[name] = sums / counts
        if np.isfinite(sums).all():
            mean = stats.estimate_ratio(sums, counts, (-np.inf if "change" in name else 0, np.inf))
            means[name] = mean.value
            if mean.low is not None and mean.high is not None and mean.low < mean.high:
                intervals[name] = mean.low, mean.high
    if "base_objective" in columns:
        before, after = (
            np.bincount(row_indices, columns[f"{p}_objective"]) for p in ("base", "tuned")
        )
        losses = {
            "base_objective": before,
            "tuned_objective": after,
            "objective_change": after - before,
        }
        per_row |= losses
        for name, values in losses.items():
            means[name] = (mean := stats.estimate_mean(values)).value
            if mean.low is not None and mean.high is not None and mean.low < mean.high:
                intervals[name] = mean.low, mean.high
    for name, loss in _PERPLEXITY_LOSSES.items() if isinstance(model, LanguageModel) else ():
        if means[loss] is not None and means[loss] < _MAX_EXPONENT:
            means[name] = math.exp(means[loss])
    for percentile in _PERCENTILES if means["forward_kl"] is not None else ():
        percentiles[f"{percentile:g}"] = float(np.percentile(columns["forward_kl"], percentile))
    drift = DataDrift(
        rows=len(examples),
        predictions=len(row_indices),
        **means,
        intervals=intervals,
        forward_kl_percentiles=percentiles,
        skipped=skipped,
        per_row=per_row,
        per_prediction=columns,
    )
    for index in find_top_indices(per_row[_get_ranking_metric(drift)], top):
        drift.most_changed_rows.append(describe_row(model, examples[index], index, drift))
    if isinstance(model, LanguageModel):
        for index in find_top_indices(columns[_get_ranking_metric(drift)], top):
            example = examples[row_indices[index]]
            drift.most_changed_tokens.append(_describe_token(model, example, index, drift))
    return drift


def find_top_indices(values: np.ndarray, count: int, threshold: float | None = None) -> list[int]:
    """Return the indices of the `count` largest values above `threshold`, largest first."""
    indices = np.argsort(-values, kind="stable")[:count]
    return (indices if threshold is None else indices[values[indices] > threshold]).tolist()


def _compute_prediction_metrics(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the metrics to average. Losses and accuracies are NaN where there is no target."""
    metrics = {name: columns[name] for name in (*_DISTANCES, "base_loss", "tuned_loss")}
    metrics["top_agreement"] = columns["base_top"] == columns["tuned_top"]
    for prefix in ("base", "tuned"):
        is_correct = columns[f"{prefix}_top"] == columns["target"]
        metrics[f"{prefix}_accuracy"] = np.where(columns["target"] >= 0, is_correct, np.nan)
    with np.errstate(invalid="ignore"):
        for name in ("loss", "accuracy"):
            metrics[f"{name}_change"] = metrics[f"tuned_{name}"] - metrics[f"base_{name}"]
    return metrics


def describe_row(model: ModelWrapper, example: Example, index: int, drift: DataDrift) -> RowDrift:
    """Return the per-token drift of `example`, which is at `index` in `drift.per_row`."""
    metric, columns = _get_ranking_metric(drift), drift.per_prediction
    tokens, changes = [], np.zeros((2, 0))
    if isinstance(model, LanguageModel) and example.token_ids is not None:
        tokens = model.row_tokenizer.decode_tokens(example.token_ids)
        changes = np.zeros((2, len(tokens)))
        in_row, positions = columns["owner"] == index, _get_target_positions(model, example)
        changes[0, positions] = columns[metric][in_row]
        changes[1, positions] = columns["tuned_loss"][in_row] - columns["base_loss"][in_row]
    names = metric, "base_loss", "tuned_loss"
    change, before, after = (float(drift.per_row[name][index]) for name in names)
    return RowDrift(example.row, example.text, change, before, after, tokens, *changes.tolist())


def _describe_token(
    model: LanguageModel, example: Example, index: int, drift: DataDrift
) -> TokenDrift:
    columns, decode_tokens = drift.per_prediction, model.row_tokenizer.decode_tokens
    row_start = np.searchsorted(columns["owner"], columns["owner"][index])
    position = _get_target_positions(model, example)[index - row_start]
    token_ids = np.asarray(example.token_ids)[max(0, position - _CONTEXT_TOKENS) : position + 1]
    *context, token = decode_tokens(token_ids)
    size = len(model.tokenizer) if model.tokenizer else model.row_tokenizer.vocabulary_size
    top_ids = (columns[name][index] for name in ("base_top", "tuned_top"))
    top_tokens = (decode_tokens(np.array([i]))[0] if i < size else "(a new token)" for i in top_ids)
    change = float(columns[_get_ranking_metric(drift)][index])
    return TokenDrift(example.row, "".join(context), token, change, *top_tokens)


def _get_ranking_metric(drift: DataDrift) -> str:
    return "total_variation" if drift.forward_kl is None else "forward_kl"


def _get_target_positions(model: LanguageModel, example: Example) -> np.ndarray:
    """Return the index in `example.token_ids` of each scored token."""
    positions = [np.asarray(s.positions)[s.targets != IGNORE_INDEX] for s in example.segments]
    return np.concatenate(positions) + (model.kind != "masked")
