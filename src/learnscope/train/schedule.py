"""Each step's batch and learning rate, as pure functions of the settings, so runs can replay."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import lru_cache

import numpy as np
import torch

from learnscope.settings.train import FinetuneSettings, Schedule

BETAS = (0.9, 0.999)


@dataclass(frozen=True)
class TrainingSchedule:
    row_count: int
    batch_size: int
    epochs: int
    seed: int
    lr: float
    schedule: Schedule
    warmup: float
    betas: tuple[float, float] = BETAS

    @staticmethod
    def from_settings(settings: FinetuneSettings, row_count: int) -> "TrainingSchedule":
        names = (field.name for field in fields(TrainingSchedule)[1:-1])
        return TrainingSchedule(row_count, *(getattr(settings, name) for name in names))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.row_count / self.batch_size)

    @property
    def step_count(self) -> int:
        return self.steps_per_epoch * self.epochs

    def get_batch(self, step: int) -> np.ndarray:
        """Return the indices of the rows that `step` trains on."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        start = batch_index * self.batch_size
        return self.get_epoch_order(epoch)[start : start + self.batch_size]

    def get_epoch_order(self, epoch: int) -> np.ndarray:
        return _shuffle_rows(self.row_count, self.seed, epoch)

    def get_learning_rate(self, step: int) -> float:
        warmup_steps = round(self.warmup * self.step_count)
        if step < warmup_steps:
            return self.lr * (step + 1) / warmup_steps
        progress = (step - warmup_steps) / (self.step_count - warmup_steps)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return self.lr * {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[self.schedule]


@lru_cache(maxsize=16)
def _shuffle_rows(row_count: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy freezes RandomState's stream, so a stored run replays under later versions.
    return np.random.RandomState([seed % 2**32, epoch]).permutation(row_count)


@contextmanager
def fork_seeded_rng(*keys: int) -> Iterator[None]:
    """Seed torch for this block, and restore the caller's random state afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))
        yield


def apply_gradients(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    """Update the parameters from their `.grad`, and clear it."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
    optimizer.zero_grad()
