"""Projections that whiten a layer's inputs and output gradients before reducing them.

A random projection adds the variance of common directions to rare ones, such as a name's, and no
preconditioner that is applied afterwards can separate them again.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from learnscope.data.examples import Example, count_tokens
from learnscope.data.layout import BatchLayout
from learnscope.gradients.capture import CallbackReducer, GradientCapture
from learnscope.gradients.content import l2_normalize
from learnscope.gradients.covariance import Covariance, add_factor_covariances
from learnscope.gradients.projection import Projection, draw_random_signs
from learnscope.objectives.base import LossFunction, compute_row_losses

_MAX_WIDTH = 512  # wider sides are first projected to this, which bounds the covariances' size
_SAMPLE_TOKENS = 32768
_DAMPING = 0.01


def fit_whitened_projections(
    capture: GradientCapture,
    examples: Sequence[Example],
    dim: int,
    seed: int,
    compute_losses: LossFunction = compute_row_losses,
) -> list[Projection]:
    layers = capture.layers
    keys = [[f"{seed}/{layer.name}/{side}" for side in ("outputs", "inputs")] for layer in layers]
    bases = [
        [
            draw_random_signs(f"{key}/wide", min(_MAX_WIDTH, width), width).to(layer.device)
            for key, width in zip(pair, layer.shape, strict=True)
        ]
        for pair, layer in zip(keys, layers, strict=True)
    ]
    covariances = [[Covariance(len(b), torch.float64, b.device) for b in pair] for pair in bases]

    def accumulate(index: int, inputs: Tensor, gradient: Tensor, _: BatchLayout) -> None:
        outputs = l2_normalize(layers[index].project_outputs(gradient, bases[index][0]))
        inputs = layers[index].project_inputs(inputs, bases[index][1])
        add_factor_covariances(covariances[index], outputs, inputs)

    def whiten(key: str, basis: Tensor, covariance: Covariance) -> Tensor:
        variances, directions = (tensor.cpu() for tensor in covariance.decompose())
        gains = (variances / variances.mean().clamp(min=1e-300) + _DAMPING).rsqrt()
        whitening = (directions.T * gains) @ directions
        return draw_random_signs(key, dim, len(basis)) @ whitening.float() @ basis.cpu()

    with capture.open_session() as session:
        reducer = CallbackReducer(accumulate)
        capture.batcher.run(
            partial(capture.reduce_batch, session, reducer=reducer, compute_losses=compute_losses),
            examples[:: 1 + count_tokens(examples) // _SAMPLE_TOKENS],
        )
    return [
        Projection(*map(whiten, *sides)) for sides in zip(keys, bases, covariances, strict=True)
    ]
