"""Options for an audit."""

from dataclasses import dataclass

from learnscope.settings.base import (
    ComputeSettings,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ReadSettings,
)


@dataclass(frozen=True, kw_only=True)
class AuditSettings(ComputeSettings, ReadSettings):
    top: PositiveInt = 10
    """The number of largest regressions on --keep to list."""
    seed: NonNegativeInt = 0
    """Seed for the sampled keep set, and for the rows that --verify removes at random."""
    verify: bool = False
    """Retrain without the suspects, and without the same number of random rows."""
    run: str | None = None
    """The `finetune` or Trainer directory whose training --verify repeats, if it is not TUNED."""
    epochs: PositiveInt | None = None
    """For --verify on a model without recorded settings: the number of epochs."""
    lr: PositiveFloat | None = None
    """As for --epochs: the peak learning rate."""
    batch_size: PositiveInt | None = None
    """As for --epochs: rows per step."""
    lora_rank: PositiveInt | None = None
    """As for --epochs: the LoRA rank. The default is that of TUNED, if it is an adapter."""
