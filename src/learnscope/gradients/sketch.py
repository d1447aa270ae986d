"""Each example's projected gradient, from one forward and one backward pass over a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from learnscope.data.examples import Example
from learnscope.data.layout import BatchLayout
from learnscope.gradients.capture import GradientCapture, GradientReducer
from learnscope.gradients.content import ContentWeighting, l2_normalize
from learnscope.gradients.projection import Projection
from learnscope.models.base import require_finite, upcast_to_float32
from learnscope.models.precision import FP32, Precision, choose_precision
from learnscope.models.session import ModelSession
from learnscope.objectives.base import LossFunction, compute_log_odds_losses, compute_row_losses
from learnscope.progress import log

_MIN_ROWS_FOR_PRECISION_CHECK = 37  # the check costs as much as sketching fewer rows in fp32


@dataclass(frozen=True)
class Sketches:
    values: Tensor
    """`[examples, layers, p * p]`, zero for an example that cannot be scored."""
    losses: Tensor


@dataclass(frozen=True)
class Sketcher:
    capture: GradientCapture
    projections: Sequence[Projection]
    content: ContentWeighting | None = None
    """Sketch the reweighted gradient of the log-odds, instead of the gradient of the loss."""

    @property
    def dim(self) -> int:
        return len(self.projections[0].inputs)

    @property
    def loss_function(self) -> LossFunction:
        return compute_log_odds_losses if self.content else compute_row_losses

    def sketch(
        self,
        session: ModelSession,
        examples: Sequence[Example],
        compute_losses: LossFunction | None = None,
        on_rows: Callable[[int], object] = lambda row_count: None,
        check_finite: bool = True,
    ) -> Sketches:
        capture, device = self.capture, session.model.device
        values = torch.zeros(len(examples), len(capture.layers), self.dim**2, device=device)
        losses = torch.zeros(len(examples), device=device)
        reduce_batch = partial(
            capture.reduce_batch,
            session,
            reducer=SketchReducer(self, session.precision),
            compute_losses=compute_losses or self.loss_function,
        )
        for batch, (row_losses, sketches) in capture.batcher.map(reduce_batch, examples):
            indices = torch.tensor(batch.example_indices).to(device, non_blocking=True)
            stacked = torch.stack([sketch.to(device) for sketch in sketches], 1)
            values.index_add_(0, indices, stacked.flatten(2))
            losses.index_add_(0, indices, row_losses.float())
            on_rows(len(indices))
        if check_finite:
            require_finite(values, [example.row for example in examples], "gradient")
        return Sketches(values.cpu(), losses.cpu())

    def choose_precision(self, name: str, examples: Sequence[Example]) -> Precision:
        segment_count = sum(len(example.segments) for example in examples)
        if name == "auto" and segment_count < _MIN_ROWS_FOR_PRECISION_CHECK:
            log.info("Precision: fp32 (too few rows for a lower precision to save time).")
            return FP32

        def compute_sketches(precision: Precision, sample: list[Example]) -> Tensor:
            with self.capture.open_session(precision) as session:
                sketches = self.sketch(session, sample, check_finite=precision == FP32)
            return sketches.values.flatten(1)

        return choose_precision(name, compute_sketches, examples, self.capture.model.device)


class SketchReducer(GradientReducer):
    def __init__(self, sketcher: Sketcher, precision: Precision) -> None:
        self.layers, self.content = sketcher.capture.layers, sketcher.content
        self.result_shape = sketcher.dim, sketcher.dim
        weight_dtype = self.layers[0].module.weight.dtype
        dtype = precision.body if weight_dtype == torch.float32 else weight_dtype
        pairs = zip(sketcher.projections, self.layers, strict=True)
        self.projections = [projection.to(layer.device, dtype) for projection, layer in pairs]

    def compress_inputs(self, layer_index: int, inputs: Tensor) -> Tensor:
        return self.layers[layer_index].project_inputs(inputs, self.projections[layer_index].inputs)

    def reduce_layer(
        self, layer_index: int, inputs: Tensor, output_gradients: Tensor, layout: BatchLayout
    ) -> Tensor:
        basis = self.projections[layer_index].outputs
        outputs = self.layers[layer_index].project_outputs(output_gradients, basis)
        inputs, outputs = (upcast_to_float32(layout.group_by_row(v)) for v in (inputs, outputs))
        if self.content:
            inputs, outputs = self.content.weight_inputs(inputs), l2_normalize(outputs)
        return (outputs.mT @ inputs).float()
