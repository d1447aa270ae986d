"""Atomic writes, which leave the previous content if the process is killed, and JSON files."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from learnscope.errors import LearnscopeError, summarize_error
from learnscope.storage.serialization import compute_json_digest, to_json

PARTIAL_PREFIX = ".learnscope-partial-"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_RESTORE_HINT = "Restore it, or use another directory."


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which is renamed to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        for file in partial.rglob("*") if partial.is_dir() else [partial]:
            if file.is_file():
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
        partial.replace(path)
    except Exception as error:
        # Libraries written in Rust report a full disk with custom exception types.
        if getattr(error, "errno", None) in _DISK_FULL_ERRNOS or "(os error " in str(error):
            message = f"Cannot write {path}: {summarize_error(error)}. Free disk space and rerun."
            raise OSError(message) from error
        raise
    finally:
        remove_path(partial)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")


def write_array(path: Path, values: np.ndarray) -> None:
    with atomic_path(path) as partial:
        np.save(partial, values)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_json_lines(path: Path, records: Iterable[Any]) -> None:
    write_text(path, "".join(to_json(record) + "\n" for record in records))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        message = f"{path} is missing or damaged ({summarize_error(error)}). {_RESTORE_HINT}"
        raise LearnscopeError(message) from error


def write_checksummed_json(path: Path, record: Mapping[str, Any]) -> None:
    """Write `record`, with an additional `checksum` key that covers its other keys."""
    normalized = json.loads(to_json(record))
    write_json(path, normalized | {"checksum": compute_json_digest(normalized)})


def read_checksummed_json(
    path: Path, format_key: str = "", checksummed_formats: Collection[int] = ()
) -> Any:
    """Return the verified object without its checksum.

    With `format_key`, the checksum is required only if its value is in `checksummed_formats`.
    """
    record = read_json(path)
    if not isinstance(record, dict):
        return record
    checksum = record.pop("checksum", None)
    if checksum is None and (not format_key or record.get(format_key) in checksummed_formats):
        raise LearnscopeError(f"{path} has no checksum. {_RESTORE_HINT}")
    if checksum not in (None, compute_json_digest(record)):
        raise LearnscopeError(f"{path} was edited or damaged. {_RESTORE_HINT}")
    return record


def check_format(path: Path, version: int, latest_version: int) -> None:
    if version > latest_version:
        formats = f"format {version}, and the latest supported format is {latest_version}"
        raise LearnscopeError(f"{path} has {formats}. Upgrade learnscope.")
