"""The model's own loss: cross-entropy on tokens or a label, or the loss of a user's task."""

from typing import Any

from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.data.preferences import is_pair
from learnscope.data.values import UnusableRowError
from learnscope.models.outputs import ModelOutputs
from learnscope.objectives.base import Objective, register_objective
from learnscope.objectives.curvature import CrossEntropyCurvature, OutputCurvature, TaskCurvature


@register_objective
class SupervisedObjective(Objective):
    name = "sft"
    is_separable, loss_types = True, ("nll",)

    @classmethod
    def accepts_row(cls, record: Any) -> bool:
        return not is_pair(record)

    def encode_row(self, record: Any) -> Example:
        is_implicit = not self.settings.objective and self.settings.loss_mask != "text"
        if is_implicit and self.model.kind != "custom" and is_pair(record):
            raise UnusableRowError("it is a pair, which needs a causal model or a scalar head")
        return super().encode_row(record)

    def compute_row_losses(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        losses = outputs.segment_losses
        return batch.layout.sum_by_row(losses * batch.get_segment_weights(losses))

    def build_curvature(self, outputs: ModelOutputs, batch: Batch) -> OutputCurvature:
        # A negative weight reverses the gradient. Its curvature would be indefinite.
        weights = batch.get_segment_weights(outputs.features).abs()
        if outputs.task_losses is None:
            return CrossEntropyCurvature(outputs, weights[outputs.segment_indices, None])
        return TaskCurvature(outputs.features, outputs.task_losses @ weights)
