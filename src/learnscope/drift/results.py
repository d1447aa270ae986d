"""The results of `measure_drift`. A metric is None if it is disabled or undefined."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learnscope.data.examples import SkippedRow


@dataclass(frozen=True)
class LayerWeights:
    name: str
    parameters: int
    l1: float
    spectral_norm: float | None


@dataclass(frozen=True)
class WeightDrift:
    l1: float
    """Mean absolute change of a parameter."""
    spectral_norm: float
    """Sum over weight matrices of the change's largest singular value."""
    layers: list[LayerWeights]


@dataclass(frozen=True)
class LayerDrift:
    name: str
    activation_l1: float
    activation_l2: float
    cka: float | None = None
    cknna: float | None = None
    cknna_huh: float | None = None


@dataclass(frozen=True)
class RowDrift:
    row: int
    text: str
    change: float
    """Mean forward KL, or total variation where that is infinite."""
    base_loss: float
    tuned_loss: float
    tokens: list[str]
    token_changes: list[float]
    token_loss_changes: list[float]


@dataclass(frozen=True)
class TokenDrift:
    row: int
    context: str
    token: str
    change: float
    base_top: str
    tuned_top: str


@dataclass(frozen=True)
class DataDrift:
    """Means are over scored tokens (over rows for a classifier), and in nats."""

    rows: int
    predictions: int
    forward_kl: float | None
    reverse_kl: float | None
    total_variation: float
    distribution_l2: float
    top_agreement: float
    base_loss: float | None
    tuned_loss: float | None
    loss_change: float | None
    base_accuracy: float | None
    tuned_accuracy: float | None
    accuracy_change: float | None
    base_perplexity: float | None
    tuned_perplexity: float | None
    perplexity_ratio: float | None
    intervals: dict[str, tuple[float, float]]
    """95% intervals over rows."""
    forward_kl_percentiles: dict[str, float]
    skipped: list[SkippedRow]
    per_row: dict[str, np.ndarray]
    """`row`, `predictions` and each row's means. Written to a file, not to the JSON."""
    per_prediction: dict[str, np.ndarray]
    """The same for each scored token, in row order."""
    base_objective: float | None = None
    """A row's mean loss under an objective other than sft."""
    tuned_objective: float | None = None
    objective_change: float | None = None
    fisher_l2: float | None = None
    activation_l1: float | None = None
    activation_l2: float | None = None
    cka: float | None = None
    """Of the last hidden layer, as are `cknna` and `cknna_huh`."""
    cknna: float | None = None
    cknna_huh: float | None = None
    layers: list[LayerDrift] = field(default_factory=list)
    most_changed_rows: list[RowDrift] = field(default_factory=list)
    most_changed_tokens: list[TokenDrift] = field(default_factory=list)

    def get_scalars(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if isinstance(value, float)}


@dataclass(frozen=True)
class Drift:
    model: str
    data: DataDrift
    keep: DataDrift | None
    weights: WeightDrift | None
    notes: list[str]
    trajectory: list["Drift"] = field(default_factory=list)
    """Every tuned checkpoint in order, when there are several. The other fields are the last's."""

    @property
    def splits(self) -> dict[str, DataDrift]:
        return {"data": self.data} | ({"keep": self.keep} if self.keep else {})

    def summary(self) -> dict[str, Any]:
        """Return the JSON result, which omits the per-row and per-token arrays."""
        splits = {
            name: {key: value for key, value in vars(split).items() if not key.startswith("per_")}
            for name, split in self.splits.items()
        }
        trajectory = [
            {"model": drift.model} | {name: s.get_scalars() for name, s in drift.splits.items()}
            for drift in self.trajectory
        ]
        return vars(self) | splits | {"trajectory": trajectory}
