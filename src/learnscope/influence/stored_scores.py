"""Reads stored scores: a directory that `score` wrote, or another tool's `.npy` file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from learnscope.data.digests import locate_rows
from learnscope.data.readers import IN_MEMORY_SOURCE, DataSource
from learnscope.errors import LearnscopeError, summarize_error
from learnscope.influence.score import SCORES_FILE, Scores
from learnscope.settings.base import ReadSettings
from learnscope.storage.atomic import read_json
from learnscope.storage.run_directory import RUN_FILE, read_run_record
from learnscope.storage.tensors import compute_array_digest

ScoreSource = str | Path | np.ndarray | Scores


@dataclass(frozen=True)
class StoredScores:
    name: str
    values: np.ndarray
    """`[queries, rows]`"""
    config: dict[str, Any] = field(default_factory=dict)
    """This and the hashes in `inputs` are empty for another tool's scores."""
    inputs: dict[str, str] = field(default_factory=dict)
    skipped: list[int] = field(default_factory=list)
    directory: Path | None = None

    def resolve_source(self, name: str, source: DataSource | None) -> DataSource:
        """Return `source`, or else the current path of the scored `data` or `queries` file."""
        if source is None and self.directory is not None:
            settings = ReadSettings.from_config(self.config)
            source = locate_rows(self.config[name], [self.directory], self.inputs[name], settings)
        if source is None or (isinstance(source, str) and source == IN_MEMORY_SOURCE):
            raise LearnscopeError(f"These scores do not record a {name} file. Pass it as --{name}.")
        return source


def read_scores(source: ScoreSource) -> StoredScores:
    if isinstance(source, Scores):
        skipped = [entry.row for entry in source.skipped]
        return StoredScores(source.best.score, source.values, {}, source.inputs, skipped)
    if not isinstance(source, str | Path):
        return StoredScores("scores", _validate_matrix(np.asarray(source), "The scores"))
    path = Path(source).expanduser()
    if not path.exists():
        raise LearnscopeError(f"There are no scores at {path}. Check the path.")
    if not path.is_dir():
        return StoredScores(path.stem, _load_matrix(path))
    if not (path / RUN_FILE).exists() or (record := read_run_record(path))["command"] != "score":
        raise LearnscopeError(f"{path} is not the output of `learnscope score`, nor a .npy file.")
    remedy = "Repeat its `learnscope score` command."
    if not (path / "results.json").exists():
        raise LearnscopeError(f"{path} is unfinished. {remedy}")
    values, results = _load_matrix(path / SCORES_FILE), read_json(path / "results.json")
    if compute_array_digest(values) != results.get("checksum"):
        raise LearnscopeError(
            f"{path / SCORES_FILE} changed since it was written, or its checksum in results.json "
            f"did. {remedy}"
        )
    skipped = [entry["row"] for entry in results["skipped"]]
    name = path.resolve().name
    return StoredScores(name, values, record["config"], record["inputs"], skipped, path)


def _load_matrix(path: Path) -> np.ndarray:
    try:
        return _validate_matrix(np.asarray(np.load(path, allow_pickle=False)), str(path))
    except (OSError, ValueError, EOFError) as error:
        raise LearnscopeError(f"Cannot read {path} as .npy: {summarize_error(error)}.") from None


def _validate_matrix(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "fiu" or values.ndim not in (1, 2) or not np.isfinite(values).all():
        raise LearnscopeError(f"{name} must be a finite array of shape [queries, rows].")
    return np.atleast_2d(values)
