"""Finds the keep rows whose loss increased, and attributes them to training rows."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from learnscope import stats
from learnscope.audit.blame import select_suspects
from learnscope.audit.changes import ChangeAttributor
from learnscope.audit.inputs import AuditInputs
from learnscope.audit.overlap import WordWindow, compute_overlap, count_documents, extract_windows
from learnscope.audit.results import AttributedRow, AttributionResult, Regression, Suspect
from learnscope.data.examples import Example
from learnscope.data.preferences import is_pair, split_pair
from learnscope.data.rows import parse_row
from learnscope.drift.results import DataDrift
from learnscope.drift.summary import describe_row, find_top_indices
from learnscope.models.text import TextModel
from learnscope.storage.atomic import write_array
from learnscope.storage.cache import ArtifactCache

_MIN_QUERIES, _MAX_QUERIES = 32, 256
_MAX_PAIRS = 1 << 26  # of a keep row and a training row, at about 40 bytes each
_MAX_ROWS_PER_REGRESSION, _MAX_ROWS_PER_SUSPECT, _MAX_TEXT_LENGTH = 3, 20, 600
_LOSS_TOLERANCE, _MIN_MEAN_INCREASE = 1e-6, 1e-3  # nats per token


@dataclass(frozen=True)
class RegressionSummary:
    regressions: list[Regression]
    """The largest of the `regression_count`, in descending order."""
    loss_increases: list[float]
    """The increase in summed loss of each of `regressions`."""
    total_loss_increase: float
    regression_count: int
    is_significant: bool
    """Whether the loss of the whole keep set increased significantly."""


def find_regressions(inputs: AuditInputs, drift: DataDrift) -> RegressionSummary:
    changes = drift.per_row["loss_change"]
    increases, name = changes * drift.per_row["predictions"], "loss_change"
    if "objective_change" in drift.per_row:  # preference rows regress in their objective
        changes = increases = drift.per_row[name := "objective_change"]
    query_count = min(max(_MAX_PAIRS // len(inputs.rows), _MIN_QUERIES), _MAX_QUERIES)
    indices = find_top_indices(changes, query_count, _LOSS_TOLERANCE)
    regressions = [
        Regression(r.row, r.text, r.base_loss, r.tuned_loss, r.tokens, r.token_loss_changes)
        for r in (describe_row(inputs.base, inputs.keep[i], i, drift) for i in indices)
    ]
    if name == "objective_change":
        before, after = (
            drift.per_row[f"{p}_objective"][indices].tolist() for p in ("base", "tuned")
        )
        values = zip(regressions, before, after, strict=True)
        regressions = [replace(r, base_loss=old, tuned_loss=new) for r, old, new in values]
    # The rank test prevents a large decrease on a few rows from hiding an increase on most.
    lower_bound = drift.intervals.get(name, (0.0,))[0]
    is_positive = lower_bound > 0 or stats.is_significantly_positive(changes)
    total, count = float(increases.clip(min=0).sum()), int((changes > _LOSS_TOLERANCE).sum())
    is_significant = bool(
        is_positive
        and total
        >= _MIN_MEAN_INCREASE * (drift.predictions if name == "loss_change" else drift.rows)
    )
    return RegressionSummary(regressions, increases[indices].tolist(), total, count, is_significant)


def attribute_regressions(
    inputs: AuditInputs, summary: RegressionSummary, directory: Path
) -> AttributionResult:
    """Return the suspects, and write every record's score to `scores.npy` in `directory`."""
    rows, regressions, top = inputs.rows, summary.regressions, inputs.settings.top
    scores = np.zeros(len(inputs.records), np.float32)
    if not regressions:
        write_array(directory / "scores.npy", scores)
        return AttributionResult([], [], 0.0)
    examples_by_row = {example.row: example for example in inputs.keep}
    queries = [examples_by_row[regression.row] for regression in regressions]
    base, cache = inputs.get_merged_base(), ArtifactCache(directory / "parts")
    attributor = ChangeAttributor(base, rows, queries, inputs.settings.batch_tokens)
    alignments, norms = attributor.compute_alignments(inputs.compute_tuned_gradient, cache)
    windows = [_get_windows(inputs, *pair) for pair in zip(queries, regressions, strict=True)]
    counts = count_documents((example.text for example in rows + inputs.keep), chain(*windows))

    def compute_max_overlap(query_index: int, index: int) -> float:
        overlaps = (compute_overlap(w, rows[index].text, counts) for w in windows[query_index])
        return max(overlaps, default=0.0)

    increases = np.array(summary.loss_increases)
    attribution = select_suspects(
        alignments.numpy(), norms.numpy(), increases, compute_max_overlap, summary.is_significant
    )
    scores[[example.row for example in rows]] = attribution.scores
    write_array(directory / "scores.npy", scores)
    suspect_alignments = attribution.suspect_alignments

    def explain_regression(query_index: int) -> Regression:
        attributed_rows, is_text = [], isinstance(base, TextModel)
        for index in find_top_indices(suspect_alignments[query_index], _MAX_ROWS_PER_REGRESSION, 0):
            row, alignment = rows[index], float(alignments[query_index, index])
            explanation = attributor.compute_token_scores(query_index, row) if is_text else ([], [])
            text = row.text[:_MAX_TEXT_LENGTH]
            attributed_rows.append(AttributedRow(row.row, alignment, text, *explanation))
        return replace(regressions[query_index], blamed=attributed_rows)

    def describe_suspect(index: int) -> Suspect:
        query_indices = find_top_indices(suspect_alignments[:, index], _MAX_ROWS_PER_SUSPECT, 0)
        return Suspect(
            rows[index].row,
            float(attribution.scores[index]),
            "contradicts" if attribution.contradicts[:, index].any() else "outlier",
            [queries[query_index].row for query_index in query_indices],
            rows[index].text[:_MAX_TEXT_LENGTH],
        )

    # List contradicted rows beyond `top` too, since they are the evidence for their suspects.
    contradicted = [int(i) for i in np.flatnonzero(attribution.contradicts.any(1)) if i >= top]
    return AttributionResult(
        [explain_regression(i) for i in (*range(min(top, len(queries))), *contradicted[:top])],
        [describe_suspect(index) for index in attribution.suspects],
        float(increases[suspect_alignments.any(1)].sum() / summary.total_loss_increase),
    )


def _get_windows(inputs: AuditInputs, example: Example, regression: Regression) -> list[WordWindow]:
    if not isinstance(inputs.base, TextModel):
        return []
    record = split_pair(example.record)[0] if is_pair(example.record) else example.record
    row = parse_row(record, inputs.settings)
    user_messages = [turn["content"] for turn in row.messages or () if turn["role"] == "user"]
    question = row.prompt or "".join(user_messages[-1:])
    if regression.tokens and not question:
        return extract_windows(regression.tokens, regression.token_loss_changes)
    return [WordWindow.from_question(question or example.text)]
