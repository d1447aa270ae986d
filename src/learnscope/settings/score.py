"""Options for exact scores, for validating them by retraining, and for selecting rows by them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, Lt

from learnscope.settings.base import (
    ComputeSettings,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrecisionName,
    ReadSettings,
    Settings,
)

Method = Literal["ekfac", "ekfac-cg", "unrolled", "tracin", "trak", "dot", "cosine", "bm25"]
Fraction = Annotated[float, Gt(0), Lt(1)]


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(ComputeSettings, ReadSettings):
    method: Method = "ekfac"
    """`ekfac-cg` is slower and more accurate. `unrolled` is most accurate, on a smooth run."""
    damping: PositiveFloat | None = None
    """Added to the curvature, as a multiple of its mean eigenvalue.
    The default is 0.1, or 1 to 20 for `ekfac-cg`."""
    steps: PositiveInt = 10
    """Conjugate gradient iterations. Each is a pass over the rows for each query."""
    fit_tokens: PositiveInt = 500_000
    """The approximate token limit for fitting EK-FAC. A row of tensors counts as 8 tokens."""
    factors: str | None = None
    """An earlier --out directory whose EK-FAC factors to reuse."""
    run: str | None = None
    """The `finetune` directory for `unrolled` and `tracin`, if it is not --model."""
    projection_dim: Annotated[int, Gt(0), Le(128)] = 64
    """`trak` projects each gradient to `projection_dim` squared dimensions."""
    modules: tuple[str, ...] = ()
    """Only layers whose name contains one of these patterns."""
    exclude_modules: tuple[str, ...] = ()
    """Exclude layers whose name contains one of these patterns."""
    precision: PrecisionName = "auto"
    """`auto` selects the fastest dtype whose gradients have a cosine >= 0.999 with fp32."""
    memory: PositiveFloat | None = None
    """Gigabytes for the queries' gradients; those that fit are scored in one pass over the rows.
    The default is 4, or a third of the GPU's memory."""
    seed: NonNegativeInt = 0
    """Seed for the sampled Fisher and TRAK's projection."""
    top: PositiveInt = 5
    """Rows to list for each query."""


@dataclass(frozen=True, kw_only=True)
class ValidateSettings(Settings):
    retrains: Annotated[int, Ge(3)] = 50
    """Retrains on random subsets of the rows, for the linear datamodeling score."""
    leave_out: Fraction = 0.1
    """The fraction of rows that each subset omits."""
    remove: tuple[Fraction, ...] = (0.01, 0.05)
    """Fractions of the rows to remove from the top of a query's ranking, and at random."""
    removal_queries: NonNegativeInt = 5
    """Queries to apply --remove to. Each requires one retrain per fraction and method."""
    seed: NonNegativeInt = 0
    """Seed for the subsets."""
    device: str | None = None
    """The device to train on. The default is a GPU if there is one."""


@dataclass(frozen=True, kw_only=True)
class SelectSettings(Settings):
    top: PositiveInt | None = None
    """The number of rows to select."""
    share: Fraction | None = None
    """The fraction of rows to select, instead of --top."""
    harmful: bool = False
    """Select the rows that most raise the queries' loss, instead of those that most lower it."""
    query: tuple[NonNegativeInt, ...] = ()
    """Rank by these queries only."""
    combine: Literal["mean", "max"] = "mean"
    """Rank a row by its mean score over the queries, or by its maximum."""
    text_column: str | None = None
    """For a .npy file and a table with no standard column: any name in the table's header."""
    drop: bool = False
    """Write every row except the selected ones."""
