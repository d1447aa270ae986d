"""The results of `run_audit`. The field names are the keys of `results.json`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from learnscope.stats import Estimate
from learnscope.train.retrains import Reproduction


@dataclass(frozen=True)
class AttributedRow:
    """A training row's contribution to one regression."""

    row: int
    alignment: float
    text: str
    tokens: list[str]
    token_scores: list[float]
    """Positive where the token's gradient is aligned with the regression."""


@dataclass(frozen=True)
class Regression:
    row: int
    text: str
    base_loss: float
    """Nats per scored token, as is `tuned_loss`."""
    tuned_loss: float
    tokens: list[str]
    token_loss_changes: list[float]
    blamed: list[AttributedRow] = field(default_factory=list)


@dataclass(frozen=True)
class Suspect:
    row: int
    score: float
    reason: Literal["contradicts", "outlier"]
    keep_rows: list[int]
    """The regressions attributed to this row, most aligned first."""
    text: str


@dataclass(frozen=True)
class AttributionResult:
    regressions: list[Regression]
    suspects: list[Suspect]
    tied_share: float
    """The fraction of the keep loss increase that is on rows attributed to a suspect."""


@dataclass(frozen=True)
class ProbeChange:
    base_accuracy: Estimate
    tuned_accuracy: Estimate
    change: Estimate
    chance: float
    known: list[int]
    """Items that both models answer correctly."""
    gained: list[int]
    lost: list[int]
    examples: dict[str, list[str]]


@dataclass(frozen=True)
class Verification:
    recipe: str
    keep_losses: dict[str, float]
    """Of the base, and after retraining with all rows, without suspects and without random rows."""
    recovery: dict[str, Estimate | None]
    """The fraction of the keep loss increase that each removal recovers, if the loss increased."""
    tied_recovery: dict[str, Estimate | None]
    """The same, on the keep rows attributed to a suspect."""
    reproduction: Reproduction | None = None
    """For another trainer's run."""


@dataclass(frozen=True)
class Audit:
    verdict: list[str]
    damage: Literal["none", "concentrated", "spread"]
    regressions: list[Regression]
    suspects: list[Suspect]
    tied_share: float
    keep_rows_worse: int
    keep_sampled: bool
    drift: dict[str, Any]
    """In the format of `learnscope drift --json`."""
    cleaned: str | None
    """The training file without the suspects, if there are any."""
    probe: ProbeChange | None
    verification: Verification | None
