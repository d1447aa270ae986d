"""Hashes of records, which identify data in run records and caches."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from learnscope.data.readers import normalize_column_name, read_records
from learnscope.data.rows import get_header_columns
from learnscope.settings.base import ReadSettings
from learnscope.storage.relocation import locate_input
from learnscope.storage.serialization import to_json


def compute_record_digest(record: Any) -> int:
    """Return a hash of a record's content, independent of its container type."""
    hasher = xxhash.xxh3_64()
    _update_hash(hasher, record)
    return hasher.intdigest()


def compute_rows_digest(records: Iterable[Any]) -> str:
    """Return the digest of `records` that run.json stores."""
    return f"{compute_record_digest(list(records)):016x}"


def locate_rows(
    stored_name: str, anchors: Sequence[Path], digest: str | None, settings: ReadSettings
) -> str:
    """Return the current path of a data file that a run in one of `anchors` recorded."""
    columns = get_header_columns(settings)
    return locate_input(
        stored_name, anchors, lambda p: compute_rows_digest(read_records(p, columns)) == digest
    )


def _update_hash(hasher: xxhash.xxh3_64, value: Any) -> None:
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            hasher.update(to_json(normalize_column_name(key)).encode())
            _update_hash(hasher, value[key])
    elif isinstance(value, torch.Tensor):
        hasher.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:  # its bytes are pointers
        _update_hash(hasher, value.tolist())
    elif isinstance(value, np.ndarray):
        hasher.update(value.tobytes())
    elif isinstance(value, tuple | list) and not all(isinstance(v, int) for v in value):
        for item in value:
            _update_hash(hasher, item)
    else:
        hasher.update(to_json(value).encode())
