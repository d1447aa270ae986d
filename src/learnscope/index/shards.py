"""One range of an index's rows, as a memory-mapped Arrow file that is verified on read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import xxhash
from pyarrow import compute
from torch import Tensor

from learnscope.data.digests import compute_record_digest
from learnscope.data.examples import Example
from learnscope.errors import LearnscopeError, summarize_error
from learnscope.gradients.sketch import Sketches
from learnscope.models.kernels import linear
from learnscope.storage.atomic import atomic_path
from learnscope.storage.serialization import compute_json_digest, to_json
from learnscope.storage.tensors import compute_array_digest

_VALUES_PER_BLOCK = 1 << 22
_VALUES_PER_CACHE_BLOCK = 1 << 19
_INT8_MAX = 127


@dataclass(frozen=True)
class Shard:
    path: Path
    start: int
    stop: int
    index_digest: str
    """The `Manifest.digest` of the index that the shard must belong to."""
    requires_checksums: bool = field(default=False, compare=False)

    @staticmethod
    def from_range(directory: Path, start: int, stop: int, index_digest: str) -> "Shard":
        path = directory / "shards" / f"{start:012d}-{stop:012d}.arrow"
        return Shard(path, start, stop, index_digest)

    def write(self, examples: Sequence[Example], sketches: Sketches, bits: int) -> None:
        # A scale for each row and layer gives 8 or 16 bits the range for any gradient.
        scales = sketches.values.abs().amax(dim=2) / (_INT8_MAX if bits == 8 else 1)
        scaled = (sketches.values / scales.where(scales > 0, 1)[:, :, None]).flatten(1)
        scaled = (
            scaled.round_().clamp_(-_INT8_MAX, _INT8_MAX).char() if bits == 8 else scaled.half()
        )
        table = pa.table(
            {
                "sketch": _to_arrow(scaled),
                "sketch_sum": _sum_words(scaled.numpy()),
                "scales": _to_arrow(scales),
                "loss": sketches.losses.numpy(),
                "tokens": np.array([example.size for example in examples]),
                "digest": np.array([compute_record_digest(e.record) for e in examples], np.uint64),
                "text": pa.array([example.text for example in examples], pa.large_string()),
                "record": pa.array([_serialize_record(e) for e in examples], pa.large_string()),
                "problem": pa.array([example.problem for example in examples], pa.string()),
            }
        )
        checksums = {name: _compute_checksum(table[name]) for name in table.column_names[1:]}
        metadata = {"checksums": to_json(checksums), "label": self._compute_label(table)}
        schema = table.schema.with_metadata(metadata)
        with atomic_path(self.path) as partial, pa.ipc.new_file(partial, schema) as writer:
            writer.write_table(table)

    def read_column(self, name: str) -> pa.Array:
        return self._verify_column(self._read_table(), name)

    def is_valid(self) -> bool:
        try:
            table = self._read_table()
            for name in table.column_names[1:]:
                self._verify_column(table, name)
            self.open_sketches().read_rows(slice(None))
        except LearnscopeError:
            return False
        return True

    def open_sketches(self, preload: bool = False) -> "StoredSketches":
        """Map the sketches. With `preload`, read and verify them all, which is faster from disk."""
        table = self._read_table(mapped=not preload)
        scales, scaled = (_to_numpy(self._verify_column(table, n)) for n in ("scales", "sketch"))
        has_sums = "sketch_sum" in table.column_names  # format 1 has none
        sums = self._verify_column(table, "sketch_sum").to_numpy() if has_sums else None
        stored = StoredSketches(self, scaled, scales, sums)
        if not preload:
            return stored
        stored.read_rows(slice(None))
        return replace(stored, sums=None)

    def _read_table(self, mapped: bool = True) -> pa.Table:
        """Open the file again on each call, so that pages read earlier do not stay resident."""
        try:
            with (pa.memory_map if mapped else pa.OSFile)(str(self.path)) as source:
                table = pa.ipc.open_file(source).read_all()
            table.validate()
            label = self._compute_label(table)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise self.build_error(summarize_error(error)) from error
        if len(table) != self.stop - self.start:
            raise self.build_error("its row count does not match its name")
        metadata = table.schema.metadata or {}
        has_checksums = metadata.get(b"checksums") and b"label" in metadata
        if not has_checksums and (self.requires_checksums or "sketch_sum" in table.column_names):
            raise self.build_error("its checksums are missing")
        if metadata.get(b"label", label) != label:
            raise self.build_error("it was changed, or belongs to another index or to other rows")
        return table

    def _compute_label(self, table: pa.Table) -> bytes:
        columns = [(column.name, str(column.type)) for column in table.schema]
        return compute_json_digest([self.index_digest, self.start, columns]).encode()

    def _verify_column(self, table: pa.Table, name: str) -> pa.Array:
        try:
            checksums = (table.schema.metadata or {}).get(b"checksums", b"")
            is_checked = checksums and name != "sketch"
            if is_checked and json.loads(checksums)[name] != _compute_checksum(table[name]):
                raise ValueError(f"its `{name}` column fails its checksum")
            return table[name].chunk(0)
        except (KeyError, ValueError, pa.ArrowException) as error:
            raise self.build_error(summarize_error(error)) from error

    def build_error(self, reason: str) -> LearnscopeError:
        directory = self.path.parents[1]
        is_derived = directory.name == "content" and (directory.parent / "shards").is_dir()
        remedy = f"Delete {directory}" if is_derived else "Repeat the `learnscope index` command"
        return LearnscopeError(f"{self.path} is damaged ({reason}). {remedy} to rebuild it.")


@dataclass(frozen=True)
class StoredSketches:
    shard: Shard
    scaled: np.ndarray
    """`[rows, layers x p x p]`"""
    scales: np.ndarray
    sums: np.ndarray | None
    """Checksums of the rows, unless they have been verified."""

    def read_rows(self, rows: np.ndarray | slice) -> tuple[Tensor, Tensor]:
        """Return verified `[rows, layers, p * p]` values in the stored dtype, and their scales."""
        scaled = self.scaled[rows]
        if self.sums is not None and (_sum_words(scaled) != self.sums[rows]).any():
            raise self.shard.build_error("a sketch fails its checksum")
        scales = torch.from_dlpack(self.scales[rows])
        return torch.from_dlpack(scaled).unflatten(1, (scales.shape[1], -1)), scales[:, :, None]

    def iter_blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Yield the index of the first row and the sketches of each block."""
        for block in self._split_rows(_VALUES_PER_BLOCK):
            scaled, scales = self.read_rows(block)
            yield self.shard.start + block.start, scaled.float().mul_(scales)

    def compute_dot_products(self, directions: Tensor) -> Tensor:
        """Return `[directions, rows]` products, reusing one buffer that fits in the CPU cache."""
        scores, buffer = torch.empty(len(self.scaled), len(directions)), None
        max_values = _VALUES_PER_CACHE_BLOCK if len(directions) < 16 else _VALUES_PER_BLOCK
        for block in self._split_rows(max_values):
            scaled, scales = self.read_rows(block)
            buffer = torch.empty(scaled.shape) if buffer is None else buffer
            values = buffer[: len(scaled)].copy_(scaled).mul_(scales)
            scores[block] = linear(values.flatten(1), directions.flatten(1))
        return scores.T

    def _split_rows(self, max_values: int) -> Iterator[slice]:
        step = max(1, max_values // self.scaled.shape[1])
        return (slice(start, start + step) for start in range(0, len(self.scaled), step))


def list_shards(directory: Path, index_digest: str, requires_checksums: bool) -> list[Shard]:
    """Return the contiguous shards that start at row 0."""
    shards: list[Shard] = []
    for shard in list_all_shards(directory, index_digest):
        if shard.start == (shards[-1].stop if shards else 0):
            shards.append(replace(shard, requires_checksums=requires_checksums))
    return shards


def list_all_shards(directory: Path, index_digest: str) -> list[Shard]:
    paths = sorted((directory / "shards").glob("[0-9]*-[0-9]*.arrow"))
    ranges = (map(int, path.stem.split("-")) for path in paths)
    return [Shard.from_range(directory, start, stop, index_digest) for start, stop in ranges]


def _serialize_record(example: Example) -> str:
    """Return a text row as JSON. For a row of tensors, include only its scalar columns."""
    # With its loss inputs, a stored row can be scored again without the reference or its group.
    record = {**example.record, **example.loss_inputs} if example.loss_inputs else example.record
    if example.token_ids is not None or example.problem:
        return to_json(record)
    columns = record.items() if isinstance(record, Mapping) else ()
    return to_json({name: value for name, value in columns if isinstance(value, str | int | float)})


def _sum_words(matrix: np.ndarray) -> np.ndarray:
    """Return one checksum per row, so that rows can be verified without reading the others."""
    words: np.ndarray = matrix.view(np.uint8 if matrix[0].nbytes % 8 else np.uint64)
    return words.sum(axis=1, dtype=np.uint64)


def _compute_checksum(column: pa.ChunkedArray) -> str:
    """Hash the values, not the buffers, whose padding changes when they are written."""
    array = column.chunk(0)
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        array.validate(full=True)
        lengths = compute.binary_length(array).fill_null(-1).to_numpy()
        text = memoryview(array.buffers()[2] or b"")[: lengths.clip(0).sum()]
        return compute_array_digest(lengths) + xxhash.xxh3_64_hexdigest(text)
    is_nested = pa.types.is_fixed_size_list(array.type)
    return compute_array_digest((array.flatten() if is_nested else array).to_numpy())


def _to_arrow(matrix: Tensor) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.flatten().numpy(), matrix.shape[1])


def _to_numpy(column: pa.Array) -> np.ndarray:
    return column.flatten().to_numpy().reshape(len(column), -1)
