"""Matrix products that use the fastest kernel for the device."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# PyTorch sends fp32 products to MKL, which leaves AVX-512 unused on AMD processors.
# oneDNN, which ships with it, uses it everywhere, with the same precision.
_USE_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_MIN_ONEDNN_MULTIPLY_ADDS = 1 << 22  # below this, its setup costs more than it saves


def limit_onednn_caches() -> None:
    """Limit oneDNN's cache of 1,024 kernels, which takes hundreds of megabytes for no benefit."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # read on first use
        os.environ.setdefault(name, "96")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` with the fastest kernel. It is differentiable to any order."""
    if (
        _USE_ONEDNN
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and inputs.numel() * weight.shape[0] >= _MIN_ONEDNN_MULTIPLY_ADDS
        and not torch.compiler.is_compiling()
    ):
        return _OneDnnLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


def sum_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.mT @ right`, for `[batch, positions, width]` tensors."""
    is_large = left[0].numel() * right.shape[2] >= _MIN_ONEDNN_MULTIPLY_ADDS
    if _USE_ONEDNN and left.is_cpu and left.dtype == torch.float32 and is_large:
        return torch.stack([linear(a.T, b.T) for a, b in zip(left, right, strict=True)])
    return left.mT @ right


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()  # other strides select a slow fallback kernel
        bias = None if bias is None else bias.contiguous()
        product = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return product.detach()  # not a view, so that an in-place activation may follow

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad
        flat = gradient.reshape(-1, gradient.shape[-1])
        return (
            linear(gradient, weight.T) if needs_inputs else None,
            linear(flat.T, inputs.reshape(len(flat), -1).T) if needs_weight else None,
            flat.sum(0) if needs_bias else None,
        )
