"""Ranked rows, as `score` and `search` return them."""

from dataclasses import dataclass, field
from typing import Any

from learnscope.stats import Estimate


@dataclass(frozen=True)
class Explanation:
    """`token_scores` and `modules` each sum to the match's score minus `baseline`."""

    tokens: list[str]
    token_scores: list[float]
    modules: dict[str, float]
    heads: dict[str, list[float]]
    """For each attention block, its output projection's score split by head."""
    baseline: float = 0.0
    """Zero unless scores were balanced between groups, or are relative to other rollouts."""


@dataclass(frozen=True)
class Match:
    row: int
    score: float
    text: str
    record: Any = None
    """The row as it was read, with all of its columns."""
    duplicate: bool = False
    """Whether the row is the query itself, apart from letter case and spacing."""
    explanation: Explanation | None = None


@dataclass(frozen=True)
class QueryResult:
    text: str
    matches: list[Match] = field(default_factory=list)
    problem: str | None = None
    """Why the query could not be scored."""


@dataclass(frozen=True)
class SearchResult:
    queries: list[QueryResult]
    score: str
    """A description of the kind of score."""
    harmful: bool = False
    metrics: dict[str, Estimate] | None = None
