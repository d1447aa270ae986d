"""Runs a model's matrix products at a precision, and selects the fastest accurate precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from learnscope.data.examples import Example, count_tokens, sample_evenly
from learnscope.models.kernels import linear
from learnscope.models.patching import replace_forward
from learnscope.progress import log

MIN_COSINE = 0.999
_MIN_CHECK_ROWS, _MAX_CHECK_ROWS, _CHECK_TOKENS = 4, 12, 1536
# cuDNN attention builds a new execution plan for each shape, and every batch has a different one.
_CUDA_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Precision:
    name: str
    body: torch.dtype = torch.float32
    """The dtype of the layers' matrix products. Norms and the residual stream stay in fp32."""
    head: torch.dtype = torch.float32
    tf32: bool = False


FP32 = Precision("fp32")
PRECISIONS = {
    precision.name: precision
    for precision in (  # fastest first
        Precision("bf16", torch.bfloat16, torch.bfloat16),
        Precision("fp16", torch.float16, torch.bfloat16),
        Precision("tf32 with a bf16 head", head=torch.bfloat16, tf32=True),
        Precision("fp32 with a bf16 head", head=torch.bfloat16),
        FP32,
    )
}


def list_fast_precisions(device: torch.device) -> list[Precision]:
    """Return the reduced precisions that `device` supports natively, fastest first."""
    if device.type == "cuda":
        is_ampere_or_later = torch.cuda.get_device_capability(device) >= (8, 0)
        return list(PRECISIONS.values())[:-1] if is_ampere_or_later else []
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return [PRECISIONS["bf16"], PRECISIONS["fp32 with a bf16 head"]]
    return []


def choose_precision(
    name: str,
    compute_vectors: Callable[[Precision, list[Example]], Tensor],
    examples: Sequence[Example],
    device: torch.device,
) -> Precision:
    """Resolve `name`. `auto` is the fastest whose mean cosine to fp32 is at least `MIN_COSINE`."""
    if name != "auto":
        return PRECISIONS[name]
    sample: list[Example] = []
    for example in sample_evenly([e for e in examples if e.segments], _MAX_CHECK_ROWS):
        if len(sample) < _MIN_CHECK_ROWS or count_tokens(sample) < _CHECK_TOKENS:
            sample.append(example.split_terms()[0])
    candidates = list_fast_precisions(device)
    expected = compute_vectors(FP32, sample).double() if candidates else torch.empty(0)
    for candidate in candidates:
        vectors = compute_vectors(candidate, sample).double()
        cosine = float(F.cosine_similarity(expected, vectors, eps=1e-300)[expected.any(1)].mean())
        if cosine >= MIN_COSINE:
            log.info("Precision: %s (mean cosine to fp32 %.5f).", candidate.name, cosine)
            return candidate
        log.info("Not using %s: its mean cosine to fp32 is %.4f.", candidate.name, cosine)
    log.info("Precision: fp32.")
    return FP32


def get_linear_weight(module: nn.Module) -> Tensor | None:
    """Return the `[out, in]` weight of a Linear or of GPT-2's transposed Conv1D, else None."""
    if isinstance(module, nn.Linear):
        return module.weight
    if type(module).__name__ == "Conv1D":
        return module.weight.T  # type: ignore[return-value]
    return None


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether `module` computes `x W + b` and nothing else."""
    is_linear = type(module).forward is nn.Linear.forward or type(module).__name__ == "Conv1D"
    return is_linear and isinstance(vars(module).get("forward"), _LinearForward | None)


@contextmanager
def apply_precision(
    precision: Precision, module: nn.Module, device: torch.device
) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in module.modules():
            if is_plain_linear(layer):
                stack.enter_context(replace_forward(layer, _LinearForward(layer, precision.body)))
            elif type(layer).__name__ == "NewGELUActivation":  # fuses eight operations
                stack.enter_context(replace_forward(layer, partial(F.gelu, approximate="tanh")))
        stack.enter_context(patch.object(F, "scaled_dot_product_attention", _compute_attention))
        if device.type == "cuda":
            for backend in (torch.backends.cuda.matmul, torch.backends.cudnn.conv):  # type: ignore[attr-defined]
                stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "tf32" if precision.tf32 else "ieee"
            stack.enter_context(sdpa_kernel(_CUDA_ATTENTION))
        yield


def _compute_attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute fused attention, with the scale applied to `query`.

    The fused backward pass recomputes the logits and rounds their scaling differently, which
    corrupts the gradient of models with very large logits, such as Pythia.
    """
    if query.dtype == torch.float32 and query.requires_grad:
        scale = kwargs.get("scale")
        scales = query.new_full((query.shape[-2], 1), scale or query.shape[-1] ** -0.5)
        if kwargs.get("is_causal"):  # with one key, its gradient is zero and not rounding noise
            scales[0] = 0
        query = query * scales
        kwargs["scale"] = 1.0
    return torch._C._nn.scaled_dot_product_attention(query, *args, **kwargs)


class _LinearForward:
    """Caches a frozen layer's downcast weight, which autocast would convert on every call."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype
        self.cast_weight: Tensor | None = None

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (inputs,) = (*args, *kwargs.values())
        weight, bias = get_linear_weight(self.module), getattr(self.module, "bias", None)
        assert weight is not None
        if self.dtype == torch.float32 or weight.dtype != torch.float32:
            return linear(inputs, weight, bias)
        if weight.requires_grad:
            return F.linear(inputs.to(self.dtype), weight, bias)  # autocast converts the parameters
        if self.cast_weight is None:
            self.cast_weight = weight.to(self.dtype)
        bias = None if bias is None else bias.to(self.dtype)
        return F.linear(inputs.to(self.dtype), self.cast_weight, bias)
