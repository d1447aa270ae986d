"""The one gradient capture: a forward and a backward pass that feed each layer to a reducer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from learnscope.data.batching import Batch, Batcher
from learnscope.data.layout import BatchLayout
from learnscope.gradients.layers.base import LayerAdapter, register_layer_hooks
from learnscope.models.base import ModelWrapper
from learnscope.models.precision import FP32, Precision
from learnscope.models.session import ModelSession, open_session
from learnscope.objectives.base import LossFunction, compute_row_losses


class GradientReducer(ABC):
    """Reduces a layer's inputs and output gradients, once for each call of the layer."""

    result_shape: tuple[int, ...] | None = None
    """The shape of one row's result, or None for a reducer that has only side effects."""

    def compress_inputs(self, layer_index: int, inputs: Tensor) -> Tensor:
        """Return what to save from the forward pass."""
        return inputs

    @abstractmethod
    def reduce_layer(
        self, layer_index: int, inputs: Tensor, output_gradients: Tensor, layout: BatchLayout
    ) -> Tensor | None:
        """Return `[rows, *result_shape]`. The results of repeated calls are summed."""


@dataclass(frozen=True)
class CallbackReducer(GradientReducer):
    callback: Callable[[int, Tensor, Tensor, BatchLayout], None]

    def reduce_layer(
        self, layer_index: int, inputs: Tensor, output_gradients: Tensor, layout: BatchLayout
    ) -> None:
        self.callback(layer_index, inputs, output_gradients, layout)


@dataclass(frozen=True)
class GradientCapture:
    """A model's layers, and a batcher under which their gradients can be split by row."""

    model: ModelWrapper
    layers: Sequence[LayerAdapter]
    batcher: Batcher

    def open_session(self, precision: Precision = FP32) -> AbstractContextManager[ModelSession]:
        return open_session(self.model, precision, gradients="activations")

    def reduce_batch(
        self,
        session: ModelSession,
        batch: Batch,
        reducer: GradientReducer,
        compute_losses: LossFunction = compute_row_losses,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Return each row's loss, and the reducer's result for each layer."""
        shape = () if reducer.result_shape is None else (len(batch.rows), *reducer.result_shape)
        results = [torch.zeros(shape, device=x.device, requires_grad=True) for x in self.layers]
        has_side_effects = False

        def reduce(layer_index: int, inputs: Tensor, gradient: Tensor) -> Tensor | None:
            nonlocal has_side_effects
            has_side_effects = reducer.result_shape is None
            with torch.autocast(gradient.device.type, enabled=False):
                return reducer.reduce_layer(layer_index, inputs, gradient, batch.layout)

        def tap(layer_index: int, inputs: Tensor, output: Tensor) -> Tensor:
            saved = reducer.compress_inputs(layer_index, inputs.detach())
            return _Tap.apply(output, results[layer_index], saved, partial(reduce, layer_index))

        with register_layer_hooks(self.layers, tap):
            losses = compute_losses(session.forward(batch), batch)
        if not losses.requires_grad:  # none of the layers was used
            return losses, [result.detach() for result in results]
        with self.batcher.forbid_retry(lambda: has_side_effects):
            reductions = torch.autograd.grad(losses.sum(), results, materialize_grads=True)
        return losses.detach(), reductions


class _Tap(torch.autograd.Function):
    """Passes a layer's output through, and returns the reduction as the gradient of `result`.

    Autograd then sums repeated calls, and stops below the lowest captured layer.
    """

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, result: Tensor, inputs: Tensor, reduce: Callable[..., Any]
    ) -> Tensor:
        ctx.reduce = reduce
        ctx.save_for_backward(inputs)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, ctx.reduce(*ctx.saved_tensors, gradient), None, None
