"""Converts ranked row indices to matches, with their text and an optional explanation."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from learnscope.data.digests import compute_record_digest
from learnscope.data.examples import Example
from learnscope.gradients.sketch import Sketcher
from learnscope.index.explain import explain_score
from learnscope.index.reader import IndexReader
from learnscope.index.scoring import GradientScorer
from learnscope.influence.results import Explanation, Match
from learnscope.models.session import ModelSession
from learnscope.models.text import TextModel
from learnscope.objectives.encoding import RowEncoder
from learnscope.progress import show_progress
from learnscope.settings.index import SearchSettings


@dataclass(frozen=True)
class MatchExplainer:
    sketcher: Sketcher
    encoder: RowEncoder
    scorer: GradientScorer
    settings: SearchSettings

    def explain_row(
        self, session: ModelSession, row: int, record: Any, queries: slice
    ) -> Explanation:
        sketch = self.scorer.reader.read_sketches([row])[0]
        directions, baselines = self.scorer.compute_linear_form(row, queries)
        if self.settings.combine == "max":
            scores = (directions * sketch).sum((1, 2)) + baselines
            query_index = scores.argmin() if self.settings.harmful else scores.argmax()
            directions, baselines = directions[query_index, None], baselines[query_index, None]
        direction, baseline = directions.mean(0), float(baselines.mean())
        if isinstance(session.model, TextModel):
            example = self.encoder.encode([record], row)[0]
            return explain_score(self.sketcher, session, example, direction, baseline)
        names, layer_scores = self.scorer.reader.manifest.layers, (direction * sketch).sum(1)
        return Explanation(
            [], [], dict(zip(names, layer_scores.tolist(), strict=True)), {}, baseline
        )


@dataclass(frozen=True)
class MatchBuilder:
    reader: IndexReader
    queries: Sequence[Example]
    settings: SearchSettings
    explainer: MatchExplainer | None = None

    def build(self, scores: Tensor, rows: Tensor) -> list[list[Match]]:
        """Return the first `settings.top` matches of each query's ranking."""
        top, explainer = self.settings.top, self.explainer
        rankings = list(zip(rows[:, :top].tolist(), scores[:, :top].tolist(), strict=True))
        with explainer.sketcher.capture.open_session() if explainer else nullcontext() as session:
            return [
                [self._build_match(session, query, *pair) for pair in zip(*ranking, strict=True)]
                for query, ranking in enumerate(show_progress(rankings, "Matches", delay=1))
            ]

    @cached_property
    def _duplicate_keys(self) -> list[str | int]:
        return [_normalize_text(q.text) or compute_record_digest(q.record) for q in self.queries]

    def _build_match(
        self, session: ModelSession | None, query: int, row: int, score: float
    ) -> Match:
        text, digest = (self.reader.read_values(name, [row])[row] for name in ("text", "digest"))
        record, explanation = self.reader.read_records([row])[row], None
        queries = slice(query, query + 1) if self.settings.combine == "each" else slice(None)
        is_duplicate = (_normalize_text(text) or digest) in self._duplicate_keys[queries]
        if self.explainer and session:
            explanation = self.explainer.explain_row(session, row, record, queries)
        return Match(row, score, text, record, is_duplicate, explanation)


def _normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())
