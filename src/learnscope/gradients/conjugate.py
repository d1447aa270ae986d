"""Solves with the exact Gauss-Newton matrix by conjugate gradients, preconditioned by EK-FAC."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from learnscope import distributed
from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.gradients.capture import GradientCapture
from learnscope.gradients.ekfac import EkfacFactors
from learnscope.gradients.exact import LayerMatrices, compute_inner_products
from learnscope.gradients.layers.base import register_layer_hooks
from learnscope.models.kernels import linear
from learnscope.models.session import ModelSession, open_session
from learnscope.objectives.base import build_curvature
from learnscope.progress import show_progress

COPIES_PER_QUERY = 5
"""How many tensors of the size of a query's gradient are held at once."""


def solve_conjugate_gradients(
    capture: GradientCapture,
    examples: Sequence[Example],
    preconditioner: EkfacFactors,
    residual: LayerMatrices,
    damping: float,
    step_count: int,
) -> LayerMatrices:
    """Multiply `residual`, which is overwritten, by the damped inverse curvature of `examples`."""
    solution = [torch.zeros_like(matrix) for matrix in residual]
    direction = preconditioner.solve(residual, damping)
    residual_norm = compute_inner_products(residual, direction)
    ridges = preconditioner.compute_ridges(damping)
    for _ in show_progress(range(step_count), "Conjugate gradients", delay=1):
        product = compute_hvp(capture, examples, direction)
        for total, ridge, matrix in zip(product, ridges, direction, strict=True):
            total.add_(matrix, alpha=ridge)
        step_size = _divide_or_zero(residual_norm, compute_inner_products(direction, product))
        _add_scaled(solution, step_size, direction)
        _add_scaled(residual, -step_size, product)
        product = preconditioner.solve(residual, damping)
        previous_norm, residual_norm = residual_norm, compute_inner_products(residual, product)
        _add_scaled(product, _divide_or_zero(residual_norm, previous_norm), direction)
        direction = product
    return solution


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator / denominator).where(denominator > 0, 0)  # zero once a query has converged


def _add_scaled(totals: LayerMatrices, scales: Tensor, matrices: LayerMatrices) -> None:
    for total, matrix in zip(totals, matrices, strict=True):
        total.addcmul_(scales.to(matrix)[:, None, None], matrix)


def compute_hvp(
    capture: GradientCapture, examples: Sequence[Example], directions: LayerMatrices
) -> LayerMatrices:
    """Multiply each direction by the Gauss-Newton matrix of `examples`."""
    totals = [torch.zeros_like(matrix) for matrix in directions]
    model, batcher = capture.model, capture.batcher
    with open_session(model, gradients="activations", kernels="twice_differentiable") as session:
        for chunk in distributed.get_local_items(batcher.split_chunks(examples)):
            batcher.run(partial(_add_batch_hvp, capture, session, directions, totals), chunk)
    distributed.all_reduce_sum(totals)
    return totals


def _add_batch_hvp(
    capture: GradientCapture,
    session: ModelSession,
    directions: LayerMatrices,
    totals: LayerMatrices,
    batch: Batch,
) -> None:
    """One forward pass and its graph serve every direction."""
    layers, calls = capture.layers, list[tuple[int, Tensor, Tensor]]()

    def tap(layer_index: int, inputs: Tensor, output: Tensor) -> Tensor:
        output = output if output.requires_grad else output.detach().requires_grad_()
        unfolded = layers[layer_index].unfold_inputs(inputs.detach(), output.dtype)
        calls.append((layer_index, unfolded.flatten(0, -2), output))
        return output.clone()  # an in-place activation may follow

    with register_layer_hooks(layers, tap):
        outputs = session.forward(batch)
    if not calls:
        return
    curvature = build_curvature(outputs, batch)
    # The backward pass is linear in `cotangent`, so its own backward pass is a forward-mode one.
    cotangent = torch.zeros_like(outputs.features, requires_grad=True)
    vjps = torch.autograd.grad(
        outputs.features, [c[2] for c in calls], cotangent, create_graph=True, allow_unused=True
    )
    calls = [call for call, vjp in zip(calls, vjps, strict=True) if vjp is not None]
    used_vjps = zip(calls, (vjp for vjp in vjps if vjp is not None), strict=True)
    unfolded_vjps = [layers[call[0]].unfold_outputs(vjp).flatten(0, -2) for call, vjp in used_vjps]
    tangents: list[Tensor] = []
    for query in range(len(directions[0])):
        output_tangents = [linear(inputs, directions[index][query]) for index, inputs, _ in calls]
        tangents += torch.autograd.grad(unfolded_vjps, cotangent, output_tangents, True)
    products = curvature.multiply(torch.stack(tangents))
    with capture.batcher.forbid_retry(lambda: True):
        for query, product in enumerate(products):
            gradients = torch.autograd.grad(outputs.features, [c[2] for c in calls], product, True)
            for (index, inputs, _), gradient in zip(calls, gradients, strict=True):
                unfolded = layers[index].unfold_outputs(gradient).flatten(0, -2)
                totals[index][query] += linear(unfolded.T, inputs.T)
