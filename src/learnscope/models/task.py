"""Wraps any PyTorch module, given a `Task` that computes its logits and loss."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import default_collate

from learnscope.data.examples import Example, Segment
from learnscope.data.readers import DataSource, read_records
from learnscope.data.values import UnusableRowError
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper, upcast_to_float32
from learnscope.models.outputs import ModelOutputs
from learnscope.models.session import ModelSession
from learnscope.settings.base import ReadSettings

_TOKENS_PER_ROW = 8  # a row's size under `batch_tokens`: 128 rows per batch on a CPU


class Task(Protocol):
    """How to run a model. A batch is rows stacked by `torch.utils.data.default_collate`."""

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        """Run `model` on `batch`, and return its logits, with rows on the first axis."""

    def loss(self, logits: Tensor, batch: Any) -> Tensor:
        """Return one loss for each row of `batch`."""


class Classification:  # fingerprints include this name
    """The default task: rows are `(inputs, class)`, and the loss is cross-entropy."""

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        if not isinstance(batch, Sequence) or not isinstance(batch[0], Tensor):
            raise LearnscopeError(
                "For a plain nn.Module a row is an `(inputs, class)` pair of tensors. "
                "For other rows, pass a `task` with `logits` and `loss` methods."
            )
        inputs, dtype = batch[0], next(model.parameters()).dtype
        outputs = model(inputs.to(dtype) if inputs.is_floating_point() else inputs)
        return getattr(outputs, "logits", outputs)

    def loss(self, logits: Tensor, batch: Any) -> Tensor:
        if logits.ndim != 2 or len(batch) != 2:
            raise LearnscopeError(
                "The default task needs `(inputs, class)` rows and logits of shape "
                "[rows, classes]. Pass a `task` with `logits` and `loss` methods."
            )
        targets = batch[1] if batch[1].is_floating_point() else batch[1].long()
        if logits.shape[1] == 1:  # the log-odds of class 1
            if ((targets < 0) | (targets > 1)).any():
                raise LearnscopeError(
                    "With one logit, classes are 0 and 1. For regression, pass a `task`."
                )
            return F.binary_cross_entropy_with_logits(
                logits[:, 0], targets.flatten().to(logits), reduction="none"
            )
        if targets.ndim == 1:
            targets = targets.long()
            if (invalid := targets[(targets < 0) | (targets >= logits.shape[1])]).numel():
                raise LearnscopeError(
                    f"A row has class {int(invalid[0])}, outside 0 to {logits.shape[1] - 1}."
                )
        return F.cross_entropy(logits, targets, reduction="none")


class TaskModel(ModelWrapper):
    kind = "custom"

    def __init__(self, module: nn.Module, task: Task | None = None) -> None:
        super().__init__(module)
        self.task = task or Classification()

    def read_records(
        self, source: DataSource, settings: ReadSettings, strict: bool, columns: Sequence[str]
    ) -> Iterator[Any]:
        return read_records(source, ("text", "label", "input_ids", *columns))

    def encode_row(self, record: Any, settings: ReadSettings) -> Example:
        if record is None:
            raise UnusableRowError("it is null")
        segment = Segment(record, _TOKENS_PER_ROW, group=_get_shape(record))
        return Example(0, record, segments=[segment])

    def collate(self, segments: Sequence[Segment]) -> tuple[Any, int]:
        batch = default_collate([segment.inputs for segment in segments])
        return send_to_device(batch, self.device), len(segments)

    def forward(self, collated: tuple[Any, int], session: ModelSession) -> ModelOutputs:
        batch, row_count = collated
        with session.autocast():
            logits = upcast_to_float32(self.task.logits(self.module, batch))
        features = logits.flatten(0, -2) if logits.ndim > 1 else logits[:, None]
        losses = self.task.loss(features.view(logits.shape), batch)  # depends on `features`
        if losses.shape != (row_count,):
            raise LearnscopeError(
                f"The task's `loss` returned shape {list(losses.shape)} for {row_count} rows. "
                'Return one loss per row (reduction="none").'
            )
        indices = torch.arange(len(features), device=logits.device) * row_count // len(features)
        targets = _get_target_classes(batch, indices)
        return ModelOutputs(features, targets, indices, row_count, task_losses=losses.to(features))


def _get_target_classes(batch: Any, indices: Tensor) -> Tensor:
    """Return each prediction's target class if the last field of `batch` has them, else -1."""
    last = batch[-1] if isinstance(batch, Sequence) else None
    if isinstance(last, Tensor) and last.numel() == len(indices) and not last.is_floating_point():
        return last.flatten().long()
    return torch.full_like(indices, -1)


def _get_shape(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return tuple((key, _get_shape(item)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_get_shape, value))
    return tuple(getattr(value, "shape", ()))
