"""Compares the captured gradients with autograd's, layer by layer, on one small batch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from learnscope.data.batching import Batch, Batcher
from learnscope.data.examples import IGNORE_INDEX, Example, Segment
from learnscope.data.layout import NotBatchFirstError
from learnscope.errors import LearnscopeError
from learnscope.gradients.capture import GradientCapture
from learnscope.gradients.layers.autograd import AutogradAdapter
from learnscope.gradients.layers.base import LayerAdapter
from learnscope.gradients.projection import Projection, draw_projections
from learnscope.gradients.sketch import Sketcher, SketchReducer
from learnscope.models.adapters import is_adapter, list_adapter_parameters
from learnscope.models.base import ModelWrapper
from learnscope.models.outputs import ModelOutputs
from learnscope.models.precision import FP32
from learnscope.models.session import open_session
from learnscope.progress import log

_PROJECTION_DIM = 4
_SAMPLE_TOKEN_COUNTS = 13, 17  # of the compared row and of its neighbors, which pad it
_RELATIVE_TOLERANCE = 0.02
_ABSOLUTE_TOLERANCE = 1e-6  # relative to the largest layer's gradient
_MAX_OMITTED_FRACTION = 0.05  # of the selected weights: less is not worth a batch size of one


def verify_layers(
    model: ModelWrapper,
    layers: Sequence[LayerAdapter],
    examples: Sequence[Example],
    batch_tokens: int | None = None,
    allow_fallback: bool = True,
) -> GradientCapture:
    """Return a capture of the layers that agree with autograd. Others are replaced or dropped."""
    batcher, single_rows = model.build_batcher(batch_tokens), Batcher(1, max_rows=1)
    if not any(example.segments for example in examples):
        return GradientCapture(model, layers, single_rows)
    segments = _choose_segments(examples)
    projections = draw_projections(layers, _PROJECTION_DIM, 0)
    expected = _compute_autograd_sketches(model, layers, projections, segments[0])
    largest_norm = max((float(e.norm()) for e in expected if e is not None), default=0.0)
    verified = dict(enumerate(layers))

    def find_mismatches(batch_segments: list[Segment]) -> set[int]:
        capture = GradientCapture(model, list(verified.values()), batcher)
        reducer = SketchReducer(Sketcher(capture, [projections[i] for i in verified]), FP32)
        try:
            with capture.open_session() as session, _fork_rng(model):
                batch = Batch.from_segments(batch_segments)
                _, sketches = capture.reduce_batch(session, batch, reducer, _compute_probe_losses)
        except NotBatchFirstError:
            return set(verified)
        return {
            index
            for index, sketch in zip(verified, sketches, strict=True)
            if sketch[1:].any()
            or not _is_close(sketch[0].flatten().cpu(), expected[index], largest_norm)
        }

    can_batch = batcher.max_rows != 1 and not any(isinstance(x, AutogradAdapter) for x in layers)
    if can_batch and not find_mismatches(segments):
        return GradientCapture(model, layers, batcher)
    mismatches = find_mismatches(segments[:1])
    fraction = sum(layers[i].weight_count for i in mismatches) / sum(x.weight_count for x in layers)
    needs_fallback = is_adapter(model.module) or fraction > _MAX_OMITTED_FRACTION
    if mismatches and allow_fallback and needs_fallback:
        verified |= {i: AutogradAdapter.from_layer(layers[i], model.module) for i in mismatches}
        can_batch, mismatches = False, find_mismatches(segments[:1])
    for index in mismatches:
        del verified[index]
    if not verified:
        raise LearnscopeError(
            "No selected layer's gradient equals autograd's. Check that the model is "
            "differentiable and deterministic in eval mode."
        )
    if not (can_batch and mismatches) or find_mismatches(segments):
        log.info("This model's gradients cannot be split by row, so each batch has one row.")
        batcher = single_rows
    return GradientCapture(model, list(verified.values()), batcher)


def report_uncovered(model: ModelWrapper, layers: Sequence[LayerAdapter]) -> list[str]:
    """Log and return the names of the model's (or its adapter's) parameters outside `layers`."""
    if is_adapter(model.module):
        parameters = list_adapter_parameters(model.module)
    else:
        parameters = dict(model.module.named_parameters())
    active_ids = {
        id(parameter)
        for module in model.list_active_modules().values()
        for parameter in module.parameters(recurse=False)
    }
    parameters = {name: p for name, p in parameters.items() if id(p) in active_ids}
    covered_ids = {id(parameter) for layer in layers for parameter in layer.parameters}
    covered_prefixes = {f"{layer.name}.parametrizations" for layer in layers}
    names = [
        name
        for name, parameter in parameters.items()
        if id(parameter) not in covered_ids and name.rsplit(".", 2)[0] not in covered_prefixes
    ]
    if names:
        sizes = {name: parameter.numel() for name, parameter in parameters.items()}
        fraction = sum(sizes[name] for name in names) / sum(sizes.values())
        largest_first = sorted(names, key=lambda name: -sizes[name])
        kinds = list(dict.fromkeys(map(_abbreviate_name, largest_first)))
        listed = ", ".join(kinds[:8]) + ", ..." * (len(kinds) > 8)
        scope = "adapter" if is_adapter(model.module) else "model"
        log.info("Not covered, %.2g%% of the %s: %s.", 100 * fraction, scope, listed)
    return names


def _abbreviate_name(name: str) -> str:
    return re.sub(r"(\.(default|weight|bias|\d+))+$", "", name).rpartition(".")[2]


def _is_close(sketch: Tensor, expected: Tensor | None, largest_norm: float) -> bool:
    if expected is None:  # a computed weight has no autograd gradient, but its hook must fire
        return bool(sketch.any())
    if not expected.isfinite().all():  # the run reports this, and names the row
        return True
    if not sketch.any():
        return not expected.any()
    tolerance = _RELATIVE_TOLERANCE * float(expected.norm()) + _ABSOLUTE_TOLERANCE * largest_norm
    return float((sketch - expected).norm()) <= tolerance


def _choose_segments(examples: Sequence[Example]) -> list[Segment]:
    """Return a short segment and two longer neighbors that can share its batch."""
    longest = max((s for example in examples for s in example.segments), key=lambda s: s.size)
    first, neighbor = (_crop_segment(longest, count) for count in _SAMPLE_TOKEN_COUNTS)
    return [first, neighbor, neighbor]


def _crop_segment(segment: Segment, token_count: int) -> Segment:
    """Keep the first token, and those up to the last target."""
    if segment.positions is None or segment.size <= token_count:
        return segment
    has_token_targets = np.shape(segment.targets) == (segment.size,)
    has_token_targets &= np.issubdtype(segment.targets.dtype, np.integer)
    stop = segment.size
    if has_token_targets:
        stop = int(np.flatnonzero(segment.targets != IGNORE_INDEX)[-1]) + 1
    indices = np.r_[0, max(1, stop - token_count + 1) : max(stop, token_count)]
    return replace(
        segment,
        inputs=segment.inputs[indices],
        size=len(indices),
        targets=segment.targets[indices] if has_token_targets else segment.targets,
        positions=segment.positions[indices],
        token_types=None if segment.token_types is None else segment.token_types[indices],
    )


def _compute_probe_losses(outputs: ModelOutputs, batch: Batch) -> Tensor:
    """Return a random linear function of the first row's outputs, and no loss for the others.

    Unlike the loss, its gradient does not vanish on a row that the model has learned.
    """
    features = outputs.features[outputs.segment_indices == 0]
    cotangent = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    return (features * cotangent.to(features)).sum()[None]


@contextmanager
def _fork_rng(model: ModelWrapper) -> Iterator[None]:
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        yield


def _compute_autograd_sketches(
    model: ModelWrapper,
    layers: Sequence[LayerAdapter],
    projections: list[Projection],
    segment: Segment,
) -> list[Tensor | None]:
    """Differentiate the unmodified module. None marks a layer whose weight is not a parameter."""
    sketches: dict[int, Tensor] = {}

    def add_gradient(layer_index: int, is_bias: bool, gradient: Tensor) -> Tensor:
        layer = layers[layer_index]
        projection = projections[layer_index].to(gradient.device, gradient.dtype)
        weight_basis, bias_basis = layer.split_basis(projection.inputs)
        if is_bias and bias_basis is not None:
            sketch = torch.outer(projection.outputs @ gradient, bias_basis)
        else:
            sketch = projection.outputs @ layer.to_matrix(gradient) @ weight_basis.T
        sketches[layer_index] += sketch.flatten().float().cpu()
        return gradient.new_zeros(()).expand_as(gradient)  # so that no weight gradient is retained

    parameters = []
    session_context = open_session(model, gradients="activations", kernels="unmodified")
    with session_context as session, _fork_rng(model), ExitStack() as stack:
        for layer_index, layer in enumerate(layers):
            if all(isinstance(parameter, nn.Parameter) for parameter in layer.parameters):
                sketches[layer_index] = torch.zeros(_PROJECTION_DIM**2)
                for is_bias, parameter in enumerate(layer.parameters):
                    hook = partial(add_gradient, layer_index, bool(is_bias))
                    stack.enter_context(parameter.requires_grad_().register_hook(hook))
                    stack.callback(parameter.requires_grad_, False)
                    parameters.append(parameter)
        batch = Batch.from_segments([segment])
        loss = _compute_probe_losses(session.forward(batch), batch)
        if loss.requires_grad:
            torch.autograd.grad(loss, parameters, allow_unused=True)
    return [sketches.get(index) for index in range(len(layers))]
