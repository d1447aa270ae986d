"""`learnscope index`: sketch every row's gradient into shards, resuming an interrupted build."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path
from typing import Any

from learnscope import distributed
from learnscope.data.examples import (
    Example,
    SkippedRow,
    count_tokens,
    list_skipped_rows,
    report_skipped_rows,
)
from learnscope.data.readers import DataSource, get_source_name
from learnscope.gradients.layers.autograd import AutogradAdapter
from learnscope.gradients.projection import Projection
from learnscope.gradients.sketch import Sketcher
from learnscope.gradients.verification import report_uncovered
from learnscope.gradients.whitened import fit_whitened_projections
from learnscope.index.shards import Shard
from learnscope.index.sketching import create_sketcher, load_sketcher, save_projections
from learnscope.index.writer import IndexWriter
from learnscope.models.base import ModelWrapper
from learnscope.models.load import ModelSource
from learnscope.models.precision import PRECISIONS
from learnscope.objectives.encoding import RowEncoder
from learnscope.progress import log, show_progress
from learnscope.settings.index import IndexSettings
from learnscope.storage.run_directory import open_run

_SHARD_ROWS = 512  # a kill loses at most one shard for each rank
_FAST_SHARD_ROWS = 8192  # for rows of tensors, or on a GPU
_MAX_SHARD_VALUES = 1 << 25


@dataclass(frozen=True)
class BuildSummary:
    rows: int
    added: int
    skipped: list[SkippedRow]
    layers: int
    covered_share: float
    """The fraction of the model's parameters that the sketches cover."""
    uncovered: list[str]
    """The parameters of the model, or of its adapter, that the sketches omit."""
    projection_dim: int
    precision: str
    bytes: int
    tokens: int
    """The number of tokens that this call sketched."""
    seconds: float
    """The time spent on those tokens, excluding loading and the precision check."""


def write_index(
    model: ModelWrapper,
    data: DataSource,
    out: Path,
    settings: IndexSettings,
    reference: ModelSource | None = None,
) -> BuildSummary:
    with open_run(out, "index") as run:
        encoder, name = RowEncoder(model, settings, reference), get_source_name(data)
        writer = IndexWriter(run, encoder, settings)
        if isinstance(data, Iterator) and writer.shards:
            data = list(data)  # it is compared with each earlier source
        strict = not (settings.append and writer.shards)
        records = writer.skip_indexed_records(lambda: encoder.read_records(data, strict), name)
        token_count, seconds = _index_records(writer, encoder, records, name)
        problems = enumerate(writer.iter_column("problem"))
        skipped = [SkippedRow(row, problem) for row, problem in problems if problem]
        report_skipped_rows(skipped, writer.next_row, "the index")
        manifest, previous_row_count = writer.manifest, writer.manifest.row_count
        manifest.row_count = writer.next_row
        writer.write_metadata()
        summary = BuildSummary(
            rows=manifest.row_count,
            added=max(0, manifest.row_count - previous_row_count),
            skipped=skipped,
            layers=len(manifest.layers),
            covered_share=manifest.covered_fraction,
            uncovered=manifest.uncovered,
            projection_dim=settings.projection_dim,
            precision=manifest.precision,
            bytes=sum(shard.path.stat().st_size for shard in writer.shards),
            tokens=token_count,
            seconds=seconds,
        )
        run.write_results(summary)
    return summary


def _index_records(
    writer: IndexWriter, encoder: RowEncoder, records: Iterator[Any], source_name: str
) -> tuple[int, float]:
    """Write the shards of `records`. Return the token count and the seconds, excluding setup."""
    model, manifest, settings = encoder.model, writer.manifest, writer.settings
    is_fast = model.kind == "custom" or model.device.type != "cpu"
    shard_rows = _FAST_SHARD_ROWS if is_fast else _SHARD_ROWS
    sample: list[Example] = []
    for chunk in batched(records, shard_rows):  # through the first chunk with a usable row
        sample += encoder.encode(chunk, writer.next_row + len(sample))
        if any(example.segments for example in sample):
            break
    if not writer.shards and not any(example.segments for example in sample):
        report_skipped_rows(list_skipped_rows(sample), len(sample), source_name)
    sketcher = _build_sketcher(writer, encoder, sample)
    if not sample:
        return 0, 0.0
    if writer.has_missing_rows or not writer.is_resumed:  # these were fitted to other rows
        writer.run.remove_cache("fits")
        writer.run.remove_cache("content")
    if not writer.is_resumed:
        writer.write_metadata()  # marks the directory as an index
        manifest.precision, projections = _calibrate_sketcher(writer, sketcher, sample)
        sketcher = replace(sketcher, projections=projections)
    elif writer.next_row != manifest.row_count:
        log.info("Resuming from row %d.", writer.next_row)
    writer.write_metadata()
    sketch_width = len(manifest.layers) * settings.projection_dim**2
    shard_rows = max(1, min(shard_rows, _MAX_SHARD_VALUES // sketch_width))
    chunks = batched(chain((example.record for example in sample), records), shard_rows)
    token_count, start_time = 0, time.perf_counter()
    with (
        sketcher.capture.open_session(PRECISIONS[manifest.precision]) as session,
        show_progress(None, "Indexing", unit=" rows") as progress,
    ):
        for chunk_index, chunk in enumerate(chunks):
            start = writer.next_row
            shard = Shard.from_range(writer.run.path, start, start + len(chunk), manifest.digest)
            writer.shards.append(shard)
            is_local = chunk_index % distributed.get_world_size() == distributed.get_rank()
            if is_local and not writer.is_reusable(shard, chunk):
                examples = encoder.encode(chunk, start)
                sketches = sketcher.sketch(session, examples, on_rows=progress.update)
                shard.write(examples, sketches, settings.bits)
                token_count += count_tokens(examples)
    writer.remove_orphaned_shards()
    return sum(distributed.all_gather(token_count)), time.perf_counter() - start_time


def _build_sketcher(writer: IndexWriter, encoder: RowEncoder, sample: list[Example]) -> Sketcher:
    """Return the index's sketcher, and record its layers in the manifest."""
    if writer.is_resumed:
        sketcher = load_sketcher(encoder, writer.settings, writer.run.path, sample)
    else:
        sketcher = create_sketcher(encoder.model, writer.settings, sample)
    model, manifest, layers = encoder.model, writer.manifest, sketcher.capture.layers
    manifest.fingerprint = writer.fingerprint
    manifest.layers = [layer.name for layer in layers]
    manifest.autograd_layers = [x.name for x in layers if isinstance(x, AutogradAdapter)]
    manifest.uncovered = report_uncovered(model, layers)
    manifest.covered_fraction = sum(x.weight_count for x in layers) / model.count_parameters()
    return sketcher


@distributed.run_on_rank_zero
def _calibrate_sketcher(
    writer: IndexWriter, sketcher: Sketcher, sample: list[Example]
) -> tuple[str, Sequence[Projection]]:
    """Return the precision and the projections that every later row must use."""
    settings = writer.settings
    if settings.gradient == "content":
        projections = fit_whitened_projections(
            sketcher.capture, sample, sketcher.dim, settings.seed, sketcher.loss_function
        )
        sketcher = replace(sketcher, projections=projections)
        save_projections(sketcher, writer.run.path)
    return sketcher.choose_precision(settings.precision, sample).name, sketcher.projections
