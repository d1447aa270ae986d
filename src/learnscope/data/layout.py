"""How a batch's rows are arranged in a tensor. Every per-row reduction goes through a layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from learnscope.errors import LearnscopeError


class NotBatchFirstError(LearnscopeError):
    """A layer's input cannot be divided among the rows of the batch."""


class BatchLayout(Protocol):
    @property
    def row_count(self) -> int: ...

    def group_by_row(self, values: Tensor) -> Tensor:
        """Arrange a layer's values as `[rows, positions, width]`."""

    def sum_by_row(self, segment_values: Tensor) -> Tensor:
        """Reduce `[segments]` to `[rows]`."""

    def get_token_mask(self) -> Tensor | None:
        """Return `[segments, tokens]`, which is false at padding, or None if rows are not text."""

    def get_source_mask(self) -> Tensor | None:
        """Return the same for an encoder's tokens, or None if the model has no separate encoder."""


@dataclass(frozen=True)
class PaddedLayout:
    """Segments stacked in row order and padded on the right. Each row has equally many."""

    row_count: int
    segment_count: int
    segment_lengths: tuple[int, ...] = ()
    """Empty if the rows are not token sequences."""
    source_lengths: tuple[int, ...] = ()

    def group_by_row(self, values: Tensor) -> Tensor:
        leading_size, width = len(values) if values.ndim > 1 else 1, values.shape[-1]
        token_count = self.segment_count * max(self.segment_lengths, default=1)
        is_flattened = leading_size and not leading_size % token_count
        if self.row_count > 1 and leading_size != self.segment_count and not is_flattened:
            raise NotBatchFirstError(
                f"A layer received {leading_size} vectors for a batch of {self.row_count} rows, "
                "so its gradient cannot be split by row. Pass --batch-tokens 1."
            )
        return values.reshape(self.row_count, values.numel() // (self.row_count * width), width)

    def sum_by_row(self, segment_values: Tensor) -> Tensor:
        return segment_values.view(self.row_count, -1).sum(1)

    def get_token_mask(self) -> Tensor | None:
        if not self.segment_lengths:
            return None
        return torch.arange(max(self.segment_lengths)) < torch.tensor(self.segment_lengths)[:, None]

    def get_source_mask(self) -> Tensor | None:
        if not self.source_lengths:
            return None
        width = get_source_width(self.source_lengths, self.segment_lengths)
        return torch.arange(width) < torch.tensor(self.source_lengths)[:, None]


def get_source_width(source_lengths: Sequence[int], target_lengths: Sequence[int]) -> int:
    """Return a width other than the decoder's, so that a tensor's shape identifies its side."""
    return max(source_lengths) + (max(source_lengths) == max(target_lengths, default=0))
