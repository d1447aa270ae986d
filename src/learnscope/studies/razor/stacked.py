"""Trains many copies of a small model at once, each at its own learning rate.

Run r's weights are `initial + rates[r] * offsets[r]`. Adam's step is proportional to the learning
rate, so one fused update of all the offsets equals a separate update of each run.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.optim.adam import adam

from learnscope.train.schedule import TrainingSchedule


class StackedRuns:
    """AdamW without weight decay. `schedule` is rescaled to peak at each of the `rates`."""

    def __init__(
        self, module: nn.Module, rates: list[float], schedule: TrainingSchedule, dtype: torch.dtype
    ) -> None:
        self.module, self.schedule, self.dtype = copy.deepcopy(module).eval(), schedule, dtype
        self.initial = {name: value.detach() for name, value in self.module.named_parameters()}
        self.offsets = [w.new_zeros(len(rates), *w.shape) for w in self.initial.values()]
        self.rates = [o.new_tensor(rates).view(-1, *[1] * (o.ndim - 1)) for o in self.offsets]
        self.weights = [torch.empty_like(o, dtype=dtype, requires_grad=True) for o in self.offsets]
        self.gradients = [torch.zeros_like(offset) for offset in self.offsets]
        self.first_moments = [torch.zeros_like(offset) for offset in self.offsets]
        self.second_moments = [torch.zeros_like(offset) for offset in self.offsets]
        self.steps = [offset.new_zeros(()) for offset in self.offsets]
        self._update_weights()

    def run_step(self, step: int, inputs: Tensor, loss_fn: Callable[[Tensor], Tensor]) -> None:
        """Update every run. `loss_fn` maps `[runs, rows, classes]` logits to `[runs, rows]`."""
        loss = loss_fn(self._forward(inputs.to(self.dtype)).float()).mean(1).sum()
        torch._foreach_copy_(self.gradients, torch.autograd.grad(loss, self.weights))
        adam(
            self.offsets, self.gradients, self.first_moments, self.second_moments, [], self.steps,
            fused=True, amsgrad=False, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0,
            lr=self.schedule.get_learning_rate(step) / self.schedule.lr, maximize=False,
        )  # fmt: skip
        self._update_weights()

    def build_checkpoint(self, run_index: int) -> nn.Module:
        """Return one run's current model, in full precision."""
        module = copy.deepcopy(self.module).requires_grad_(False)
        for weight, offset, rate in zip(module.parameters(), self.offsets, self.rates, strict=True):
            weight.addcmul_(offset[run_index], rate[run_index])
        return module

    def _forward(self, inputs: Tensor) -> Tensor:
        weights = dict(zip(self.initial, self.weights, strict=True))
        if len(self.offsets[0]) == 1:  # avoids the overhead of vmap
            weights = {name: weight.squeeze(0) for name, weight in weights.items()}
            return functional_call(self.module, weights, inputs)[None]
        return vmap(lambda run_weights: functional_call(self.module, run_weights, inputs))(weights)

    @torch.no_grad()
    def _update_weights(self) -> None:
        state = self.weights, self.initial.values(), self.offsets, self.rates, self.gradients
        for weight, initial, offset, rate, buffer in zip(*state, strict=True):
            weight.copy_(torch.addcmul(initial, offset, rate, out=buffer))
