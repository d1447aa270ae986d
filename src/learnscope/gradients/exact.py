"""Rows' gradients without a projection. Only the queries' are ever materialized whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.gradients.capture import GradientCapture
from learnscope.gradients.factors import FactorReducer, GradientFactors
from learnscope.gradients.projection import draw_projections
from learnscope.gradients.sketch import Sketcher
from learnscope.models.base import require_finite
from learnscope.models.precision import FP32, Precision
from learnscope.objectives.base import LossFunction, compute_row_losses

LayerMatrices = list[Tensor]
"""For each layer, `[n, outputs, inputs]`."""
FactorVisitor = Callable[[Tensor, int, GradientFactors], None]
"""Takes the example index of each row, the layer index and the factors."""

_PRECISION_CHECK_DIM = 16


@dataclass(frozen=True)
class ExactGradients:
    capture: GradientCapture
    precision: Precision = FP32

    @staticmethod
    def with_checked_precision(
        capture: GradientCapture, name: str, examples: Sequence[Example]
    ) -> "ExactGradients":
        sketcher = Sketcher(capture, draw_projections(capture.layers, _PRECISION_CHECK_DIM, 0))
        return ExactGradients(capture, sketcher.choose_precision(name, examples))

    @property
    def dtype(self) -> torch.dtype:
        if self.capture.layers[0].module.weight.dtype == torch.float64:
            return torch.float64
        return torch.bfloat16 if self.precision.body == torch.bfloat16 else torch.float32

    @property
    def weight_count(self) -> int:
        return sum(layer.weight_count for layer in self.capture.layers)

    def create_zeros(self, *leading_shape: int, dtype: torch.dtype | None = None) -> LayerMatrices:
        create = partial(torch.zeros, *leading_shape, dtype=dtype or self.dtype)
        return [create(*layer.shape, device=layer.device) for layer in self.capture.layers]

    def visit_factors(
        self,
        examples: Sequence[Example],
        visit: FactorVisitor,
        compute_losses: LossFunction = compute_row_losses,
    ) -> None:
        def reduce_batch(batch: Batch) -> None:
            visit_batch = partial(visit, torch.tensor(batch.example_indices))
            reducer = FactorReducer(self.capture.layers, self.dtype, visit_batch)
            self.capture.reduce_batch(session, batch, reducer, compute_losses)
            with self.capture.batcher.forbid_retry(lambda: True):
                reducer.flush()

        with self.capture.open_session(self.precision) as session:
            self.capture.batcher.run(reduce_batch, examples)

    def compute_gradients(
        self,
        examples: Sequence[Example],
        transform: Callable[[int, GradientFactors], GradientFactors] = lambda _, factors: factors,
    ) -> LayerMatrices:
        totals = self.create_zeros(len(examples))

        def add(indices: Tensor, layer_index: int, factors: GradientFactors) -> None:
            for matrices in transform(layer_index, factors).iterate_matrices():
                chunk_indices, indices = indices.tensor_split([len(matrices)])
                totals[layer_index].index_add_(0, chunk_indices.to(matrices.device), matrices)

        self.visit_factors(examples, add)
        return totals

    def compute_dot_products(
        self, examples: Sequence[Example], directions: LayerMatrices
    ) -> Tensor:
        """Return `[directions, examples]` products with each example's gradient."""
        scores = torch.zeros(len(examples), len(directions[0]), dtype=torch.float64)

        def add(indices: Tensor, layer_index: int, factors: GradientFactors) -> None:
            products = factors.compute_dot_products(directions[layer_index])
            scores.index_add_(0, indices, products.to(scores))

        self.visit_factors(examples, add)
        require_finite(scores, [example.row for example in examples], "score")
        return scores.T

    def compute_norms(self, examples: Sequence[Example]) -> Tensor:
        squares = torch.zeros(len(examples), dtype=torch.float64)

        def add(indices: Tensor, _: int, factors: GradientFactors) -> None:
            squares.index_add_(0, indices, factors.compute_norms().square().to(squares))

        # The gradients of a long row's terms must be summed before they are squared.
        long_indices = {i for i, example in enumerate(examples) if len(example.split_terms()) > 1}
        short = [
            replace(e, segments=[]) if i in long_indices else e for i, e in enumerate(examples)
        ]
        self.visit_factors(short, add)
        for index in long_indices:
            gradients = self.compute_gradients([examples[index]])
            squares[index] = compute_inner_products(gradients, gradients)[0]
        return squares.sqrt()


def compute_inner_products(first: LayerMatrices, second: LayerMatrices) -> Tensor:
    pairs = zip(first, second, strict=True)
    return torch.stack([(a * b).sum((1, 2), dtype=torch.float64).cpu() for a, b in pairs]).sum(0)
