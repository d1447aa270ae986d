"""The fallback for a layer whose weight is used without a call of its module.

The weight is treated as the layer's output for an identity input, so the output gradient is the
weight gradient that autograd computes. That is a sum over the batch, so a batch has one row.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from learnscope.gradients.layers.base import LayerAdapter, Tap
from learnscope.models.kernels import linear


@dataclass(frozen=True)
class AutogradAdapter(LayerAdapter):
    inner: LayerAdapter
    owners: tuple[tuple[tuple[nn.Module, str], ...], ...]
    """For each parameter, every module and attribute name under which it is registered."""

    has_positions = False

    @staticmethod
    def from_layer(layer: LayerAdapter, root: nn.Module) -> "AutogradAdapter":
        owners = tuple(
            tuple(
                (module, name)
                for module in root.modules()
                for name, candidate in module._parameters.items()
                if candidate is parameter
            )
            for parameter in layer.parameters
        )
        return AutogradAdapter(layer.name, layer.modules, layer, owners)

    @classmethod
    def find_modules(cls, name: str, module: nn.Module) -> dict[str, Any]:
        return {}

    @property
    def parameter_names(self) -> list[str]:
        return self.inner.parameter_names

    def to_matrix(self, weight: Tensor) -> Tensor:
        return self.inner.to_matrix(weight)

    def project_inputs(self, inputs: Tensor, basis: Tensor) -> Tensor:
        return basis.T[None]

    def project_outputs(self, gradient: Tensor, basis: Tensor) -> Tensor:
        return linear(gradient.to(basis.dtype), basis)

    def unfold_outputs(self, gradient: Tensor) -> Tensor:
        return gradient

    @contextmanager
    def intercept(self, tap: Tap) -> Iterator[None]:
        parameters = self.parameters
        matrix = tap(parameters[0].new_empty(0), self.join_parameters(*parameters).T[None])[0].T
        # `join_parameters` is a permutation, so its vector-Jacobian product is its inverse.
        leaves = [parameter.detach().requires_grad_() for parameter in parameters]
        replacements = torch.autograd.grad(
            self.join_parameters(*leaves), leaves, matrix, create_graph=True
        )
        with ExitStack() as stack:
            for owners, replacement in zip(self.owners, replacements, strict=True):
                for module, name in owners:
                    registry: dict[str, Any] = module._parameters
                    stack.callback(registry.__setitem__, name, registry[name])
                    registry[name] = replacement.contiguous()
            yield
