"""Stages of a long run. Each has a directory, which is reused while its inputs are unchanged."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from learnscope import distributed
from learnscope.errors import LearnscopeError
from learnscope.progress import log
from learnscope.storage.atomic import (
    read_checksummed_json,
    read_json,
    write_checksummed_json,
    write_json,
)
from learnscope.storage.migrations import compute_key_digests
from learnscope.storage.outputs import compute_result_digests, remove_results


@distributed.run_on_rank_zero
def run_stage(
    directory: Path, inputs: Any, build: Callable[[Path], Any], force: bool = False
) -> Path:
    """Call `build(directory)`, unless it has completed for the same `inputs` and not `force`.

    An interrupted stage's directory is preserved, so that `build` can resume.
    """
    marker, state = _read_marker(directory)
    key, legacy_key = compute_key_digests(inputs, xxhash.xxh3_128_hexdigest)
    if force or state.get("key") not in (key, legacy_key):
        marker.unlink(missing_ok=True)
        remove_results(directory, state.get("files", {}))
    elif state.get("finished") and directory.exists():
        return directory
    log.info("Computing %s.", directory)
    write_json(marker, {"key": key, "finished": False})
    directory.mkdir(exist_ok=True)
    build(directory)
    write_json(marker, {"key": key, "finished": True, "files": compute_result_digests(directory)})
    return directory


def remove_stage(directory: Path) -> None:
    """Remove a stage, after backing up the files that the user edited or added."""
    marker, state = _read_marker(directory)
    if marker.exists():
        write_json(marker, {"files": state.get("files", {})})  # invalid even if this is killed
        remove_results(directory, state.get("files", {}))
        marker.unlink()


def _read_marker(directory: Path) -> tuple[Path, dict[str, Any]]:
    marker = directory.with_name(f".{directory.name}.stage.json")
    with suppress(LearnscopeError):  # a missing or corrupt marker only causes recomputation
        return marker, read_json(marker)
    return marker, {}


def run_json_stage(directory: Path, inputs: Any, compute: Callable[[Path], Any]) -> Any:
    """Run `compute` as a stage, and return its result as JSON values. Recompute a corrupt one."""
    path = directory / "stage.json"

    def write_result(_: Path) -> None:
        write_checksummed_json(path, {"value": compute(directory)})

    run_stage(directory, inputs, write_result)
    with suppress(LearnscopeError, KeyError):
        return read_checksummed_json(path)["value"]
    run_stage(directory, inputs, write_result, force=True)
    return read_checksummed_json(path)["value"]


def compute_files_digest(directory: Path, pattern: str) -> str:
    """Hash the names and content of the files that match `pattern`."""
    hasher: Any = xxhash.xxh3_128()
    for path in sorted(directory.glob(pattern)):
        hasher.update(path.name.encode())
        with path.open("rb") as stream:
            hashlib.file_digest(stream, lambda: hasher)
    return hasher.hexdigest()
