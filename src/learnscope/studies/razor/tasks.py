"""ParityMNIST (new) and Fashion-MNIST (old), one network for both, and its pretraining."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.studies.razor.losses import compute_cross_entropy, sample_classes
from learnscope.studies.razor.mnist import load_images
from learnscope.studies.razor.stacked import StackedRuns
from learnscope.train.schedule import TrainingSchedule, fork_seeded_rng

TASKS = ("new", "old")
BATCH_SIZE, WARMUP = 64, 0.1
_PRETRAINING_IMAGE_COUNT = 500


@cache
def load_task_data(task: str, train: bool) -> tuple[Tensor, Tensor]:
    """Return pixels followed by the task's sign, and a `[images, 10]` mask of correct classes."""
    images, labels = load_images("mnist" if task == "new" else "fashion-mnist", train)
    differences = torch.arange(10) - labels[:, None]
    is_correct = differences % 2 == 0 if task == "new" else differences == 0
    return F.pad(images, (0, 1), value=1.0 if task == "new" else -1.0), is_correct


def build_network() -> nn.Sequential:
    layers = nn.Linear(785, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers)


class LabelSetTask:
    """The `Task` for rows that consist of inputs and a mask of correct classes."""

    def logits(self, model: nn.Module, batch: Any) -> Tensor:
        return model(batch[0])

    def loss(self, logits: Tensor, batch: Any) -> Tensor:
        return logits.logsumexp(1) - logits.masked_fill(~batch[1], -torch.inf).logsumexp(1)


def pretrain_network(seed: int, epochs: int, lr: float = 1e-3) -> nn.Module:
    """Train on a few images of both tasks, sampling one of the correct labels at each step."""
    with fork_seeded_rng(seed):
        module, subsets = build_network(), []
        for task in TASKS:
            inputs, is_correct = load_task_data(task, train=True)
            indices = torch.randperm(len(inputs))[:_PRETRAINING_IMAGE_COUNT]
            subsets.append((inputs[indices], is_correct[indices].float()))
        inputs, is_correct = map(torch.cat, zip(*subsets, strict=True))
        schedule = TrainingSchedule(len(inputs), BATCH_SIZE, epochs, seed, lr, "cosine", WARMUP)
        runs = StackedRuns(module, [lr], schedule, torch.float32)
        for step in range(schedule.step_count):
            rows = schedule.get_batch(step)
            labels = sample_classes(is_correct[rows], torch.rand(len(rows), 1))[:, 0]
            runs.run_step(step, inputs[rows], partial(compute_cross_entropy, labels=labels))
    return runs.build_checkpoint(0)
