"""A cache of named, checksummed tensors, for resuming long runs and dividing them over ranks."""

from collections.abc import Callable, Mapping
from pathlib import Path

from learnscope import distributed
from learnscope.errors import summarize_error
from learnscope.progress import log, show_progress
from learnscope.storage.tensors import Tensors, read_tensors, write_tensors


class ArtifactCache:
    """Every rank must make the same calls. A damaged entry counts as missing."""

    def __init__(self, directory: Path | None, memory_slots: int = 0) -> None:
        """Without a `directory`, entries stay in memory.

        With `memory_slots`, that many entries also stay in memory, and writing is optional.
        """
        self.directory, self._memory_slots = directory, memory_slots
        self._entries: dict[str, Tensors] = {}

    def open_subcache(self, name: str) -> "ArtifactCache":
        return ArtifactCache(self.directory and self.directory / name)

    def get(self, name: str) -> Tensors | None:
        if name in self._entries or self.directory is None:
            return self._entries.get(name)
        return read_tensors(self.directory / f"{name}.safetensors")

    def __getitem__(self, name: str) -> Tensors:
        if (tensors := self.get(name)) is None:
            raise OSError(f"{name} disappeared from {self.directory}. Rerun the command.")
        return tensors

    def get_or_compute(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return one entry. If any rank lacks it, all ranks call `compute` together."""
        tensors = self.get(name)
        if not all(distributed.all_gather(tensors is not None)) or tensors is None:
            tensors = compute()
            try:
                if self.directory and distributed.get_rank() == 0:
                    write_tensors(self.directory / f"{name}.safetensors", tensors)
            except OSError as error:
                if not self._memory_slots:
                    raise
                log.warning("Could not cache %s: %s.", name, summarize_error(error))
            distributed.barrier()
        if self._memory_slots:
            self._entries.pop(name, None)
            self._entries = dict([*self._entries.items(), (name, tensors)][-self._memory_slots :])
        return tensors

    def find_missing[T](self, units: Mapping[str, T]) -> dict[str, T]:
        is_missing = distributed.map_across_ranks(lambda name: self.get(name) is None, list(units))
        return {name: units[name] for name, flag in zip(units, is_missing, strict=True) if flag}

    def compute_units[T](
        self, units: Mapping[str, T], compute: Callable[[T], Tensors], label: str
    ) -> None:
        """Compute and store each unit on one rank."""
        results = {}
        local_units = distributed.get_local_items(list(units.items()))
        with distributed.run_locally():
            for name, unit in show_progress(local_units, label, delay=1):
                if self.directory:
                    write_tensors(self.directory / f"{name}.safetensors", compute(unit))
                else:
                    results[name] = compute(unit)
        for rank_results in distributed.all_gather(results):
            self._entries |= rank_results

    def map[T](
        self, units: Mapping[str, T], compute: Callable[[T], Tensors], label: str
    ) -> list[Tensors]:
        """Return every unit's result on every rank, computing those that are missing."""
        self.compute_units(self.find_missing(units), compute, label)
        return [self[name] for name in units]
