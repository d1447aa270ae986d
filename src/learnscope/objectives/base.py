"""The objective contract: how a record is encoded, and which loss is differentiated."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.data.tokenization import RowTokenizer
from learnscope.data.values import decode_json, get_column_value, has_value
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper, require_finite
from learnscope.models.outputs import ModelOutputs
from learnscope.models.session import open_session
from learnscope.models.text import TextModel
from learnscope.objectives.curvature import OutputCurvature, RankOneCurvature, WeightedCurvature
from learnscope.objectives.reference import ReferenceModel
from learnscope.settings.base import ReadSettings

LossFunction = Callable[[ModelOutputs, Batch], Tensor]
"""Returns one differentiable value for each row of the batch."""

OBJECTIVES: dict[str, type["Objective"]] = {}


def register_objective[T: type["Objective"]](objective_class: T) -> T:
    OBJECTIVES[objective_class.name] = objective_class
    return objective_class


class Objective(ABC):
    name: ClassVar[str]
    """The value of --objective."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Columns that identify its rows, besides the standard ones."""
    priority: ClassVar[int] = 0
    """Without --objective, a row gets the accepting objective with the highest positive one."""
    is_separable: ClassVar[bool] = False
    """Whether a row's loss is a sum over its segments, which can then be in different batches."""
    loss_types: ClassVar[tuple[str, ...]] = ()
    """The values of --loss-type. The first is the default."""
    default_beta: ClassVar[float | None] = None
    option_defaults: ClassVar[Mapping[str, float]] = {}
    """The names in --loss-options."""

    def __init__(
        self, model: ModelWrapper, settings: ReadSettings, reference: ReferenceModel | None = None
    ) -> None:
        self.model, self.settings = model, settings
        self.reference = reference or ReferenceModel(model, settings.reference, None)
        self.beta = (self.default_beta or 0.0) if settings.beta is None else settings.beta
        self.loss_type = settings.loss_type or next(iter(self.loss_types), None)
        self.options = {
            **self.option_defaults,
            **dict(map(self._parse_option, settings.loss_options)),
        }
        if not self.accepts_model(model):
            raise LearnscopeError(
                f"The {self.name} objective does not apply to this {model.kind} model."
            )
        if settings.beta is not None and self.default_beta is None:
            raise LearnscopeError(f"The {self.name} objective has no --beta.")
        if settings.loss_type not in (None, *self.loss_types):
            raise LearnscopeError(
                f"The {self.name} loss type `{settings.loss_type}` is not supported. To score the "
                f"rows with another, pass --loss-type as one of: {', '.join(self.loss_types)}."
            )

    @classmethod
    def accepts_model(cls, model: ModelWrapper) -> bool:
        return True

    @classmethod
    def accepts_row(cls, record: Any) -> bool:
        return all(has_value(record, name) for name in cls.columns)

    @property
    def row_tokenizer(self) -> RowTokenizer:
        assert isinstance(self.model, TextModel)
        return self.model.row_tokenizer

    def fit(self, records: Iterator[Any]) -> None:  # noqa: B027
        """Read as many of a source's records as the loss needs, before any is encoded."""

    def encode_row(self, record: Any) -> Example:
        """Return the record's text and segments, or raise `UnusableRowError`."""
        return self.model.encode_row(record, self.settings)

    def prepare_examples(self, examples: list[Example]) -> list[Example]:
        """Add the `loss_inputs` that are computed in batches."""
        return examples

    @abstractmethod
    def compute_row_losses(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        """Return one differentiable loss for each row of the batch."""

    def build_curvature(self, outputs: ModelOutputs, batch: Batch) -> OutputCurvature:
        """Return the curvature in `outputs.features`. The default is the empirical Fisher."""
        return RankOneCurvature(outputs, batch, self.compute_row_losses(outputs, batch))

    def get_cache_key(self) -> Mapping[str, Any]:
        """Return whatever else than the model and the settings determines the loss."""
        return {}

    def select_predictions(self, outputs: ModelOutputs, batch: Batch) -> ModelOutputs:
        """Return the distributions that drift compares."""
        return outputs

    def _parse_option(self, text: str) -> tuple[str, float]:
        name, _, value = text.partition("=")
        with suppress(ValueError):
            if name in self.option_defaults and math.isfinite(float(value)):
                return name, float(value)
        names = ", ".join(self.option_defaults) or "none"
        raise LearnscopeError(
            f"`{text}` is not a name=number option of {self.name}, which has: {names}."
        )


def infer_objective(model: ModelWrapper, record: Any) -> str | None:
    """Return the name of the objective that the record's columns imply, if any."""
    if model.kind == "custom":
        return None
    candidates = (
        c
        for c in OBJECTIVES.values()
        if c.priority and c.accepts_row(record) and c.accepts_model(model)
    )
    return getattr(max(candidates, key=lambda c: c.priority, default=None), "name", None)


def fill_loss_inputs(
    examples: list[Example],
    names: Sequence[str],
    compute_values: Callable[[list[Example]], Iterable[Sequence[Any]]],
) -> list[Example]:
    """Add the loss inputs `names`: from a record's columns if it has them, or else computed."""
    missing = [e for e in examples if not all(has_value(e.record, name) for name in names)]
    computed = dict(zip(map(id, missing), compute_values(missing), strict=True)) if missing else {}
    results = []
    for example in examples:
        values = computed.get(id(example)) or [_read_loss_input(example, name) for name in names]
        inputs = {**example.loss_inputs, **dict(zip(names, values, strict=True))}
        results.append(replace(example, loss_inputs=inputs))
    return results


def _read_loss_input(example: Example, name: str) -> Any:
    with suppress(TypeError, ValueError):
        if np.isfinite(
            values := np.array(decode_json(get_column_value(example.record, name)), float)
        ).all():
            return values.tolist()
    raise LearnscopeError(f"The `{name}` of row {example.row} is not a finite number.")


def get_objective(batch: Batch) -> Objective:
    objective = batch.rows[0].objective
    assert objective is not None
    return objective


def compute_row_losses(outputs: ModelOutputs, batch: Batch) -> Tensor:
    """The default `LossFunction`: the objective that encoded the rows, times their weights."""
    losses = get_objective(batch).compute_row_losses(outputs, batch)
    if losses.shape != (len(batch.rows),):
        raise LearnscopeError(
            f"`compute_row_losses` returned shape {list(losses.shape)} for {len(batch.rows)} rows. "
            "Reduce segments to rows with `batch.layout.sum_by_row`."
        )
    return losses * losses.new_tensor([row.weight for row in batch.rows])


def build_curvature(outputs: ModelOutputs, batch: Batch) -> OutputCurvature:
    """Return the curvature of `compute_row_losses`. A negative weight counts as positive."""
    weights = outputs.features.new_tensor(
        [abs(row.weight) for row in batch.rows for _ in row.segments]
    )
    curvature = get_objective(batch).build_curvature(outputs, batch)
    return WeightedCurvature(curvature, weights[outputs.segment_indices, None])


def compute_log_odds_losses(outputs: ModelOutputs, batch: Batch) -> Tensor:
    """Return the loss with the gradient of each token's log-odds, which does not saturate."""
    if outputs.task_losses is None and outputs.features.requires_grad:
        error_probabilities = -torch.expm1(-outputs.token_losses.detach())[:, None]
        outputs.features.register_hook(lambda g: g / error_probabilities.clamp(min=1e-30))
    return compute_row_losses(outputs, batch)


def evaluate_row_losses(
    model: ModelWrapper, examples: Sequence[Example], batch_tokens: int | None = None
) -> Tensor:
    """Return each example's loss, computed in fp32."""
    losses = torch.zeros(len(examples), dtype=torch.float64)
    with open_session(model) as session:
        results = model.build_batcher(batch_tokens).map(
            lambda batch: compute_row_losses(session.forward(batch), batch), examples
        )
        for batch, row_losses in results:
            losses.index_add_(0, torch.tensor(batch.example_indices), row_losses.to(losses))
    require_finite(losses[:, None], [example.row for example in examples], "loss")
    return losses
