"""Options for building and searching an index."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Gt, Le

from learnscope.errors import LearnscopeError
from learnscope.settings.base import (
    ComputeSettings,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrecisionName,
    ReadSettings,
    Settings,
    UnitInterval,
)

GradientKind = Literal["loss", "content"]
_GROUP_OPTIONS = ("ignore_style", "balance_groups", "remove_groups", "remove_pairs", "sum_by")
_RERANK_CONFLICTS = (*_GROUP_OPTIONS, "modules", "explain")


@dataclass(frozen=True, kw_only=True)
class IndexSettings(ComputeSettings, ReadSettings):
    projection_dim: Annotated[int, Gt(0), Le(512)] = 32
    """Each layer's gradient is stored as a P x P sketch. Accuracy and index size grow with P."""
    precision: PrecisionName = "auto"
    """`auto` selects the fastest dtype whose gradients have a cosine >= 0.999 with fp32."""
    modules: tuple[str, ...] = ()
    """Only layers whose name contains one of these patterns, such as mlp or 'layers.[0-3].'"""
    exclude_modules: tuple[str, ...] = ()
    """Exclude layers whose name contains one of these patterns."""
    seed: NonNegativeInt = 0
    """Seed for the random projection."""
    gradient: GradientKind = "loss"
    """`content` weights all tokens equally, to match a row's content and not its loss."""
    bits: Literal[8, 16] = 16
    """Bits per stored value. 8 halves the index size, with little effect on rankings."""
    append: bool = False
    """Add the rows of another file to an existing index."""


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    top: PositiveInt = 10
    """Matches per query."""
    rerank: PositiveInt | None = None
    """Re-score each query's top N rows with exact EK-FAC, whose factors are cached in the index."""
    approximate: bool = False
    """Scan one bit per value with FAISS, then score the top few hundred rows exactly."""
    harmful: bool = False
    """List the rows that most raise the query's loss, instead of those that most lower it."""
    score: Literal["cosine", "dot", "bm25"] = "cosine"
    """`dot` estimates the size of a row's effect. `bm25` is a text-search baseline."""
    combine: Literal["each", "mean", "max"] = "each"
    """Rank rows for each query, or once by their mean or largest score over all queries."""
    sum_by: str | None = None
    """Sum the gradients of queries that share this column's value, such as paraphrases."""
    explain: bool = False
    """Decompose each match's score by token, module and attention head."""
    modules: tuple[str, ...] = ()
    """Score only layers whose name contains one of these patterns."""
    ignore_style: str | None = None
    """Match content across the styles that this column names.
    Short for --gradient content --balance-groups COLUMN."""
    gradient: GradientKind | None = None
    """`content` searches a second set of sketches, built once inside the index."""
    balance_groups: str | None = None
    """Standardize each query's scores within the groups that this column names."""
    rollout_baseline: bool = True
    """Score a GRPO rollout relative to the other rollouts of its prompt."""
    remove_groups: str | None = None
    """Remove the directions between the mean gradients of this column's groups."""
    remove_pairs: str | None = None
    """File of rows, two or more for each value of `pair`, that differ only in what to ignore."""
    pair_components: PositiveInt = 32
    """Principal directions of the pairs' differences to remove from each layer."""
    precondition: Literal["rows", "queries", "mix", "none"] = "rows"
    """The gradients whose second moment is the preconditioner."""
    precondition_queries: str | None = None
    """File of queries to fit that second moment on. The default is the queries being searched."""
    query_share: UnitInterval = 0.5
    """The queries' weight in a mix."""
    sides: Literal["both", "query"] = "both"
    """Transform both rows and queries, or only queries."""
    damping: PositiveFloat = 0.1
    """Added to the second moment, as a fraction of its mean eigenvalue."""
    moments: Literal["auto", "full", "factored"] = "auto"
    """A full matrix per layer, or a Kronecker basis. `auto` is full up to P = 16."""
    key_column: str | None = None
    """Measure recall and MRR: a row is relevant when it has its query's value in this column."""
    group_column: str | None = None
    """With --key-column, also measure leakage: an irrelevant top match from the query's group."""

    def describe_score(self) -> str:
        if self.rerank:
            return f"EK-FAC, on the index's top {self.rerank}"
        if self.score == "bm25":
            return "BM25"
        name = self.score if self.precondition == "none" else f"preconditioned {self.score}"
        if self.balance_groups:
            return f"{name}, standardized within each `{self.balance_groups}`"
        return name

    def check_combinations(self) -> None:
        """Raise for a combination in which an option would be ignored."""
        is_cosine = self.score == "cosine" and self.combine == "each" and not self.balance_groups
        if self.approximate and not is_cosine:
            raise LearnscopeError(
                "--approximate supports only per-query cosine scores. Remove --score, --combine, "
                "--rerank, --balance-groups and --ignore-style."
            )
        if self.rerank and self.rerank < self.top:
            raise LearnscopeError(f"--rerank {self.rerank} is less than --top {self.top}.")
        for name in _RERANK_CONFLICTS if self.rerank else ():
            if getattr(self, name):
                raise LearnscopeError(f"--rerank cannot be used with --{name.replace('_', '-')}.")
        if self.key_column and self.combine != "each":
            raise LearnscopeError("--key-column evaluates per-query rankings. Remove --combine.")
        if self.group_column and not self.key_column:
            raise LearnscopeError("--group-column measures leakage, which requires --key-column.")
        if self.precondition_queries and self.precondition in ("rows", "none"):
            raise LearnscopeError("--precondition-queries requires --precondition queries or mix.")
