"""The stored state of an index during a build, and which records it already contains."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain, islice, takewhile
from typing import Any

import xxhash

from learnscope import distributed
from learnscope.data.digests import compute_record_digest
from learnscope.errors import LearnscopeError
from learnscope.index.reader import MODEL_INPUT, Manifest
from learnscope.index.shards import Shard, list_all_shards, list_shards
from learnscope.objectives.encoding import REFERENCE_INPUT, RowEncoder
from learnscope.progress import log
from learnscope.settings.index import IndexSettings
from learnscope.storage.atomic import remove_path
from learnscope.storage.run_directory import RunDirectory, read_run_record

_END = object()


class IndexWriter:
    def __init__(self, run: RunDirectory, encoder: RowEncoder, settings: IndexSettings) -> None:
        self.run, self.settings, self.fingerprint = run, settings, encoder.compute_fingerprint()
        self.encoder, self.shards = encoder, list[Shard]()
        self.is_resumed = bool(distributed.run_on_rank_zero(list_all_shards)(run.path, ""))
        """Whether any shard exists. With several ranks, the one at row 0 may be missing."""
        model_name, config = encoder.model.source_name, asdict(settings)
        if not self.is_resumed:
            self.manifest = Manifest(model_name, self.fingerprint, config, settings.precision)
            return
        encoder.reference.is_used = REFERENCE_INPUT in read_run_record(run.path)["inputs"]
        run.check_resumable(config, self._get_model_inputs(), asdict(IndexSettings()))
        self.manifest = Manifest.read(run.path)
        self.manifest.model = model_name or self.manifest.model
        self.shards = self._list_valid_shards()
        if settings.reference:
            self.manifest.settings["reference"] = settings.reference
        if self.has_missing_rows and len(self.manifest.sources) > 1:
            raise LearnscopeError(
                f"{run.path} is missing a shard, and contains rows of several files. "
                "Index them again into another --out."
            )
        if self.has_missing_rows and settings.append:
            raise LearnscopeError(
                f"{run.path} is missing a shard. Repeat its original command before --append."
            )

    @property
    def next_row(self) -> int:
        return self.shards[-1].stop if self.shards else 0

    @property
    def has_missing_rows(self) -> bool:
        return self.next_row < self.manifest.row_count

    def iter_column(self, name: str) -> Iterator[Any]:
        return chain.from_iterable(shard.read_column(name).to_pylist() for shard in self.shards)

    def skip_indexed_records(self, read: Callable[[], Iterator[Any]], name: str) -> Iterator[Any]:
        """Return the records of the source `name` that no shard contains, and register it."""
        manifest = self.manifest
        self._remove_empty_sources()
        starts = [source["first_row"] for source in manifest.sources]
        for start, stop in reversed(list(zip(starts, [*starts[1:], self.next_row], strict=False))):
            records, digests = read(), islice(self.iter_column("digest"), start, stop)
            if all(digest == compute_record_digest(next(records, _END)) for digest in digests):
                if stop == self.next_row:
                    return records
                if next(records, _END) is _END and self.next_row == manifest.row_count:
                    return iter(())
                raise LearnscopeError(
                    f"Cannot extend {name}: other data was appended to the index after it. "
                    "Put the new rows in a separate file and use --append."
                )
        if self.shards and not (self.settings.append and manifest.row_count):
            raise LearnscopeError(
                f"The rows in {self.run.path} do not match those of {name}. Choose another --out"
                + (", or add them with --append." if manifest.row_count else ".")
            )
        while self.next_row > manifest.row_count:  # roll back an unfinished append
            distributed.run_on_rank_zero(remove_path)(self.shards.pop().path)
        self._remove_empty_sources()
        manifest.sources.append({"name": name, "first_row": self.next_row})
        return read()

    def is_reusable(self, shard: Shard, records: Sequence[Any]) -> bool:
        """Return whether an earlier run wrote `shard` from `records`, after a missing shard."""
        if not shard.is_valid():
            return False
        digests = list(map(compute_record_digest, records))
        is_same = shard.read_column("digest").to_pylist() == digests
        if not is_same and shard.stop <= self.manifest.row_count:
            raise LearnscopeError(
                f"Cannot resume index {self.run.path}: the hashes of rows {shard.start} to "
                f"{shard.stop - 1} do not match --data. Pass the dataset that it was built from."
            )
        return is_same

    @distributed.run_on_rank_zero
    def remove_orphaned_shards(self) -> None:
        """Remove the shards of an interrupted run that this build did not reuse."""
        for shard in set(list_all_shards(self.run.path, self.manifest.digest)) - set(self.shards):
            remove_path(shard.path)

    @distributed.run_on_rank_zero
    def write_metadata(self) -> None:
        hasher = xxhash.xxh3_128()
        for digest in self.iter_column("digest"):
            hasher.update(digest.to_bytes(8))
        source_names = [source["name"] for source in self.manifest.sources]
        config = {"model": self.manifest.model, "data": source_names, **asdict(self.settings)}
        self.run.write_record(config, self._get_model_inputs() | {"data": hasher.hexdigest()})
        self.manifest.write(self.run.path)

    @distributed.run_on_rank_zero
    def _list_valid_shards(self) -> list[Shard]:
        shards = list_shards(self.run.path, self.manifest.digest, self.manifest.checksummed)
        valid_shards = list(takewhile(Shard.is_valid, shards))
        if invalid_shards := shards[len(valid_shards) :]:
            log.warning("%s is damaged, so its rows are indexed again.", invalid_shards[0].path)
        return valid_shards

    def _get_model_inputs(self) -> dict[str, str]:
        return {MODEL_INPUT: self.fingerprint} | self.encoder.get_reference_inputs()

    def _remove_empty_sources(self) -> None:
        """Unregister each source that failed before its first shard was written."""
        self.manifest.sources = [s for s in self.manifest.sources if s["first_row"] < self.next_row]
