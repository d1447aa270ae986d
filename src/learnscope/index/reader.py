"""The index on disk: `index.json`, and one memory-mapped Arrow file per range of rows.

Shards are written atomically and never change. The manifest counts only the rows of finished
builds, so an interrupted append leaves the index unchanged, and can resume from its shards.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnscope.errors import LearnscopeError
from learnscope.index.shards import Shard, list_shards
from learnscope.storage import atomic
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.migrations import strip_configuration
from learnscope.storage.serialization import compute_json_digest
from learnscope.storage.tensors import Tensors

INDEX_FORMAT = 2
MANIFEST_FILE = "index.json"
MODEL_INPUT = "model weights or tokenizer"  # the fingerprint's key in the run record
_MAX_MAPPED_SHARDS, _READER_THREADS, _PREFETCH_SHARDS = 512, 4, 32
_FIELDS_BY_STORED_KEY = {
    "model": "model",
    "fingerprint": "fingerprint",
    "layers": "layers",
    "covered_share": "covered_fraction",
    "settings": "settings",
    "precision": "precision",
    "rows": "row_count",
    "sources": "sources",
    "autograd_layers": "autograd_layers",
    "uncovered": "uncovered",
    "checksummed": "checksummed",
}


@dataclass
class Manifest:
    model: str | None
    """The name or directory to load, or None for an in-memory module."""
    fingerprint: str
    settings: dict[str, Any]
    precision: str
    layers: list[str] = field(default_factory=list)
    covered_fraction: float = 0.0
    row_count: int = 0
    sources: list[dict[str, Any]] = field(default_factory=list)
    """The `name` and `first_row` of each file that was added."""
    autograd_layers: list[str] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)
    checksummed: bool = True
    """Whether all files must have checksums. An index from version 0.1 can have some without."""

    @property
    def digest(self) -> str:
        """A hash of the model, the layers and the projection."""
        projection = [self.settings[name] for name in ("projection_dim", "seed", "gradient")]
        key = [strip_configuration(self.fingerprint), self.layers, projection]
        return compute_json_digest(key)

    def write(self, directory: Path) -> None:
        record = {key: getattr(self, name) for key, name in _FIELDS_BY_STORED_KEY.items()}
        atomic.write_checksummed_json(directory / MANIFEST_FILE, record | {"format": INDEX_FORMAT})

    @staticmethod
    def read(directory: Path) -> "Manifest":
        if not (path := directory / MANIFEST_FILE).exists():
            raise LearnscopeError(f"There is no index in {directory}. Run `learnscope index`.")
        stored = atomic.read_checksummed_json(path, "format", range(2, INDEX_FORMAT + 1))
        try:
            atomic.check_format(directory, stored["format"], INDEX_FORMAT)
            stored = {"autograd_layers": [], "uncovered": [], "checksummed": False} | stored
            return Manifest(**{name: stored[key] for key, name in _FIELDS_BY_STORED_KEY.items()})
        except (TypeError, KeyError) as error:
            raise LearnscopeError(f"{path} is not an index manifest.") from error


class IndexReader:
    """Reads the finished rows of an index."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.manifest = directory, Manifest.read(directory)
        self.row_count, self.dim = self.manifest.row_count, self.manifest.settings["projection_dim"]
        self._open_sketches = lru_cache(_MAX_MAPPED_SHARDS)(Shard.open_sketches)
        self._fit_cache = ArtifactCache(directory / "fits", memory_slots=4)
        remedy = "Repeat its `learnscope index` command."
        if not self.row_count:
            raise LearnscopeError(f"The index in {directory} is unfinished. {remedy}")
        shards = list_shards(directory, self.manifest.digest, self.manifest.checksummed)
        self.shards = [shard for shard in shards if shard.stop <= self.row_count]
        if (stop := self.shards[-1].stop if self.shards else 0) != self.row_count:
            raise LearnscopeError(f"{directory} is missing the shard at row {stop}. {remedy}")

    @staticmethod
    def has_row_count(directory: Path, count: int) -> bool:
        return (directory / MANIFEST_FILE).exists() and Manifest.read(directory).row_count == count

    @cached_property
    def is_usable(self) -> np.ndarray:
        """Whether each row has a gradient."""
        return np.concatenate([shard.read_column("problem").is_null() for shard in self.shards])

    def get_or_fit(self, kind: str, key: Any, fit: Callable[[], Tensors]) -> Tensors:
        """Return tensors that are fitted to the rows once, and cached in the index."""
        name = f"{kind}-{compute_json_digest([self.row_count, key])}"
        return self._fit_cache.get_or_compute(name, fit)

    def iter_blocks(self) -> Iterator[tuple[int, Tensor]]:
        for shard in self.shards:
            yield from shard.open_sketches().iter_blocks()

    def iter_dot_products(self, directions: Tensor) -> Iterator[tuple[Shard, Tensor]]:
        """Yield each shard's `[directions, rows]` products. Threads overlap I/O and compute."""

        def score_shard(shard: Shard) -> Tensor:
            return shard.open_sketches(preload=True).compute_dot_products(directions)

        with ThreadPoolExecutor(_READER_THREADS) as executor:
            for shards in batched(self.shards, _PREFETCH_SHARDS):
                yield from zip(shards, executor.map(score_shard, shards), strict=True)

    def iter_column(self, name: str) -> Iterator[Any]:
        for shard in self.shards:
            yield from shard.read_column(name).to_pylist()

    def iter_records(self) -> Iterator[Any]:
        return map(json.loads, self.iter_column("record"))

    def read_records(self, rows: Iterable[int]) -> dict[int, Any]:
        return {row: json.loads(text) for row, text in self.read_values("record", rows).items()}

    def read_first_usable_record(self) -> Any:
        row = int(self.is_usable.argmax())
        return self.read_records([row])[row]

    def read_values(self, column_name: str, rows: Iterable[int]) -> dict[int, Any]:
        values: dict[int, Any] = {}
        for shard, shard_rows in groupby(sorted(rows), self._find_shard):
            column = shard.read_column(column_name)
            values |= {row: column[row - shard.start].as_py() for row in shard_rows}
        return values

    def read_sketches(self, rows: Iterable[int]) -> Tensor:
        """Return the sketches of `rows`, which must be in ascending order."""
        blocks = [
            self._open_sketches(shard).read_rows(np.fromiter(shard_rows, int) - shard.start)
            for shard, shard_rows in groupby(rows, self._find_shard)
        ]
        scaled, scales = map(torch.cat, zip(*blocks, strict=True))
        return scaled.float().mul_(scales)

    def _find_shard(self, row: int) -> Shard:
        return self.shards[bisect_right(self.shards, row, key=lambda shard: shard.stop)]
