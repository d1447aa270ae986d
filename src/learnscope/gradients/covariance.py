"""The one covariance fit: an uncentered second moment of vectors, and its eigendecomposition."""

import torch
from torch import Tensor

from learnscope.errors import LearnscopeError
from learnscope.models.kernels import linear


class Covariance:
    def __init__(self, width: int, dtype: torch.dtype, device: torch.device | None = None) -> None:
        """A `width` of zero ignores its vectors, and decomposes to an empty basis."""
        self.matrix = torch.zeros(width, width, dtype=dtype, device=device)

    def add(self, vectors: Tensor, weight: float = 1.0) -> None:
        """Add the outer product of each of the `[n, width]` vectors."""
        if not (len(self.matrix) and len(vectors)):
            return
        columns = vectors.T.contiguous()
        if self.matrix.dtype == torch.float64:  # keep the fp32 product from underflowing
            scale = float(columns.abs().max().clamp(min=1e-37))
            columns, weight = columns / scale, weight * scale**2
        self.matrix.add_(linear(columns, columns), alpha=weight)

    def decompose(self) -> tuple[Tensor, Tensor]:
        """Return the eigenvalues in ascending order, and the eigenvectors as rows."""
        if not len(self.matrix):
            return self.matrix.diagonal(), self.matrix
        scale = self.matrix.diagonal().max().clamp(min=torch.finfo(self.matrix.dtype).tiny)
        if not scale.isfinite():
            raise LearnscopeError("The gradients are not finite. Try --precision fp32.")
        scaled = self.matrix / scale
        scaled.diagonal().add_(1e-7)  # the solver can stall on many exact zeros
        eigenvalues, eigenvectors = torch.linalg.eigh(scaled)
        return (eigenvalues - 1e-7).clamp(min=0) * scale, eigenvectors.T


def add_factor_covariances(pair: list[Covariance], outputs: Tensor, inputs: Tensor) -> None:
    """Add the positions that have a gradient. Others, such as padding, are not in the Fisher."""
    has_gradient = outputs.any(dim=-1)
    for covariance, vectors in zip(pair, (outputs, inputs), strict=True):
        covariance.add(vectors[has_gradient])
