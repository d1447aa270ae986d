"""Streams the records of any supported file, directory, Hub dataset or in-memory collection."""

import csv
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice, product
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from learnscope.data.images import iter_image_records
from learnscope.errors import LearnscopeError, import_extra, summarize_error

DataSource = str | os.PathLike[str] | Iterable[Any]
RecordWithLines = tuple[Any, range]

_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
IN_MEMORY_SOURCE = "the given data"
"""The source name of in-memory rows. It is stored in run records, so it must not change."""
MAX_LINE_CHARACTERS = 16_000_000
MAX_NESTING = 64
_NESTING_ERROR = f"nests deeper than {MAX_NESTING} levels."
_HEADER_SEARCH_LINES = 30
_HUB_NAME = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+){0,2}")


@lru_cache(maxsize=4096, typed=True)
def normalize_column_name(name: Any) -> str:
    """Return `name` in a form that is insensitive to case and to word separators."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def get_source_name(source: DataSource) -> str:
    if not isinstance(source, str | os.PathLike):
        return IN_MEMORY_SOURCE
    path = Path(source).expanduser()
    return str(path.resolve() if path.exists() else source)


def read_records(source: DataSource, columns: Collection[str]) -> Iterator[Any]:
    """Yield each record. A table's header is the first line that contains one of `columns`."""
    if not isinstance(source, str | os.PathLike):
        yield from _read_collection(source)
        return
    path = Path(source).expanduser()
    try:
        for row, record in enumerate(_read_path(path, str(source), columns)):
            _check_record_size(record, f"{path}: row {row}")
            yield record
    except UnicodeDecodeError as error:
        raise LearnscopeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise LearnscopeError(f"Cannot read {path}: {summarize_error(error)}.") from error


def _read_collection(source: Any) -> Iterator[Any]:
    if hasattr(source, "columns") and hasattr(source, "to_dict"):  # a DataFrame
        return map(_convert_object_arrays, source.to_dict("records"))
    if hasattr(source, "collate_fn"):
        raise LearnscopeError("A DataLoader yields batches, not rows. Pass its `.dataset`.")
    if isinstance(source, Mapping):
        raise LearnscopeError(
            f"The data is a mapping with keys {list(source)[:8]}. "
            "Pass a list of rows, or one split of a dataset."
        )
    if hasattr(source, "__len__") and not hasattr(source, "__iter__"):  # a map-style Dataset
        return (source[index] for index in range(len(source)))
    return iter(source)


