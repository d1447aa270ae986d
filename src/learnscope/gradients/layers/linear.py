"""`nn.Linear`, and GPT-2's `Conv1D`, which is a linear layer with a transposed weight."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.gradients.layers.base import LayerAdapter, register_layer_adapter
from learnscope.models.adapters import is_quantized
from learnscope.models.kernels import linear
from learnscope.models.precision import get_linear_weight


@register_layer_adapter
class LinearAdapter(LayerAdapter):
    @classmethod
    def find_modules(cls, name: str, module: nn.Module) -> dict[str, Any]:
        weight = get_linear_weight(module)
        # nn.MultiheadAttention never calls its out_proj, and routers return several tensors.
        is_out_proj = isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
        is_excluded = is_out_proj or type(module).__name__.endswith("Router")
        return {} if weight is None or is_excluded or is_quantized(weight) else {name: module}

    def to_matrix(self, weight: Tensor) -> Tensor:
        return weight if isinstance(self.module, nn.Linear) else weight.T

    def project_inputs(self, inputs: Tensor, basis: Tensor) -> Tensor:
        return linear(inputs.to(basis.dtype), *self.split_basis(basis))

    def project_outputs(self, gradient: Tensor, basis: Tensor) -> Tensor:
        return linear(gradient.to(basis.dtype), basis)

    def unfold_inputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        return F.pad(inputs.to(dtype), (0, 1), value=1.0) if self.has_bias else inputs.to(dtype)

    def unfold_outputs(self, gradient: Tensor) -> Tensor:
        return gradient
