"""Fused mixture-of-experts weights, which transformers stores as one tensor for all experts.

Such a tensor is one `[outputs, experts x inputs]` matrix, whose input for each of a token's
routes is zero outside that expert's block. The expert's index is the input's last column.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.gradients.layers.base import LayerAdapter, Tap, register_layer_adapter
from learnscope.models.base import upcast_to_float32
from learnscope.models.kernels import linear
from learnscope.models.patching import replace_forward


class ExpertProjection(nn.Module):
    """One fused tensor of `owner` as a module, so that hooks receive its inputs and outputs."""

    bias = None  # the experts' biases are applied, but not attributed

    def __init__(self, owner: Any, name: str) -> None:
        super().__init__()
        self.source = owner, name  # a tuple, so that `owner` does not become a submodule

    @property
    def weight(self) -> Tensor:
        return getattr(*self.source)

    def split_experts(self, weight: Tensor) -> Tensor:
        """Return `[experts, outputs, inputs]`."""
        return weight.mT if self.source[0].is_transposed else weight

    def forward(self, routed_inputs: Tensor) -> Tensor:
        owner, name = self.source
        outputs = _multiply_by_expert(routed_inputs, self.split_experts(self.weight))
        if owner.has_bias:
            outputs = outputs + getattr(owner, f"{name}_bias")[routed_inputs[:, -1].long()]
        return outputs


class _ExpertsForward:
    """Computes what `owner.forward` does. transformers' implementations expose no projection."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.projections = {name: ExpertProjection(owner, name) for name in _list_tensors(owner)}

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        hidden, routes, route_weights = (*args, *kwargs.values())
        owner, (up, down) = self.owner, self.projections.values()

        def attach_routes(inputs: Tensor) -> Tensor:
            return torch.cat([upcast_to_float32(inputs), routes.reshape(-1, 1)], dim=1)

        inner = up(attach_routes(hidden.repeat_interleave(routes.shape[1], dim=0)))
        outputs = down(
            attach_routes((owner._apply_gate if owner.has_gate else owner.act_fn)(inner))
        )
        if getattr(owner, "has_post_expert_norm", False):
            outputs = owner._apply_post_expert_norm(outputs, routes.flatten())
        weighted = outputs.unflatten(0, routes.shape) * route_weights[:, :, None]
        return weighted.sum(1).to(hidden.dtype)


@register_layer_adapter
class FusedExpertsAdapter(LayerAdapter):
    @classmethod
    def find_modules(cls, name: str, module: nn.Module) -> dict[str, Any]:
        down = getattr(module, "down_proj", None)
        if not (isinstance(down, nn.Parameter) and hasattr(module, "is_transposed")):
            return {}
        return {f"{name}.{n}": ExpertProjection(module, n) for n in _list_tensors(module)}

    @property
    def parameter_names(self) -> list[str]:
        return [self.name]

    def to_matrix(self, weight: Tensor) -> Tensor:
        return self.module.split_experts(weight).transpose(0, 1).flatten(1)

    def project_inputs(self, inputs: Tensor, basis: Tensor) -> Tensor:
        expert_bases = basis.unflatten(1, (len(self.module.weight), -1)).transpose(0, 1)
        return _multiply_by_expert(inputs, expert_bases)

    def project_outputs(self, gradient: Tensor, basis: Tensor) -> Tensor:
        return linear(gradient.to(basis.dtype), basis)

    def unfold_inputs(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        expert_mask = F.one_hot(inputs[:, -1].long(), len(self.module.weight)).to(dtype)
        return (expert_mask[:, :, None] * inputs[:, None, :-1].to(dtype)).flatten(1)

    def unfold_outputs(self, gradient: Tensor) -> Tensor:
        return gradient

    @contextmanager
    def intercept(self, tap: Tap) -> Iterator[None]:
        with ExitStack() as stack:
            for projection in self.modules:
                owner, name = projection.source
                if not isinstance(owner.forward, _ExpertsForward):
                    stack.enter_context(replace_forward(owner, _ExpertsForward(owner)))
                hook = owner.forward.projections[name].register_forward_hook
                stack.enter_context(
                    hook(lambda _, args, output: tap(args[0], output), prepend=True)
                )
            yield


def _list_tensors(owner: Any) -> tuple[str, str]:
    return "gate_up_proj" if owner.has_gate else "up_proj", "down_proj"


def _multiply_by_expert(routed_inputs: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each routed input by its expert's matrix of `[experts, outputs, inputs]`."""
    experts = routed_inputs[:, -1].long()
    order = experts.argsort(stable=True)
    groups = routed_inputs[order, :-1].to(matrices.dtype).split(experts.bincount().tolist())
    products = [linear(group, matrix) for group, matrix in zip(groups, matrices, strict=False)]
    return torch.cat(products)[order.argsort()]
