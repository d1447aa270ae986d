"""The curvature of a loss in a batch's features: the middle of the Gauss-Newton matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

from learnscope.data.batching import Batch
from learnscope.errors import LearnscopeError
from learnscope.models.kernels import linear
from learnscope.models.outputs import ModelOutputs

UniformSampler = Callable[[int], Tensor]
"""Returns `[predictions, n]` uniform samples, given n."""


class OutputCurvature(Protocol):
    def sample(self, draw_uniform: UniformSampler) -> Tensor:
        """Return a cotangent of the features whose expected outer product is the curvature."""

    def multiply(self, tangents: Tensor) -> Tensor:
        """Multiply each of the `[n, predictions, features]` tangents by the curvature."""


@dataclass(frozen=True)
class CrossEntropyCurvature:
    """The Fisher information of each prediction's softmax, times its `[predictions, 1]` weight."""

    outputs: ModelOutputs
    weights: Tensor

    @torch.no_grad()
    def sample(self, draw_uniform: UniformSampler) -> Tensor:
        # The gradients under two sampled labels differ by two rows of the head, which suffices.
        labels, head = self.outputs.sample_labels(draw_uniform(2)), self.outputs.head
        if head:
            difference = head.layer.weight[labels[:, 0]] - head.layer.weight[labels[:, 1]]
        else:
            signs = self.weights.new_tensor([1, -1]).expand_as(labels)
            difference = torch.zeros_like(self.outputs.features).scatter_add_(1, labels, signs)
        return difference * (self.weights / 2).sqrt()

    @torch.no_grad()
    def multiply(self, tangents: Tensor) -> Tensor:
        head, size = self.outputs.head, self.outputs.rows_per_chunk // 4 + 1
        products = torch.empty_like(tangents)
        chunks = self.outputs.iterate_logits(size), tangents.split(size, 1), products.split(size, 1)
        for logits, chunk_tangents, chunk_products in zip(*chunks, strict=True):
            probabilities = logits.softmax(1)
            for tangent, product in zip(chunk_tangents, chunk_products, strict=True):
                logit_tangent = linear(tangent, head.layer.weight) if head else tangent
                hvp = _multiply_softmax_hessian(probabilities, logit_tangent)
                product.copy_(linear(hvp, head.layer.weight.T) if head else hvp)
        return products * self.weights


class TaskCurvature:
    """A loss on logits, identified by its Hessian as either softmax or elementwise."""

    def __init__(self, logits: Tensor, total_loss: Tensor) -> None:
        (gradient,) = torch.autograd.grad(total_loss, logits, create_graph=True)

        def compute_hvp(tangent: Tensor) -> Tensor:
            if not gradient.requires_grad:
                return torch.zeros_like(tangent)
            return torch.autograd.grad(gradient, logits, tangent, True, materialize_grads=True)[0]

        tangent = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
        hvp, diagonal = compute_hvp(tangent), compute_hvp(torch.ones_like(tangent))
        self.probabilities = logits.detach().softmax(1)
        softmax_hvp = _multiply_softmax_hessian(self.probabilities, tangent)
        scale = (vecdot(hvp, softmax_hvp) / softmax_hvp.square().sum(1).clamp(min=1e-30))[:, None]
        candidates = scale * softmax_hvp, diagonal * tangent
        errors = [float((hvp - candidate).norm()) for candidate in candidates]
        self.is_softmax = errors[0] < errors[1]
        self.scale = (scale if self.is_softmax else diagonal).clamp(min=0)
        if min(errors) > 0.01 * float(hvp.norm()) + 1e-5 * float(tangent.norm()):
            raise LearnscopeError(
                "EK-FAC needs a loss that is a softmax cross-entropy over the last axis of the "
                "logits, or a sum over single logits, such as squared error. This task's is "
                "neither. Use --method trak, tracin or unrolled."
            )

    def sample(self, draw_uniform: UniformSampler) -> Tensor:
        # With few classes, one sign per class has far less variance than one sampled label.
        noise = (draw_uniform(self.probabilities.shape[1]) < 0.5).to(self.scale) * 2 - 1
        if self.is_softmax:
            noise = noise * self.probabilities.sqrt()
            noise = noise - self.probabilities * noise.sum(1, keepdim=True)
        return noise * self.scale.sqrt()

    def multiply(self, tangents: Tensor) -> Tensor:
        if self.is_softmax:
            tangents = _multiply_softmax_hessian(self.probabilities, tangents)
        return tangents * self.scale


class RankOneCurvature:
    """For each row, the outer product of the gradient of its entry in `row_values`."""

    def __init__(self, outputs: ModelOutputs, batch: Batch, row_values: Tensor) -> None:
        total = row_values.sum()
        (self.gradient,) = torch.autograd.grad(total, outputs.features, retain_graph=True)
        self.row_count = len(batch.rows)
        segment_rows = [index for index, row in enumerate(batch.rows) for _ in row.segments]
        self.row_indices = outputs.targets.new_tensor(segment_rows)[outputs.segment_indices]

    def sample(self, draw_uniform: UniformSampler) -> Tensor:
        return self.gradient

    def multiply(self, tangents: Tensor) -> Tensor:
        dots = tangents.new_zeros(len(tangents), self.row_count)
        dots.index_add_(1, self.row_indices, vecdot(tangents, self.gradient))
        return dots[:, self.row_indices, None] * self.gradient


@dataclass(frozen=True)
class WeightedCurvature:
    curvature: OutputCurvature
    weights: Tensor
    """`[predictions, 1]`, equal within each row."""

    def sample(self, draw_uniform: UniformSampler) -> Tensor:
        return self.curvature.sample(draw_uniform) * self.weights.sqrt()

    def multiply(self, tangents: Tensor) -> Tensor:
        return self.curvature.multiply(tangents).mul_(self.weights)


def _multiply_softmax_hessian(probabilities: Tensor, tangents: Tensor) -> Tensor:
    return (tangents - vecdot(probabilities, tangents)[..., None]).mul_(probabilities)
