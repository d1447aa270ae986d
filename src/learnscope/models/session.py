"""Runs a model in one configuration. Nothing else modifies a module, and this restores it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from learnscope.data.batching import Batch
from learnscope.models.base import ModelWrapper
from learnscope.models.lm_head import ChunkedLMHead
from learnscope.models.outputs import ModelOutputs
from learnscope.models.patching import ModuleMode, freeze_module, run_eagerly, set_mode
from learnscope.models.precision import FP32, Precision, apply_precision

Kernels = Literal["fast", "twice_differentiable", "unmodified"]


@dataclass(frozen=True)
class ModelSession:
    model: ModelWrapper
    precision: Precision
    lm_head: ChunkedLMHead | None

    def forward(self, batch: Batch) -> ModelOutputs:
        return self.model.forward(self.model.collate(batch.segments), self)

    def autocast(self) -> torch.autocast:
        """Run attention and convolutions in the dtype of the linear layers."""
        dtype = None if self.precision.body == torch.float32 else self.precision.body
        return torch.autocast(self.model.device.type, dtype, enabled=dtype is not None)

    def with_current_weights(self) -> "ModelSession":
        """Return a session whose head has not cached the weights from before an update."""
        head = self.lm_head
        return replace(self, lm_head=replace(head)) if head and head.is_trained else self


@contextmanager
def open_session(
    model: ModelWrapper,
    precision: Precision = FP32,
    *,
    gradients: Literal["none", "activations", "parameters"] = "none",
    kernels: Kernels = "fast",
    mode: ModuleMode = "eval",
) -> Iterator[ModelSession]:
    """Configure `model` until the block ends. Sessions on one model can be nested.

    Args:
        gradients: What to differentiate. Except with `parameters`, the weights are frozen, and
            16-bit weights are upcast.
        kernels: `twice_differentiable` avoids the fused head and fused attention. `unmodified`
            also leaves the module's own layers in place.
    """
    with ExitStack() as stack:
        stack.enter_context(set_mode(model.module, mode))
        if gradients != "parameters":
            stack.enter_context(freeze_module(model.module))
        stack.enter_context(torch.set_grad_enabled(gradients != "none"))
        stack.enter_context(run_eagerly(model.module))
        if kernels != "unmodified":
            stack.enter_context(apply_precision(precision, model.module, model.device))
        if kernels != "fast":
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        layer = model.linear_head
        lm_head = ChunkedLMHead(layer, precision.head, kernels == "fast") if layer else None
        yield ModelSession(model, precision, lm_head)
