"""Each layer's second moment of sketches, as an eigenbasis and the variances in it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from learnscope.gradients.covariance import Covariance
from learnscope.models.kernels import linear

WeightedSample = tuple[Callable[[], Iterable[Tensor]], float]
"""A function that iterates over `[n, layers, p * p]` blocks, and the weight of each sketch."""


@dataclass(frozen=True)
class SketchCovariance:
    bases: Tensor
    """`[layers, 1, p * p, p * p]`, or a Kronecker pair as `[layers, 2, p, p]`. Rows are vectors."""
    variances: Tensor
    """`[layers, p * p]`, in double precision since they are squares."""

    def build_power(self, exponent: float, damping: float) -> Callable[[Tensor], Tensor]:
        """Return the multiplication by `(H + damping * mean(eig(H)) * I) ** exponent`."""
        mean = self.variances.mean(dim=1, keepdim=True)
        # A layer whose gradients are all zero cannot be whitened.
        gains = ((self.variances + damping * mean) ** exponent).where(mean > 0, 0)
        # Multiplying twice by the square root avoids fp32 overflow at extreme gradient scales.
        roots, bases = gains.sqrt().float(), self.bases
        return lambda sketches: _change_basis(
            _change_basis(sketches, bases) * roots * roots, bases.mT
        )


def fit_sketch_covariance(samples: Sequence[WeightedSample], factored: bool) -> SketchCovariance:
    covariances: list[list[Covariance]] = []
    for iter_blocks, weight in samples:
        for block in iter_blocks():
            for index, sketches in enumerate(block.unbind(1)):
                sides = _split_sides(sketches) if factored else [sketches]
                if index == len(covariances):
                    covariances.append([Covariance(s.shape[1], torch.float64) for s in sides])
                for covariance, vectors in zip(covariances[index], sides, strict=True):
                    covariance.add(vectors, weight)
    decompositions = [[covariance.decompose() for covariance in pair] for pair in covariances]
    bases = torch.stack([torch.stack([d[1].float() for d in pair]) for pair in decompositions])
    if not factored:
        return SketchCovariance(bases, torch.stack([pair[0][0] for pair in decompositions]))
    # As in EK-FAC, the variances are measured in the Kronecker basis, not taken as a product.
    variances = torch.zeros(len(bases), bases.shape[-1] ** 2, dtype=torch.float64)
    for iter_blocks, weight in samples:
        for block in iter_blocks():
            variances += weight * _change_basis(block, bases).double().square().sum(0)
    return SketchCovariance(bases, variances)


def _split_sides(sketches: Tensor) -> list[Tensor]:
    """Return the rows and the columns of the sketch matrices."""
    matrices = sketches.unflatten(1, (round(sketches.shape[1] ** 0.5), -1))
    return [matrices.flatten(0, 1), matrices.mT.flatten(0, 1)]


def _change_basis(sketches: Tensor, bases: Tensor) -> Tensor:
    rotated = torch.empty_like(sketches)
    for layer_index, pair in enumerate(bases):
        values = sketches[:, layer_index]
        if len(pair) == 2:
            values = values.unflatten(1, (pair.shape[-1], -1))
            values = linear(linear(values, pair[0]).mT, pair[1]).mT.flatten(1)
        else:
            values = linear(values, pair[0])
        rotated[:, layer_index] = values
    return rotated
