"""A model's predictions on a batch, kept as hidden states where the logits would be too large."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from learnscope.data.examples import IGNORE_INDEX
from learnscope.models.kernels import linear
from learnscope.models.lm_head import ChunkedLMHead

_CPU_LOGITS_PER_CHUNK, _GPU_LOGITS_PER_CHUNK = 1 << 24, 1 << 27
_VOCABULARY_BLOCK = 4096


@dataclass(frozen=True)
class ModelOutputs:
    features: Tensor
    """One row per prediction: the input of `head`, or the logits if there is no head."""
    targets: Tensor
    """The class or token of each prediction, negative if there is none."""
    segment_indices: Tensor
    """The segment that made each prediction."""
    segment_count: int
    head: ChunkedLMHead | None = None
    task_losses: Tensor | None = None
    """Each segment's loss, unless that is the sum of its predictions' cross-entropies."""

    @property
    def class_count(self) -> int:
        return self.head.layer.out_features if self.head else max(2, self.features.shape[1])

    @property
    def rows_per_chunk(self) -> int:
        logit_count = _CPU_LOGITS_PER_CHUNK if self.features.is_cpu else _GPU_LOGITS_PER_CHUNK
        return max(1, logit_count // self.class_count)

    @cached_property
    def token_losses(self) -> Tensor:
        """The differentiable cross-entropy of each prediction."""
        if self.head and self.head.is_fused:
            return self.head.compute_losses(self.features, self.targets)
        return F.cross_entropy(self.compute_logits(slice(None)), self.targets, reduction="none")

    @property
    def segment_losses(self) -> Tensor:
        """The model's own loss. For a language model, the negative log-likelihood."""
        losses = self.task_losses
        return self.sum_by_segment(self.token_losses) if losses is None else losses

    def sum_by_segment(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.segment_count).index_add(0, self.segment_indices, values)

    def compute_logits(self, rows: slice) -> Tensor:
        features = self.features[rows]
        if self.head:
            return linear(features, self.head.layer.weight, self.head.layer.bias)
        # A single logit is the log-odds of two classes.
        return F.pad(features, (1, 0)) if features.shape[1] == 1 else features

    def iterate_logits(self, row_count: int) -> Iterator[Tensor]:
        """Yield detached logits for `row_count` predictions at a time, in one reused buffer."""
        if self.head is None:
            yield from self.compute_logits(slice(None)).detach().split(row_count)
            return
        buffer = self.features.new_empty(min(row_count, len(self.features)), self.class_count)
        layer = self.head.layer
        weights, bias = layer.weight.detach().split(_VOCABULARY_BLOCK), layer.bias
        for features in self.features.detach().split(row_count):
            logits = buffer[: len(features)]
            for block, weight in zip(logits.split(_VOCABULARY_BLOCK, 1), weights, strict=True):
                block.copy_(linear(features, weight))
            yield logits if bias is None else logits.add_(bias.detach())

    def sample_labels(self, uniform_samples: Tensor) -> Tensor:
        """Convert `[predictions, n]` uniform samples to labels from each prediction's softmax."""
        if self.head:
            return self.head.sample_tokens(self.features.detach(), uniform_samples)
        cumulative = self.compute_logits(slice(None)).detach().softmax(1).cumsum_(1)
        return torch.searchsorted(cumulative, uniform_samples).clamp_(max=self.class_count - 1)


def build_label_outputs(logits: Tensor, targets: Tensor, problem_type: str) -> ModelOutputs:
    """Return a classifier's outputs, with the loss that transformers uses for `problem_type`."""
    indices = torch.arange(len(logits), device=logits.device)
    if problem_type == "single_label":
        losses = F.cross_entropy(logits, targets, reduction="none", ignore_index=IGNORE_INDEX)
        losses = losses.masked_fill(targets < 0, torch.nan)
    else:
        is_regression = problem_type == "regression"
        compute_loss: Any = F.mse_loss if is_regression else F.binary_cross_entropy_with_logits
        losses = compute_loss(logits, targets, reduction="none").mean(1)
        targets = torch.full_like(indices, -1)
    return ModelOutputs(logits, targets, indices, len(logits), task_losses=losses)
