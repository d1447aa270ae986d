"""Groups examples of similar length under a token limit, which halves when memory runs out."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from learnscope.data.examples import Example, Segment
from learnscope.data.layout import BatchLayout, PaddedLayout
from learnscope.errors import LearnscopeError
from learnscope.progress import log

_BATCHES_PER_CHUNK = 16


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Example]
    """Each is a whole example, or one term of a long example's loss."""
    example_indices: Sequence[int] = ()
    """For each row, the index of its example among those given to the batcher."""

    @staticmethod
    def from_segments(segments: Sequence[Segment]) -> "Batch":
        return Batch([Example(0, None, segments=[segment]) for segment in segments])

    @cached_property
    def segments(self) -> list[Segment]:
        return [segment for row in self.rows for segment in row.segments]

    @cached_property
    def layout(self) -> BatchLayout:
        lengths = tuple(s.size for s in self.segments if s.positions is not None)
        source_lengths = tuple(len(s.source) for s in self.segments if s.source is not None)
        return PaddedLayout(len(self.rows), len(self.segments), lengths, source_lengths)

    def split_segments(self) -> "Batch":
        """Return the same model inputs, with one row for each segment."""
        pairs = zip(self.rows, self.example_indices, strict=True)
        terms = [(replace(row, segments=[s]), index) for row, index in pairs for s in row.segments]
        return Batch([term for term, _ in terms], [index for _, index in terms])

    def get_segment_weights(self, like: Tensor) -> Tensor:
        return like.new_tensor([segment.weight for segment in self.segments])

    def get_loss_input(self, name: str, like: Tensor) -> Tensor:
        return like.new_tensor([row.loss_inputs[name] for row in self.rows])

    def sum_by_sequence(self, segment_values: Tensor) -> list[Tensor]:
        """Reduce `[segments]` to one `[rows]` tensor for each of a row's sequences."""
        indices = segment_values.new_tensor([segment.sequence_index for segment in self.segments])
        sequence_count = self.segments[-1].sequence_index + 1
        return [
            self.layout.sum_by_row(segment_values * (indices == i)) for i in range(sequence_count)
        ]


class Batcher:
    def __init__(self, max_tokens: int, max_rows: int | None = None) -> None:
        self.max_tokens = max_tokens
        """Padded tokens per batch. A row that exceeds it gets its own batch."""
        self.max_rows = max_rows
        # Fixed now, since ranks must agree on it even after one of them has run out of memory.
        self._chunk_tokens = _BATCHES_PER_CHUNK * max(32 if max_rows else max_tokens, 32)

    def map[T](
        self, compute: Callable[[Batch], T], examples: Sequence[Example]
    ) -> Iterator[tuple[Batch, T]]:
        """Run `compute` on every batch, longest first so that memory runs out early if at all."""
        terms = [
            (t, index) for index, example in enumerate(examples) for t in example.split_terms()
        ]
        group_ids: dict[Hashable, int] = {}
        keys = (
            (term.segments[0].group, len(term.segments), id(term.objective)) for term, _ in terms
        )
        groups = np.array([group_ids.setdefault(key, len(group_ids)) for key in keys])
        sizes = np.array(
            [max(s.total_size for s in t.segments) * len(t.segments) for t, _ in terms]
        )
        order = np.lexsort((groups, -sizes))
        while len(order):
            candidates = order[: max(1, self.max_tokens // sizes[order[0]])][: self.max_rows]
            selected = candidates[: _count_compatible(sizes[candidates], groups[candidates])]
            batch = Batch([terms[i][0] for i in selected], [terms[i][1] for i in selected])
            try:
                result = compute(batch)
            except (MemoryError, RuntimeError) as error:
                if not _is_out_of_memory(error):
                    raise
                self._halve_batch(batch, int(sizes[order[0]]))
                continue
            order = order[len(selected) :]
            yield batch, result

    def run(self, compute: Callable[[Batch], object], examples: Sequence[Example]) -> None:
        """Like `map`, for a function that is called for its side effects."""
        for _ in self.map(compute, examples):
            pass

    def split_chunks(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Split into runs of several batches each: the units that ranks divide and caches store."""
        chunks: list[list[Example]] = []
        remaining_tokens = 0
        for example in examples:
            if remaining_tokens <= 0:
                chunks.append([])
                remaining_tokens = self._chunk_tokens
            chunks[-1].append(example)
            remaining_tokens -= example.size
        return chunks

    @contextmanager
    def forbid_retry(self, has_side_effects: Callable[[], bool]) -> Iterator[None]:
        """Prevent a retry of a batch that has already been added to an accumulator."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if has_side_effects() and _is_out_of_memory(error):
                raise LearnscopeError(
                    f"Memory ran out at {self.max_tokens} tokens per batch. Lower --batch-tokens "
                    "or --memory, or select fewer layers with --modules."
                ) from None
            raise

    def _halve_batch(self, batch: Batch, row_size: int) -> None:
        if len(batch.rows) == 1:
            raise LearnscopeError(
                f"Row {batch.rows[0].row} does not fit in memory on its own ({row_size} tokens). "
                "Use shorter windows with --max-length."
            ) from None
        self.max_tokens = row_size * (len(batch.rows) // 2)
        log.info("Memory ran out. Continuing with %d tokens per batch.", self.max_tokens)


def _count_compatible(sizes: np.ndarray, groups: np.ndarray) -> int:
    """Return how many leading rows can share a batch that is not mostly padding."""
    max_padding = 128 + np.arange(len(sizes)) * sizes[0] // 8
    is_compatible = (groups == groups[0]) & (np.cumsum(sizes[0] - sizes) <= max_padding)
    return len(sizes) if is_compatible.all() else int(is_compatible.argmin())


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        text in str(error) for text in ("can't allocate memory", "_ALLOC_FAILED", "out of memory")
    )


def pad_ids(
    rows: Sequence[Sequence[int] | np.ndarray],
    value: int,
    device: torch.device,
    side: str = "right",
) -> Tensor:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, True, value, side).to(device, non_blocking=True)
