"""Options for probing."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import MinLen

from learnscope.settings.base import ComputeSettings, PositiveFloat, PositiveInt, Seeds, Settings

Method = Literal["mlp", "linear", "qa", "qa-full"]
Control = Literal["no-language", "no-language-tested", "perturbed", "random-encoder"]
PAPER_SIZES = (62, 125, 250, 500, 1000, 2000, 4000)


@dataclass(frozen=True, kw_only=True)
class CurveSettings(Settings):
    methods: tuple[Method, ...] | None = None
    """What to train: the language-model head (mlp) or its last layer (linear), or a scorer of
    question and choice on a frozen (qa) or trainable (qa-full) encoder.
    The default is mlp and linear, or qa for questions without a mask."""
    sizes: Annotated[tuple[PositiveInt, ...], MinLen(1)] = PAPER_SIZES
    """Training-set sizes of a learning curve."""
    seeds: Seeds = (0, 1, 2, 3, 4, 5)
    """Each seed samples different training items."""
    epochs: PositiveInt = 4
    """Epochs over each training set."""
    lr: PositiveFloat | None = None
    """The default is 5e-5 for mlp, 1e-3 for linear and qa, and 1e-5 for qa-full."""
    controls: tuple[Control, ...] | None = None
    """Control curves for the first method. The default is all that --arguments and
    --keywords allow; random-encoder must be listed explicitly."""


@dataclass(frozen=True, kw_only=True)
class ProbeSettings(ComputeSettings, CurveSettings):
    normalise: Literal["sum", "mean"] = "sum"
    """A choice's score is the sum of its tokens' log-probabilities, or their mean."""
    arguments: str | None = None
    """A regular expression that matches the arguments of a question, such as '[0-9]+'.
    An `arguments` column can list them instead."""
    keywords: tuple[str, ...] = ()
    """The words that state the task. The perturbed control replaces them with nonce words."""
    wordings: tuple[str, ...] = ()
    """Other question templates, with {0}, {1} ... for the arguments and [MASK] for the choice."""
    question_column: str | None = None
    """Column to read as `question`."""
    choice_columns: tuple[str, ...] = ()
    """Columns that contain one choice each."""
    answer_column: str | None = None
    """Column to read as `answer`."""
    answer_format: Literal["auto", "text", "letter", "index", "one-based"] = "auto"
    """How an answer identifies its choice. `auto` selects the format that parses the most rows."""