def _convert_object_arrays(value: Any) -> Any:
    """Replace object arrays, which pandas uses for Parquet's nested lists, with lists."""
    if isinstance(value, dict):
        return {key: _convert_object_arrays(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim:
        return [_convert_object_arrays(item) for item in value]
    return value


def get_file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_hub_dataset(name: str) -> bool:
    return get_file_format(Path(name)) not in _FORMATS and bool(_HUB_NAME.fullmatch(name))


def _read_path(path: Path, name: str, columns: Collection[str]) -> Iterator[Any]:
    suffix = get_file_format(path)
    if files := list_parquet_files(path):
        return chain.from_iterable(map(_read_parquet, files))
    if is_image_source(path):
        return iter_image_records(path)
    if path.is_dir():
        return iter(load_saved_dataset(path).with_format(None))
    if not path.exists():
        if is_hub_dataset(name):
            return _read_hub_dataset(name)
        raise LearnscopeError(f"There is no file at {path}. Check the path.")
    if suffix not in _FORMATS:
        raise LearnscopeError(
            f"Cannot infer the format of {path} from its suffix. "
            f"Use one of {', '.join(_FORMATS)}, with or without .gz."
        )
    if suffix in (".json", ".parquet"):
        return _read_json_document(path) if suffix == ".json" else _read_parquet(path)
    return (record for record, _ in read_line_spans(path, columns))


def read_line_spans(path: Path, columns: Collection[str]) -> Iterator[RecordWithLines]:
    """Yield each record of a line-based format, with the indices of the lines that it spans."""
    suffix = get_file_format(path)
    if suffix in (".csv", ".tsv"):
        return _read_table(path, columns, ",;\t|" if suffix == ".csv" else "\t,;|")
    return _read_line_records(path, is_json=suffix != ".txt")


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_bytes(path: Path, mode: str = "rb") -> Any:
    return gzip.open(path, mode) if is_gzip(path) else path.open(mode)


def _open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")


def _read_lines(path: Path) -> Iterator[str]:
    with _open_text(path) as stream:
        lines = iter(lambda: stream.readline(MAX_LINE_CHARACTERS + 1), "")
        for line_number, line in enumerate(lines, 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise _build_length_error(f"{path}, line {line_number}")
            yield line


def _read_line_records(path: Path, is_json: bool) -> Iterator[RecordWithLines]:
    for line_number, line in enumerate(_read_lines(path), 1):
        if not (text := line.strip()):
            continue
        try:
            record = json.loads(line) if is_json else {"text": text}
        except RecursionError:
            raise LearnscopeError(f"{path}, line {line_number} {_NESTING_ERROR}") from None
        except json.JSONDecodeError as error:
            raise LearnscopeError(
                f"{path}, line {line_number} is not JSON ({error.msg}, column {error.colno}). "
                "Each line must contain one complete JSON object."
            ) from None
        yield record, range(line_number - 1, line_number)


def _read_json_document(path: Path) -> Iterator[Any]:
    """Yield the items of a JSON array, or concatenated JSON values as `datasets` writes them."""
    import ijson

    with _open_text(path) as text:
        stream = SimpleNamespace(read=lambda size: text.read(size).encode())  # ijson reads bytes
        try:
            events = ijson.basic_parse(stream, use_float=True, multiple_values=True)
            first_event = next(events)
            prefix = "item" if first_event[0] == "start_array" else ""
            events = _limit_nesting(chain([first_event], events), path)
            yield from ijson.items(ijson.parse(events), prefix)
        except ijson.JSONError as error:
            raise LearnscopeError(f"{path} is not valid JSON: {summarize_error(error)}.") from None


def _limit_nesting(events: Iterable[Any], path: Path) -> Iterator[Any]:
    # The parser builds a path for each level, so deep input would take quadratic memory.
    depth = 0
    for event in events:
        depth += event[0].startswith("start") - event[0].startswith("end")
        if depth > MAX_NESTING + 1:
            raise LearnscopeError(f"{path} {_NESTING_ERROR}")
        yield event


def _read_table(path: Path, columns: Collection[str], delimiters: str) -> Iterator[RecordWithLines]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = _read_lines(path)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return
    start, delimiter = _find_header(path, head, columns, delimiters)
    reader = csv.reader(
        chain(head[start:], lines),
        delimiter=delimiter,
        # A leading space is part of the cell (a completion, say) unless the header has them too.
        skipinitialspace=f"{delimiter} " in head[start],
        strict=delimiter != "\t",
    )
    header = [name.strip() for name in next(reader)]
    keys = [normalize_column_name(name) for name in header if name]
    if duplicates := {key for key in keys if keys.count(key) > 1}:
        raise LearnscopeError(f"{path} has two columns named {duplicates.pop()}. Rename one.")
    span = range(start + reader.line_num)
    try:
        for cells in reader:
            span = range(span.stop, start + reader.line_num)
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("an unclosed quotation mark joins several rows")
            if any(cell.strip() for cell in cells):
                yield {name: cell for name, cell in zip(header, cells, strict=False) if name}, span
    except csv.Error as error:
        raise LearnscopeError(
            f"{path}, line {start + reader.line_num}: {error}. Enclose cells that contain "
            f'{delimiter!r} or " in double quotes, and escape each inner " as "".'
        ) from None


def _find_header(
    path: Path, lines: list[str], columns: Collection[str], delimiters: str
) -> tuple[int, str]:
    """Return the header's line index and its delimiter."""
    for (index, line), delimiter in product(enumerate(lines), delimiters):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if any(normalize_column_name(cell) in columns for cell in cells):
            return index, delimiter
    preview = " | ".join([line.strip()[:80] for line in lines if line.strip()][:3])
    raise LearnscopeError(
        f"{path} has no header with a column named {', '.join(sorted(columns))}. It starts "
        f"with {preview!r}. Add a header, or specify the column with a flag such as --text-column."
    )


def _read_parquet(path: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with open_bytes(path) as stream:
        for batch in ParquetFile(stream).iter_batches(batch_size=1024):
            yield from batch.to_pylist()


def is_saved_dataset(path: Path) -> bool:
    return any((path / name).exists() for name in ("state.json", "dataset_dict.json"))


def is_image_source(path: Path) -> bool:
    return not is_saved_dataset(path) and next(iter_image_records(path), None) is not None


def list_parquet_files(path: Path) -> list[Path]:
    """Return the files of a Parquet directory, or of the `completions/` log of a GRPO run."""
    directory = path / "completions" if (path / "completions").is_dir() else path
    files = directory.glob("*.parquet") if directory.is_dir() else ()
    return sorted(files, key=lambda file: (len(file.name), file.name))


def load_saved_dataset(path: Path) -> Any:
    datasets = import_extra("datasets", f"Reading the directory {path}")
    dataset = datasets.load_from_disk(str(path))
    if not isinstance(dataset, datasets.DatasetDict):
        return dataset
    if "train" not in dataset:
        raise LearnscopeError(f"{path} has the splits {list(dataset)}. Pass a split's directory.")
    return dataset["train"]


def _read_hub_dataset(name: str) -> Iterator[Any]:
    """Read `owner/name`, `owner/name:split` or `owner/name:config:split`."""
    datasets = import_extra("datasets", f"{name} is not a local file, and reading it from the Hub")
    repository, *qualifiers = name.split(":")
    *config, split = qualifiers or ["train"]
    try:
        return iter(datasets.load_dataset(repository, *config, split=split))
    except Exception as error:  # the Hub client's errors have no common base class
        raise LearnscopeError(
            f"{name} is not a local file, and loading it from the Hub failed: "
            f"{summarize_error(error)}."
        ) from error


def _check_record_size(record: Any, location: str) -> None:
    values, character_count = [record], 0
    for _ in range(MAX_NESTING + 1):
        character_count += sum(len(value) for value in values if isinstance(value, str))
        if character_count > MAX_LINE_CHARACTERS:
            raise _build_length_error(location)
        containers = [value for value in values if isinstance(value, dict | list)]
        if not containers:
            return
        values = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    raise LearnscopeError(f"{location} {_NESTING_ERROR}")


def _build_length_error(location: str) -> LearnscopeError:
    limit = f"{MAX_LINE_CHARACTERS:,} characters"
    return LearnscopeError(f"{location} is over the limit of {limit}. Split it into several rows.")
