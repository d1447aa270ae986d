"""A command's `--out` directory: its lock, its record, and whether its work may be resumed."""

__lazy_modules__ = ["learnscope.storage.cache"]  # it imports torch

import json
import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from learnscope import distributed
from learnscope.errors import LearnscopeError
from learnscope.settings.base import LEGACY_LOSS, Settings
from learnscope.storage.atomic import (
    PARTIAL_PREFIX,
    check_format,
    read_checksummed_json,
    remove_path,
    write_checksummed_json,
)
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.migrations import describe_difference, resolve_keyed_name
from learnscope.storage.outputs import OutputRegistry
from learnscope.storage.serialization import to_json
from learnscope.version import VERSION

RUN_FORMAT = 2
RUN_FILE = "run.json"
LOCK_FILE = ".learnscope.lock"
# These change a run's speed or the location of its inputs, and not its result.
_MUTABLE_OPTIONS = {"device", "batch_tokens", "memory", "append", "factors"}
_MUTABLE_OPTIONS |= {"model", "data", "queries", "replay", "reference"}


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    command: str
    is_persistent: bool = True
    """False for a call without `out`, whose caches are in memory and which writes no results."""

    @cached_property
    def outputs(self) -> OutputRegistry:
        """Every result file is written through this. `write_results` removes the stale ones."""
        return OutputRegistry(self.path, self.command)

    def open_cache(self, name: str, key: Any = None) -> "ArtifactCache":
        """Return the cache in the subdirectory `name`, which is further divided by any `key`."""
        directory = self.path / name
        if key is not None:
            directory /= resolve_keyed_name(directory, "{}", key)
        return ArtifactCache(directory if self.is_persistent else None)

    @distributed.run_on_rank_zero
    def remove_cache(self, name: str) -> None:
        if self.is_persistent:
            remove_path(self.path / name)

    @distributed.run_on_rank_zero
    def write_record(
        self, config: Mapping[str, Any], inputs: Mapping[str, Any], **extra: Any
    ) -> None:
        """Record the resolved settings, the inputs' digests and the library versions."""
        versions = {"python": platform.python_version(), "learnscope": VERSION}
        versions |= {name: version(name) for name in ("torch", "transformers", "peft", "numpy")}
        record = {"learnscope_format": RUN_FORMAT, "command": self.command, "config": config}
        record |= {"inputs": inputs, "versions": versions, **extra}
        write_checksummed_json(self.path / RUN_FILE, record)

    def check_resumable(
        self, config: Mapping[str, Any], inputs: Mapping[str, Any], defaults: Mapping[str, Any]
    ) -> None:
        """Raise if the stored work was started with other settings or inputs.

        `defaults` are the values of settings that did not exist when the work was started.
        """
        record = read_run_record(self.path)
        hint = "Rerun the original command, or use another --out."
        for name, value in json.loads(to_json(inputs)).items():
            if difference := describe_difference(name, record["inputs"].get(name), value):
                raise LearnscopeError(f"{self.path} was made with different {difference}. {hint}")
        stored_config = json.loads(to_json(defaults)) | LEGACY_LOSS | record["config"]
        for name, value in json.loads(to_json(config)).items():
            if name not in _MUTABLE_OPTIONS and stored_config.get(name, value) != value:
                old, new = ("the default" if v is None else v for v in (stored_config[name], value))
                raise LearnscopeError(f"{self.path} was made with {name}={old}, not {new}. {hint}")

    @distributed.run_on_rank_zero
    def write_bytes(self, name: str, content: bytes) -> None:
        with self.outputs.open_path(name) as partial:
            partial.write_bytes(content)

    @distributed.run_on_rank_zero
    def write_array(self, name: str, values: np.ndarray) -> None:
        with self.outputs.open_path(name) as partial:
            np.save(partial, values)

    def write_json(self, name: str, value: Any) -> None:
        self.write_bytes(name, f"{to_json(value, indent=2)}\n".encode())

    def write_json_lines(self, name: str, records: Iterable[Any]) -> None:
        self.write_bytes(name, "".join(f"{to_json(record)}\n" for record in records).encode())

    @distributed.run_on_rank_zero
    def write_results(self, results: Any, report: str | None = None) -> None:
        """Finish the run, and remove the outputs that only an earlier run produced."""
        if report is not None:
            self.write_bytes("report.html", report.encode(errors="replace"))
        self.write_json("results.json", results)
        self.outputs.remove_stale(list(read_run_record(self.path)["config"].values()))


@contextmanager
def open_run(
    out: str | Path | None,
    command: str,
    config: Mapping[str, Any] | None = None,
    inputs: Mapping[str, Any] | None = None,
    *,
    resumes_from: Sequence[str] = (),
    fixed_settings: Settings | None = None,
) -> Iterator[RunDirectory]:
    """Lock a directory that is new, empty, or from an earlier run of the same command.

    Args:
        config: The resolved options, to record with `inputs`. Without `inputs`, they are recorded
            only to claim a new directory.
        resumes_from: Patterns of stored work. If any matches, `inputs` must be unchanged.
        fixed_settings: If not None, `config` must then be unchanged too.
    """
    if out is None:
        yield RunDirectory(Path(os.devnull), command, is_persistent=False)
        return
    run = RunDirectory(Path(out).expanduser(), command)

    @distributed.run_on_rank_zero
    def prepare_directory(stack: ExitStack) -> None:
        check_output_directory(run.path, command)
        stack.enter_context(_lock_directory(run.path))
        if any(next(run.path.glob(pattern), None) for pattern in resumes_from):
            defaults = asdict(type(fixed_settings)()) if fixed_settings else {}
            run.check_resumable((config or {}) if fixed_settings else {}, inputs or {}, defaults)
        if config is not None and (inputs is not None or not (run.path / RUN_FILE).exists()):
            run.write_record(config, inputs or {})

    with ExitStack() as stack:
        prepare_directory(stack)
        yield run
        distributed.barrier()


@contextmanager
def _lock_directory(path: Path) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK_FILE).acquire(timeout=0)
    except Timeout:
        message = f"Another run is writing to {path}. Wait for it, or use another --out."
        raise LearnscopeError(message) from None
    with lock:
        for partial in list(path.rglob(f"{PARTIAL_PREFIX}*")):
            remove_path(partial)
        yield


def check_output_directory(out: str | Path | None, command: str) -> None:
    """Raise unless `command` may write to `out`. This is fast, so call it before slow work."""
    if out is None or not (path := Path(out).expanduser()).exists():
        return
    hint = "Pass a new or empty directory as --out."
    if not path.is_dir():
        raise LearnscopeError(f"{path} is a file. {hint}")
    if (path / RUN_FILE).exists():
        if (owner := read_run_record(path)["command"]) != command:
            raise LearnscopeError(f"{path} contains the output of `{owner}`. Use another --out.")
    elif any(not entry.name.startswith((LOCK_FILE, PARTIAL_PREFIX)) for entry in path.iterdir()):
        raise LearnscopeError(f"{path} contains files that learnscope did not write. {hint}")


def read_run_record(path: Path) -> dict[str, Any]:
    record = read_checksummed_json(path / RUN_FILE, "learnscope_format", range(2, RUN_FORMAT + 1))
    if not isinstance(record, dict) or "learnscope_format" not in record:
        raise LearnscopeError(f"learnscope did not write {path / RUN_FILE}. Use another directory.")
    check_format(path, record["learnscope_format"], RUN_FORMAT)
    return record
