"""Encoded rows, and functions that sample and filter them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from learnscope.errors import LearnscopeError
from learnscope.progress import log

if TYPE_CHECKING:
    from learnscope.objectives.base import Objective

IGNORE_INDEX = -100
"""The target of a position that is not scored."""


@dataclass(frozen=True)
class Segment:
    """One model input: a window of a token sequence, or a whole row of any other kind."""

    inputs: Any
    size: int
    """What `inputs` count towards a batch's token limit."""
    target_count: float = 1
    """Its part of the divisor of a training step's mean loss."""
    targets: Any = None
    """The token to predict at each position, or a classifier's label."""
    positions: np.ndarray | None = None
    """The index of each input token in the example's `token_ids`."""
    token_types: np.ndarray | None = None
    source: np.ndarray | None = None
    """The encoder's input, when `inputs` go to a decoder."""
    weight: float = 1.0
    group: Hashable = None
    """Only segments of one group can share a batch."""
    sequence_index: int = 0
    """Which of its row's sequences it belongs to. A preference pair has two."""

    @property
    def total_size(self) -> int:
        return self.size + (0 if self.source is None else len(self.source))


@dataclass(frozen=True)
class Example:
    row: int
    record: Any
    text: str = ""
    segments: list[Segment] = field(default_factory=list)
    token_ids: np.ndarray | None = None
    problem: str | None = None
    """Why the row cannot be used."""
    objective: "Objective | None" = None
    weight: float = 1.0
    """Multiplies the objective's loss."""
    loss_inputs: Mapping[str, Any] = field(default_factory=dict)
    """Constants that the objective needs, such as a reference log-probability."""

    @property
    def target_count(self) -> float:
        return sum(segment.target_count for segment in self.segments)

    @property
    def size(self) -> int:
        return sum(segment.total_size for segment in self.segments)

    def split_terms(self) -> list["Example"]:
        """Split into the smallest examples whose losses sum to this one's."""
        if len(self.segments) == 1 or (self.objective and not self.objective.is_separable):
            return [self] if self.segments else []
        return [replace(self, segments=[segment]) for segment in self.segments]


def join_sequences(sequences: Sequence[Example], text: str) -> Example:
    """Combine separately encoded sequences into one row, which counts as one target."""
    segments, offset = [], 0
    target_count = 1 / sum(len(sequence.segments) for sequence in sequences)
    token_ids = [np.asarray(sequence.token_ids) for sequence in sequences]
    for index, sequence in enumerate(sequences):
        for segment in sequence.segments:
            positions = np.asarray(segment.positions) + offset
            shifted = replace(segment, positions=positions, target_count=target_count)
            segments.append(replace(shifted, sequence_index=index))
        offset += len(token_ids[index])
    return Example(0, None, text, segments, np.concatenate(token_ids))


@dataclass(frozen=True)
class SkippedRow:
    row: int
    reason: str


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    count = min(max_count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def count_tokens(examples: Iterable[Example]) -> int:
    return sum(example.size for example in examples)


def sample_by_tokens(examples: Sequence[Example], token_count: int) -> list[Example]:
    """Return evenly spaced examples with about `token_count` tokens in total, and at least one."""
    return sample_evenly(examples, max(1, len(examples) * token_count // count_tokens(examples)))


def list_skipped_rows(examples: Iterable[Example]) -> list[SkippedRow]:
    return [SkippedRow(example.row, example.problem) for example in examples if example.problem]


def filter_usable_rows(examples: Sequence[Example], source_name: str) -> list[Example]:
    """Return the examples that can be scored, after reporting the others."""
    report_skipped_rows(list_skipped_rows(examples), len(examples), source_name)
    return [example for example in examples if example.segments]


def report_skipped_rows(skipped: Sequence[SkippedRow], row_count: int, source_name: str) -> None:
    """Log the skipped rows, or raise if they are all of the rows."""
    rows_by_reason: dict[str, list[str]] = {}
    for item in skipped[:5]:
        rows_by_reason.setdefault(item.reason, []).append(f"row {item.row}")
    details = "; ".join(f"{', '.join(rows)}: {reason}" for reason, rows in rows_by_reason.items())
    if len(skipped) == row_count:
        details = details or "it has no rows"
        raise LearnscopeError(f"Nothing can be scored in {source_name}: {details}.")
    if skipped:
        log.warning(
            "Skipped %d of %d rows of %s (%s).", len(skipped), row_count, source_name, details
        )
