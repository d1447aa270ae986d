"""The two factors of each layer's gradient, position by position: inputs and output gradients."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from learnscope.data.layout import BatchLayout
from learnscope.gradients.capture import GradientReducer
from learnscope.gradients.layers.base import LayerAdapter
from learnscope.models.base import upcast_to_float32
from learnscope.models.kernels import linear, sum_outer_products

_MAX_DENSE_VALUES = 1 << 24  # of materialized gradients


def change_basis(vectors: Tensor, basis: Tensor) -> Tensor:
    """Express `vectors` in `basis`. An empty basis is the standard one."""
    return linear(vectors, basis) if len(basis) else vectors


@dataclass(frozen=True)
class GradientFactors:
    """One layer's gradient for each row of a batch, as `outputs.mT @ inputs`."""

    outputs: Tensor
    """`[rows, positions, outputs]`"""
    inputs: Tensor
    """`[rows, positions, inputs]`"""

    def rotate(self, output_basis: Tensor, input_basis: Tensor) -> "GradientFactors":
        outputs = change_basis(self.outputs, output_basis)
        return GradientFactors(outputs, change_basis(self.inputs, input_basis))

    def iterate_matrices(self) -> Iterator[Tensor]:
        """Yield the materialized gradients, a few rows at a time."""
        size = max(1, _MAX_DENSE_VALUES // (self.outputs.shape[2] * self.inputs.shape[2]))
        return map(sum_outer_products, self.outputs.split(size), self.inputs.split(size))

    def compute_dot_products(self, directions: Tensor) -> Tensor:
        """Return `[rows, n]` products with `[n, outputs, inputs]` directions."""
        if self.inputs.shape[1] == 1:
            projected = linear(self.inputs[:, 0], directions.flatten(0, 1))
            return (projected.unflatten(1, (len(directions), -1)) @ self.outputs.mT)[:, :, 0]
        flat = directions.flatten(1)
        return torch.cat([linear(chunk.flatten(1), flat) for chunk in self.iterate_matrices()])

    def add_squares(self, total: Tensor) -> None:
        """Add each row's elementwise squared gradient to `total`."""
        if self.inputs.shape[1] == 1:
            squares = (upcast_to_float32(v[:, 0]).square().T for v in (self.outputs, self.inputs))
            total += linear(*squares)
            return
        for matrices in self.iterate_matrices():
            total += upcast_to_float32(matrices).square_().sum(0)

    def compute_norms(self) -> Tensor:
        def compute(values: Tensor) -> Tensor:
            return values.flatten(1).norm(dim=1, dtype=torch.float64)

        if self.inputs.shape[1] == 1:
            return compute(self.outputs) * compute(self.inputs)
        return torch.cat([compute(matrices) for matrices in self.iterate_matrices()])


class FactorReducer(GradientReducer):
    """Calls `visit` once per layer and batch, with repeated calls joined as further positions."""

    def __init__(
        self,
        layers: Sequence[LayerAdapter],
        dtype: torch.dtype,
        visit: Callable[[int, GradientFactors], None],
    ) -> None:
        self.layers, self.dtype, self.visit = layers, dtype, visit
        self.call_counts: Counter[int] = Counter()
        self.pending: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def compress_inputs(self, layer_index: int, inputs: Tensor) -> Tensor:
        self.call_counts[layer_index] += 1
        return inputs

    def reduce_layer(
        self, layer_index: int, inputs: Tensor, output_gradients: Tensor, layout: BatchLayout
    ) -> None:
        layer, calls = self.layers[layer_index], self.pending.setdefault(layer_index, [])
        outputs = layout.group_by_row(layer.unfold_outputs(output_gradients.to(self.dtype)))
        calls.append((outputs, layout.group_by_row(layer.unfold_inputs(inputs, self.dtype))))
        if len(calls) == self.call_counts[layer_index]:
            self._flush_layer(layer_index)

    def flush(self) -> None:
        """Visit the layers of which some call did not reach the loss."""
        for layer_index in list(self.pending):
            self._flush_layer(layer_index)

    def _flush_layer(self, layer_index: int) -> None:
        sides = zip(*self.pending.pop(layer_index), strict=True)
        factors = GradientFactors(*(s[0] if len(s) == 1 else torch.cat(s, 1) for s in sides))
        self.visit(layer_index, factors)
