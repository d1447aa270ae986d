"""Writes a subset of a source's rows, unmodified and in the source's format."""

import io
from collections.abc import Collection, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

from learnscope.data import readers
from learnscope.data.readers import DataSource, get_file_format, is_gzip, open_bytes
from learnscope.data.rows import get_header_columns
from learnscope.errors import LearnscopeError
from learnscope.settings.base import ReadSettings
from learnscope.storage.atomic import atomic_path
from learnscope.storage.serialization import to_json


def get_export_suffix(source: DataSource) -> str:
    """Return the suffix for an export of `source`: `.jsonl` unless it is one file or dataset."""
    if (path := _get_local_path(source)) is None:
        return ".jsonl"
    return "" if path.is_dir() else get_file_format(path) + ".gz" * is_gzip(path)


def check_export_format(source: DataSource, out: Path) -> str:
    """Return the format suffix of `source`. Raise if `out` has a different one."""
    suffix = get_export_suffix(source).removesuffix(".gz")
    if suffix and get_file_format(out) != suffix:
        raise LearnscopeError(f"An export has the input format, so {out} should end in {suffix}.")
    return suffix


def export_rows(
    source: DataSource, rows: Collection[int], out: Path, settings: ReadSettings
) -> None:
    """Write the records of `source` whose indices are in `rows` to `out`."""
    path, columns = _get_local_path(source), get_header_columns(settings)
    suffix = check_export_format(source, out)
    with atomic_path(out) as partial:
        if path and path.is_dir():
            readers.load_saved_dataset(path).select(sorted(rows)).save_to_disk(str(partial))
            return
        with open_bytes(partial, "wb") as stream:
            if path and suffix == ".parquet":
                _copy_parquet(path, rows, stream)
            elif path and suffix != ".json":
                _copy_lines(path, rows, columns, stream)
            else:
                records = enumerate(readers.read_records(source, columns))
                texts = (to_json(record) for row, record in records if row in rows)
                _write_json_records(texts, suffix == ".json", stream)


def _get_local_path(source: DataSource) -> Path | None:
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    is_copied = path and (
        readers.is_saved_dataset(path) or (path.is_file() and not readers.is_image_source(path))
    )
    return path if is_copied else None


def _copy_lines(path: Path, rows: Collection[int], columns: Collection[str], stream: Any) -> None:
    """Omit only the other rows' lines, which preserves the header, delimiter and line endings."""
    spans = enumerate(readers.read_line_spans(path, columns))
    omitted = {index for row, (_, span) in spans if row not in rows for index in span}
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8", newline="") as lines:
        stream.writelines(line.encode() for index, line in enumerate(lines) if index not in omitted)


def _write_json_records(texts: Iterator[str], as_array: bool, stream: Any) -> None:
    if as_array:
        items = (f"{',' if index else ''}\n{text}" for index, text in enumerate(texts))
        stream.writelines(text.encode() for text in chain("[", items, ["\n]\n"]))
    else:
        stream.writelines(f"{text}\n".encode() for text in texts)


def _copy_parquet(path: Path, rows: Collection[int], stream: Any) -> None:
    from pyarrow.parquet import ParquetFile, ParquetWriter

    row_indices = count()
    with open_bytes(path) as source:
        file = ParquetFile(source)
        with ParquetWriter(stream, file.schema_arrow) as writer:
            for batch in file.iter_batches():
                writer.write(batch.filter([next(row_indices) in rows for _ in range(len(batch))]))
