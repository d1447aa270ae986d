"""The results of `run_probe`. Field names are the keys of `results.json`."""

from dataclasses import dataclass, field
from typing import Any

from learnscope.stats import Estimate


@dataclass(frozen=True)
class ItemResult:
    row: int
    question: str
    choices: tuple[str, ...]
    answer: int | None = None
    log_probs: list[float] | None = None
    """Normalized over the choices, in file order. The largest is the prediction."""
    prediction: int | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Curve:
    method: str
    control: str | None
    sizes: list[int]
    accuracies: list[list[float]]
    """Indexed by size and then by seed."""
    means: list[Estimate]
    ws: Estimate
    """The curve's mean, weighted toward small sizes."""
    max: float
    language_sensitivity: float | None = None
    """The weighted amount by which the standard curve exceeds this control."""

    @property
    def name(self) -> str:
        return f"{self.method}, {self.control}" if self.control else self.method


@dataclass(frozen=True)
class ModelProbe:
    model: str
    accuracy: float
    interval: tuple[float | None, float | None]
    chance: float
    majority: float
    """The accuracy of always predicting the most frequent answer text or answer index."""
    constant_answer: str | None
    """The predicted choice, if it is the same for every item."""
    verdict: str
    items: list[ItemResult]
    wordings: dict[str, Estimate] = field(default_factory=dict)
    curves: list[Curve] = field(default_factory=list)

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.accuracy, *self.interval)


@dataclass(frozen=True)
class ProbeResult:
    """`accuracy`, `items` and `curves` are the first model's."""

    models: list[ModelProbe]
    scoring: str
    changes: dict[str, Estimate] = field(default_factory=dict)
    """Each later model's accuracy minus the first's, paired by item."""

    @property
    def accuracy(self) -> float:
        return self.models[0].accuracy

    @property
    def items(self) -> list[ItemResult]:
        return self.models[0].items

    @property
    def curves(self) -> list[Curve]:
        return self.models[0].curves

    def summary(self) -> dict[str, Any]:
        return vars(self.models[0]) | vars(self)
