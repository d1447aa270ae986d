"""Tracks result files by digest, so that a rerun removes stale ones and preserves edited ones."""

import base64
import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from learnscope.errors import LearnscopeError
from learnscope.progress import log
from learnscope.storage.atomic import (
    PARTIAL_PREFIX,
    atomic_path,
    read_checksummed_json,
    remove_path,
    write_checksummed_json,
)

OUTPUTS_FILE = ".learnscope-outputs.json"
BACKUP_DIRECTORY = "backups"
_CACHE_DIRECTORIES = {"checkpoints", "fits", "parts", "shards"}
# The outputs that version 0.1 wrote for some options only, without a record.
_OPTIONAL_OUTPUTS = {
    "audit": r"sampled-keep\.jsonl|"
    r"train-without-suspects(\.(jsonl|ndjson|json|csv|tsv|parquet|txt)(\.gz)?)?",
    "drift": r"keep_rows\.jsonl|figures/(layers|trajectory)\.png",
    "probe": r"figures/curves-\d+\.png",
    "study razor": r"metrics\.jsonl|summary\.json|trajectories\.json",
}


class OutputRegistry:
    """The result files of one run directory. Only rank 0 may use it."""

    def __init__(self, directory: Path, command: str) -> None:
        self.directory = directory
        self.written_digests: dict[str, list[str]] = {}
        self.known_digests: dict[str, list[str]]
        try:
            self.known_digests = read_checksummed_json(directory / OUTPUTS_FILE)["files"]
        except (LearnscopeError, KeyError, TypeError):
            self.known_digests = _find_unrecorded_outputs(directory, command)

    @contextmanager
    def open_path(self, name: str) -> Iterator[Path]:
        """Like `atomic_path`, but back up an existing `name` that learnscope did not write."""
        path = self.directory / name
        with atomic_path(path) as partial:
            yield partial
            digest = compute_path_digest(partial)
            # Both versions are recorded first, so that a kill is not mistaken for an edit.
            self.known_digests[name] = [*self.known_digests.get(name, []), digest]
            self._write_record(self.known_digests)
            if path.exists() and not self._is_unmodified(name):
                _move_to_backup(self.directory, path)
            elif path.is_dir():
                remove_path(path)
        self.written_digests[name] = [digest]

    def remove_stale(self, input_paths: list[Any]) -> None:
        """Remove earlier outputs that this run neither wrote nor has among its `input_paths`."""
        for name in sorted(self.known_digests.keys() - self.written_digests.keys()):
            path = self.directory / name
            if str(path.resolve()) in input_paths:
                self.written_digests[name] = self.known_digests[name]
            elif path.exists() and self._is_unmodified(name):
                remove_path(path)
            elif path.exists():
                _move_to_backup(self.directory, path)
        self._write_record(self.written_digests)

    def _is_unmodified(self, name: str) -> bool:
        return compute_path_digest(self.directory / name) in self.known_digests[name]

    def _write_record(self, digests: Mapping[str, list[str]]) -> None:
        write_checksummed_json(self.directory / OUTPUTS_FILE, {"format": 1, "files": digests})


def compute_path_digest(path: Path) -> str:
    """Hash a file's content, or the names and content of the files in a directory."""
    if path.is_dir():
        entries = [(child.name, compute_path_digest(child)) for child in sorted(path.iterdir())]
        return xxhash.xxh3_128_hexdigest(ascii(entries).encode())
    hash_class: Any = xxhash.xxh3_128
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, hash_class).hexdigest()


def compute_result_digests(directory: Path) -> dict[str, str]:
    """Return the digest of each file under `directory`, except caches and bookkeeping files."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        path.as_posix(): compute_path_digest(directory / path)
        for path in sorted(paths)
        if _CACHE_DIRECTORIES.isdisjoint(path.parts[:-1])
        and not path.name.startswith(".learnscope")
        and PARTIAL_PREFIX not in str(path)
    }


def remove_results(directory: Path, known_digests: Mapping[str, str]) -> None:
    """Remove `directory`, after backing up each file that does not match `known_digests`."""
    for name, digest in compute_result_digests(directory).items():
        if known_digests.get(name) != digest:
            _move_to_backup(directory.parent, directory / name)
    remove_path(directory)


def _move_to_backup(directory: Path, path: Path) -> None:
    name = path.relative_to(directory)
    candidates = (directory / BACKUP_DIRECTORY / str(index) / name for index in count(1))
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    backup_path.parent.mkdir(parents=True, exist_ok=True)
    path.rename(backup_path)
    log.warning("Moved %s to %s: it was edited, or has no recorded checksum.", path, backup_path)


def _find_unrecorded_outputs(directory: Path, command: str) -> dict[str, list[str]]:
    pattern = _OPTIONAL_OUTPUTS.get(command, "")
    paths = [*directory.iterdir(), *directory.glob("figures/*")]
    names = (path.relative_to(directory).as_posix() for path in paths)
    digests: dict[str, list[str]] = {name: [] for name in names if re.fullmatch(pattern, name)}
    for path in directory.glob("figures/*.png"):
        # A figure that the report embeds byte for byte is an unmodified output.
        name, content = f"figures/{path.name}", path.read_bytes()
        with suppress(OSError):
            if base64.b64encode(content) in (directory / "report.html").read_bytes():
                digests[name] = [compute_path_digest(path)]
    return digests
