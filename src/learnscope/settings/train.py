"""Options for fine-tuning."""

from dataclasses import dataclass
from typing import Literal

from learnscope.settings.base import (
    ComputeSettings,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrecisionName,
    ReadSettings,
    UnitInterval,
)

Schedule = Literal["cosine", "linear", "constant"]


@dataclass(frozen=True, kw_only=True)
class FinetuneSettings(ComputeSettings, ReadSettings):
    epochs: PositiveInt = 3
    """Passes over the data."""
    lr: PositiveFloat = 5e-5
    """Peak learning rate of AdamW."""
    seed: NonNegativeInt = 0
    """Seeds the data order, dropout and any new weights."""
    batch_size: PositiveInt = 16
    """Rows per optimizer step."""
    schedule: Schedule = "cosine"
    """How the learning rate decays after the warmup."""
    warmup: UnitInterval = 0.05
    """Fraction of the steps over which the learning rate increases linearly."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay, on matrices only."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon. 1e-3 to 1e-1 makes a run smooth, for `score --method unrolled`."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Clip each step's gradient to this norm."""
    dropout: bool = False
    """Train with the model's dropout on."""
    lora_rank: PositiveInt | None = None
    """Train a LoRA adapter of this rank on every linear layer, instead of all weights."""
    labels: tuple[str, ...] = ()
    """Class names. Puts a new classification head on the model."""
    kl_penalty: NonNegativeFloat = 0.0
    """Adds this times KL(base || tuned), over each step's scored tokens, to the loss."""
    replay: str | None = None
    """Rehearsal rows that limit forgetting. Some are added to every step's batch."""
    replay_share: PositiveFloat = 0.25
    """Replay rows per step, as a fraction of --batch-size."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. The default is whole epochs, giving at most ten."""
    precision: PrecisionName = "auto"
    """Precision of the matrix products. Weights and moments stay in fp32."""
