"""The oLMpics training protocol, vectorized over seeds."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.train.schedule import TrainingSchedule, apply_gradients

_BATCH_SIZE, _WARMUP, _WEIGHT_DECAY, _BETAS = 16, 0.06, 0.1, (0.9, 0.98)
Scorer = Callable[[Tensor], Tensor]
"""Maps `[seeds, batch]` item indices to `[seeds, batch, choices]` scores."""


@dataclass(frozen=True)
class HeadTrainingSpec:
    """Field names and order are hashed into cache keys, so they must not change."""

    size: int
    seeds: tuple[int, ...]
    epochs: int
    lr: float

    def sample_items(self, item_count: int, seed: int) -> tuple[TrainingSchedule, np.ndarray]:
        """Return a seed's schedule, and the item index of each row. The sizes are nested."""
        schedule = TrainingSchedule(
            self.size, _BATCH_SIZE, self.epochs, seed, self.lr, "linear", _WARMUP
        )
        return schedule, np.random.RandomState(seed).permutation(item_count)[: self.size]


def train_heads(
    module: nn.Module, scorer: Scorer, answers: Tensor, usable: Tensor, spec: HeadTrainingSpec
) -> None:
    """Train `module`, which holds one head for each seed, on the item indices in `usable`."""
    runs = [spec.sample_items(len(usable), seed) for seed in spec.seeds]
    schedule, optimizer = runs[0][0], _build_optimizer(module)
    with torch.enable_grad():
        for step in range(schedule.step_count):
            batch = usable[np.stack([indices[order.get_batch(step)] for order, indices in runs])]
            scores = scorer(batch).flatten(0, 1)
            loss = F.cross_entropy(scores, answers[batch].flatten().to(scores.device))
            (loss * len(runs)).backward()  # each seed gets the gradient of its own mean loss
            apply_gradients(optimizer, schedule.get_learning_rate(step))


def _build_optimizer(module: nn.Module) -> torch.optim.AdamW:
    groups: list[dict] = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    for name, parameter in module.named_parameters():
        is_matrix = name.endswith("weight") and "norm" not in name.lower()
        groups[0 if is_matrix else 1]["params"].append(parameter)
    return torch.optim.AdamW(groups, betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True)
