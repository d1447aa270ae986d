"""Scores the alignment of each training row's gradient with the change in a query's predictions.

Both sides are gradients at the base model, where a row is not yet learned and its gradient is
large. A query's gradient is that of the step from the base's prediction to the tuned model's. They
are compared in whitened sketches, so that rare directions count.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import batched

import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.examples import Example, sample_evenly
from learnscope.gradients.content import l2_normalize
from learnscope.gradients.selection import find_layers
from learnscope.gradients.sketch import Sketcher
from learnscope.gradients.verification import report_uncovered, verify_layers
from learnscope.gradients.whitened import fit_whitened_projections
from learnscope.index.explain import explain_score
from learnscope.models.base import ModelWrapper
from learnscope.models.kernels import linear
from learnscope.models.outputs import ModelOutputs
from learnscope.objectives.base import compute_row_losses, get_objective
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.tensors import Tensors

_SKETCH_DIM, _SAMPLE_ROW_COUNT, _ROWS_PER_SKETCH = 64, 512, 128


class ChangeAttributor:
    def __init__(
        self,
        base: ModelWrapper,
        rows: Sequence[Example],
        queries: Sequence[Example],
        batch_tokens: int | None,
    ) -> None:
        self.rows, self.queries, sample = rows, queries, sample_evenly(rows, _SAMPLE_ROW_COUNT)
        self.capture = verify_layers(base, find_layers(base), sample, batch_tokens)
        report_uncovered(base, self.capture.layers)
        projections = fit_whitened_projections(self.capture, [*sample, *queries], _SKETCH_DIM, 0)
        self.sketcher = Sketcher(self.capture, projections)
        self.precision = self.sketcher.choose_precision("auto", rows)

    def compute_alignments(
        self, compute_tuned_gradient: Callable[[Batch], Tensor], cache: ArtifactCache
    ) -> tuple[Tensor, Tensor]:
        """Return `[queries, rows]` cosines, and each row's gradient norm relative to the RMS.

        A row with a smaller norm counts as 1, and has its cosines scaled down instead.
        `compute_tuned_gradient` is the tuned model's `compute_feature_gradient`.
        """
        sketch = self.sketcher.sketch

        def compute_change_loss(outputs: ModelOutputs, batch: Batch) -> Tensor:
            if get_objective(batch).name != "sft":  # its regression is an increase in that loss
                return -compute_row_losses(outputs, batch)
            tuned_gradient = compute_tuned_gradient(batch).to(outputs.features)
            step = compute_feature_gradient(outputs) - tuned_gradient
            return batch.layout.sum_by_row(outputs.sum_by_segment((outputs.features * step).sum(1)))

        with self.capture.open_session() as session:
            queries = sketch(session, self.queries, compute_change_loss).values
        with self.capture.open_session(self.precision) as session:
            sample = sketch(session, sample_evenly(self.rows, _ROWS_PER_SKETCH)).values
            mean_squares = sample.double().square().sum(2).mean(0)  # to weight layers equally
            weights = mean_squares.rsqrt().where(mean_squares > 0, 0).float()[:, None]
            unit_queries = l2_normalize((queries * weights).flatten(1))
            self.directions = unit_queries.view_as(queries) * weights

            def compare_chunk(chunk: list[Example]) -> Tensors:
                dots, norms = [], []
                for examples in batched(chunk, _ROWS_PER_SKETCH):
                    values = sketch(session, examples).values
                    dots.append(linear(values.flatten(1), self.directions.flatten(1)))
                    norms.append((values * weights).flatten(1).norm(dim=1))
                return {"dots": torch.cat(dots), "lengths": torch.cat(norms)}

            chunks = self.capture.batcher.split_chunks(self.rows)
            units = {f"rows-{chunk[0].row}-{chunk[-1].row}": chunk for chunk in chunks}
            results = cache.map(units, compare_chunk, "Attributing")
        dots, norms = (torch.cat([r[key] for r in results]) for key in ("dots", "lengths"))
        rms = norms.double().square().mean().sqrt().float().clamp(min=1e-30)
        return dots.T / norms.maximum(rms), (norms / rms).clamp(min=1)

    def compute_token_scores(self, index: int, row: Example) -> tuple[list[str], list[float]]:
        """Split the alignment of `row` with query `index` by token, after `compute_alignments`."""
        with self.capture.open_session() as session:
            explanation = explain_score(self.sketcher, session, row, self.directions[index], 0.0)
        return explanation.tokens, explanation.token_scores


def compute_feature_gradient(outputs: ModelOutputs) -> Tensor:
    """Return the loss's gradient in the features, up to a term that is the same for any model."""
    features = outputs.features.detach()
    if outputs.head is None:
        is_softmax = features.shape[1] > 1 and bool((outputs.targets >= 0).all())
        return features.softmax(1) if is_softmax else features
    with torch.enable_grad():
        losses = replace(outputs, features=features.requires_grad_()).token_losses
        return torch.autograd.grad(losses.sum(), features)[0]
