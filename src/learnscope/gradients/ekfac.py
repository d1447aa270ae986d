"""EK-FAC (George et al., 2018): each layer's Fisher, as variances in a Kronecker basis."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from learnscope import distributed
from learnscope.data.batching import Batch
from learnscope.data.examples import Example, sample_by_tokens
from learnscope.gradients.covariance import Covariance, add_factor_covariances
from learnscope.gradients.exact import ExactGradients, FactorVisitor, LayerMatrices
from learnscope.gradients.factors import GradientFactors, change_basis
from learnscope.models.base import require_finite
from learnscope.models.outputs import ModelOutputs
from learnscope.objectives.base import build_curvature
from learnscope.progress import show_progress

# A wider side keeps the standard basis.
_MAX_BASIS_WIDTH = 32769  # its covariance takes 4 GB
_MAX_VOCABULARY_BASIS = 4096


@dataclass(frozen=True)
class EkfacFactors:
    """The Fisher of the loss summed over all rows. Each list has one entry per layer."""

    output_bases: list[Tensor]
    """Orthonormal, with one vector per row. An empty basis is the standard one."""
    input_bases: list[Tensor]
    variances: list[Tensor]
    """`[outputs, inputs]`"""

    def to_tensors(self) -> dict[str, Tensor]:
        lists = {
            "outputs": self.output_bases,
            "inputs": self.input_bases,
            "variances": self.variances,
        }
        return {f"{key}/{i}": t for key, tensors in lists.items() for i, t in enumerate(tensors)}

    @staticmethod
    def from_tensors(tensors: dict[str, Tensor], gradients: ExactGradients) -> "EkfacFactors":
        def read(key: str, dtype: torch.dtype | None) -> list[Tensor]:
            layers = enumerate(gradients.capture.layers)
            return [tensors[f"{key}/{index}"].to(layer.device, dtype) for index, layer in layers]

        dtype = gradients.dtype
        return EkfacFactors(read("outputs", dtype), read("inputs", dtype), read("variances", None))

    def compute_ridges(self, damping: float) -> list[float]:
        """Return what is added to each layer's curvature: `damping` times a typical eigenvalue.

        Adam's steps shrink with the root of a layer's variance, so its ridge grows with that root.
        """
        roots = np.sqrt([float(variances.mean()) for variances in self.variances])
        typical = np.average(roots, weights=[variances.numel() for variances in self.variances])
        return (damping * roots * typical).tolist()

    def precondition_queries(
        self, gradients: ExactGradients, queries: Sequence[Example], damping: float
    ) -> LayerMatrices:
        """Return each query's gradient times the damped inverse."""
        # A query has few positions, so rotating its factors is cheaper than rotating their product.
        return self._solve_rotated(gradients.compute_gradients(queries, self.rotate), damping)

    def solve(self, matrices: LayerMatrices, damping: float) -> LayerMatrices:
        layers = zip(self.output_bases, matrices, self.input_bases, strict=True)
        return self._solve_rotated([_rotate_matrices(*layer) for layer in layers], damping)

    def rotate(self, layer_index: int, factors: GradientFactors) -> GradientFactors:
        return factors.rotate(self.output_bases[layer_index], self.input_bases[layer_index])

    def _solve_rotated(self, matrices: LayerMatrices, damping: float) -> LayerMatrices:
        """Divide by the damped variances and return to the standard basis, in place."""
        for index, ridge in enumerate(self.compute_ridges(damping)):
            damped = self.variances[index] + ridge
            gains = damped.reciprocal().where(damped > 0, 0)  # a layer may never be called
            left, right = self.output_bases[index].T, self.input_bases[index].T
            for chunk in matrices[index].split(max(1, (1 << 23) // gains.numel())):
                chunk.copy_(_rotate_matrices(left, (chunk * gains).to(chunk), right))
        return matrices


def _rotate_matrices(left: Tensor, matrices: Tensor, right: Tensor) -> Tensor:
    rotated = change_basis(matrices.mT.contiguous(), left.to(matrices))
    return change_basis(rotated.mT.contiguous(), right.to(matrices))


def fit_ekfac(
    gradients: ExactGradients, examples: Sequence[Example], max_tokens: int, seed: int
) -> EkfacFactors:
    """Fit in two passes over at most about `max_tokens` tokens of the usable `examples`."""
    capture, sample = gradients.capture, sample_by_tokens(examples, max_tokens)
    dtype = torch.promote_types(gradients.dtype, torch.float32)
    vocabulary_size = getattr(getattr(capture.model, "config", None), "vocab_size", None)

    def create_covariance(width: int, device: torch.device) -> Covariance:
        limit = _MAX_VOCABULARY_BASIS if width == vocabulary_size else _MAX_BASIS_WIDTH
        return Covariance(width if width <= limit else 0, dtype, device)

    def run_pass(pass_index: int, label: str, visit: FactorVisitor) -> None:
        compute_losses = partial(_sample_fisher_losses, (seed, pass_index))
        chunks = distributed.get_local_items(capture.batcher.split_chunks(sample))
        for chunk in show_progress(chunks, label, delay=1):
            gradients.visit_factors(chunk, visit, compute_losses)

    pairs = [[create_covariance(width, x.device) for width in x.shape] for x in capture.layers]
    run_pass(
        0, "Covariances", lambda _, i, f: add_factor_covariances(pairs[i], f.outputs, f.inputs)
    )
    distributed.all_reduce_sum(covariance.matrix for pair in pairs for covariance in pair)
    bases: tuple[list[Tensor], list[Tensor]] = [], []
    for _ in show_progress(capture.layers, "Eigenvectors", delay=1):
        for side, covariance in zip(bases, pairs.pop(0), strict=True):  # frees each covariance
            side.append(covariance.decompose()[1].to(gradients.dtype).contiguous())
    fit = EkfacFactors(*bases, gradients.create_zeros(dtype=dtype))
    run_pass(1, "Variances", lambda _, i, f: fit.rotate(i, f).add_squares(fit.variances[i]))
    distributed.all_reduce_sum(fit.variances)
    for variances in fit.variances:
        variances *= sum(e.target_count for e in examples) / sum(e.target_count for e in sample)
    return fit


def _sample_fisher_losses(seeds: tuple[int, ...], outputs: ModelOutputs, batch: Batch) -> Tensor:
    """A `LossFunction` whose gradient is a sample from the Fisher, whatever the batching."""
    segments = [(row.row, segment) for row in batch.rows for segment in row.segments]
    if not outputs.features.isfinite().all():
        rows = [segments[index][0] for index in outputs.segment_indices.tolist()]
        require_finite(outputs.features, rows, "output")

    def draw_uniform(width: int) -> Tensor:
        counts = torch.bincount(outputs.segment_indices, minlength=len(segments)).tolist()
        samples = []
        for (row, segment), count in zip(segments, counts, strict=True):
            position = 0 if segment.positions is None else int(segment.positions[segment.size // 2])
            rng = np.random.default_rng([*seeds, row, max(0, position)])
            samples.append(rng.random((count, width), np.float32))
        return torch.from_numpy(np.concatenate(samples)).to(outputs.features)

    products = outputs.features
    if products.requires_grad:
        curvature = build_curvature(outputs, batch)
        products = products * curvature.sample(draw_uniform)
    return batch.layout.sum_by_row(outputs.sum_by_segment(products.sum(1)))
