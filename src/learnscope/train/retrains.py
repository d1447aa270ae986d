"""Cached losses of evaluation rows after retraining without subsets of the training rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from learnscope.data.examples import Example
from learnscope.models.base import ModelWrapper
from learnscope.objectives.base import evaluate_row_losses
from learnscope.progress import log
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.serialization import compute_json_digest
from learnscope.train.spec import TrainingSpec

_MAX_RELATIVE_ERROR = 0.25
_MISMATCH_NOTE = (
    " So the retrains describe a similar run, and not this one. A trainer does not save a LoRA's "
    "or a head's random initialization, nor the token ids of its rollouts."
)


@dataclass(frozen=True)
class Reproduction:
    """How closely a retrain on all rows matches the user's model, in the evaluation losses."""

    base_loss: float
    """The mean over rows, as are the next two."""
    model_loss: float
    retrain_loss: float
    relative_error: float | None
    """The norm of the rows' loss differences, relative to that of their change in training."""

    def describe(self) -> str:
        error = "undefined" if self.relative_error is None else f"{self.relative_error:.0%}"
        return (
            f"Reproduction: training took the evaluation loss from {self.base_loss:.4g} to "
            f"{self.model_loss:.4g}, and a retrain on all rows to {self.retrain_loss:.4g}. The "
            f"rows' relative error is {error}."
        ) + _MISMATCH_NOTE * ((self.relative_error or 0) > _MAX_RELATIVE_ERROR)


@dataclass(frozen=True)
class RetrainCache:
    spec: TrainingSpec
    examples: Sequence[Example]
    cache: ArtifactCache
    """It must contain only retrains of `spec`, evaluated on `examples`."""

    def sample_rows(self, count: int, *keys: int) -> list[int]:
        """Return `count` random training rows, determined by `keys`."""
        rng = np.random.RandomState([count, *keys])
        return rng.permutation(self.spec.trained_rows)[:count].tolist()

    def measure_reproduction(self, tuned: ModelWrapper) -> Reproduction:
        """Compare the retrain on all rows with `tuned`, and log the result."""
        models = self.spec.initial_model, tuned
        before, after = (evaluate_row_losses(model, self.examples).numpy() for model in models)
        retrained, change = self.compute_losses([[]])[0], np.linalg.norm(after - before)
        error = float(np.linalg.norm(retrained - after) / change) if change else None
        result = Reproduction(
            float(before.mean()), float(after.mean()), float(retrained.mean()), error
        )
        log.info("%s", result.describe())
        return result

    def compute_losses(self, removals: Iterable[Sequence[int]]) -> np.ndarray:
        """Return `[removals, examples]`: the losses after retraining without each set of rows."""
        entries = [(f"without-{compute_json_digest(sorted(rows))}", rows) for rows in removals]
        if missing := self.cache.find_missing(dict(entries)):
            log.info("Retrains to run: %d of %d.", len(missing), len(dict(entries)))
        self.cache.compute_units(
            missing,
            lambda rows: {"losses": evaluate_row_losses(self.spec.retrain(rows), self.examples)},
            "Retrains",
        )
        return np.stack([self.cache[name]["losses"].numpy() for name, _ in entries])
