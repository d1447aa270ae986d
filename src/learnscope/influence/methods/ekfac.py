"""Influence functions with EK-FAC, alone or as the preconditioner of conjugate gradients."""

from collections.abc import Sequence

from torch import Tensor

from learnscope.data.examples import Example
from learnscope.gradients.conjugate import COPIES_PER_QUERY, solve_conjugate_gradients
from learnscope.gradients.exact import LayerMatrices
from learnscope.influence.context import ScoringContext


def compute_ekfac(context: ScoringContext) -> Tensor:
    return context.compute_products(context.precondition_queries)


def compute_ekfac_cg(context: ScoringContext) -> Tensor:
    def solve(queries: Sequence[Example]) -> LayerMatrices:
        capture, factors = context.gradients.capture, context.ekfac_factors
        residual = context.gradients.compute_gradients(queries)
        return solve_conjugate_gradients(
            capture, context.rows, factors, residual, context.damping, context.settings.steps
        )

    return context.compute_products(solve, COPIES_PER_QUERY)
