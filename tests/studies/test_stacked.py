import copy
from functools import partial

import pytest
import torch
from torch.nn import functional as F

import tiny
from learnscope.studies.razor.losses import compute_cross_entropy, compute_grpo_losses
from learnscope.studies.razor.stacked import StackedRuns
from learnscope.train.schedule import TrainingSchedule


@pytest.mark.parametrize("rates", [[1e-2], [1e-4, 1e-3, 1e-2]])
def test_stacked_runs_match_separate_adamw_loops(rates):
    module, inputs, labels = tiny.build_mlp(), torch.randn(50, 20), torch.arange(50) % 3
    schedule = TrainingSchedule(50, 16, 3, 0, 1.0, "cosine", 0.1)
    batches = [schedule.get_batch(step) for step in range(schedule.step_count)]
    runs = StackedRuns(module, rates, schedule, torch.float32)
    for step, rows in enumerate(batches):
        runs.run_step(step, inputs[rows], partial(compute_cross_entropy, labels=labels[rows]))
    for run_index, rate in enumerate(rates):
        expected_module = copy.deepcopy(module)
        optimizer = torch.optim.AdamW(expected_module.parameters(), weight_decay=0)
        for step, rows in enumerate(batches):
            optimizer.param_groups[0]["lr"] = rate * schedule.get_learning_rate(step)
            optimizer.zero_grad()
            F.cross_entropy(expected_module(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        modules = module, runs.build_checkpoint(run_index), expected_module
        for initial, actual, expected in zip(*(m.parameters() for m in modules), strict=True):
            tiny.assert_close(actual - initial, expected - initial, 1e-3)


def test_grpo_follows_policy_gradient_and_ignores_constant_rewards():
    torch.manual_seed(0)
    logits, rewards = torch.randn(4, requires_grad=True), torch.tensor([1.0, 0, 1, 0])

    def compute_gradient(class_rewards):
        losses = compute_grpo_losses(logits.expand(20_000, 4), class_rewards, torch.rand(20_000, 8))
        return torch.autograd.grad(losses.mean(), logits)[0]

    (expected,) = torch.autograd.grad(-logits.softmax(0) @ rewards, logits)
    assert F.cosine_similarity(compute_gradient(rewards), expected, dim=0) > 0.999
    assert not compute_gradient(torch.ones(4)).any()
