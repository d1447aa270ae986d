"""Options for training the calculator model."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import MultipleOf

from learnscope.settings.base import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Settings,
    UnitInterval,
)

Format = Literal["answer", "steps", "calculator", "symbolic", "tree", "pointer-tree"]


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    format: Format = "pointer-tree"
    """The solution format. The default is the tree of steps with a copy head."""
    budget: PositiveFloat = 10.0
    """Millions of characters to train on, prompts included."""
    seed: NonNegativeInt = 0
    """Seed for the initial weights and the questions."""
    width: Annotated[PositiveInt, MultipleOf(4)] = 96
    """The hidden size."""
    layers: PositiveInt = 4
    """The number of transformer layers."""
    convolution: bool = True
    """Add a causal convolution of kernel size 4 before each attention layer."""
    tally: bool = True
    """Add cumulative sums in parallel with each attention layer, for counting."""
    opening: bool = True
    """Input the first character, and its learned similarity to the second, at every position."""
    bag_drills: bool = True
    """In the tree formats, also train on splitting the bag into its first letter and the rest."""
    everyday_share: UnitInterval = 0.6
    """Fraction of the questions in everyday wording. The others use DeepMind's templates."""
    device: str | None = None
    """The default is a GPU if there is one."""
