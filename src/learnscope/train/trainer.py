"""One optimizer step: the same weights, optimizer state and step index give the same result."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_with_shared_weights
from learnscope.models.base import ModelWrapper
from learnscope.models.divergence import compute_segment_kl
from learnscope.models.patching import ModuleMode
from learnscope.models.precision import Precision, choose_precision
from learnscope.models.session import Kernels, ModelSession, open_session
from learnscope.objectives.base import compute_row_losses
from learnscope.settings.train import FinetuneSettings
from learnscope.train.schedule import TrainingSchedule, apply_gradients, fork_seeded_rng

TrainerState = dict[str, Tensor]
"""The trained weights and the optimizer's state, each under `kind/parameter name`."""
_PRECISION_CHECK_ROW_COUNT = 4
_PRECISION_CHECK_VALUES = 1 << 12  # compared per parameter, which bounds the check's memory


class Trainer:
    """Trains `model` in place on usable `examples`, each with its weight."""

    def __init__(
        self,
        model: ModelWrapper,
        examples: Sequence[Example],
        weights: np.ndarray,
        settings: FinetuneSettings,
        replay_examples: Sequence[Example] = (),
        schedule: TrainingSchedule | None = None,
    ) -> None:
        self.model, self.examples, self.weights, self.settings = model, examples, weights, settings
        self.replay_examples, self.kl_anchor = replay_examples, None
        if settings.kl_penalty:
            initial_module = clone_with_shared_weights(model.module, copy_trainable=True)
            self.kl_anchor = model.with_module(initial_module)
        self.schedule = schedule or TrainingSchedule.from_settings(settings, len(examples))
        self.batcher = model.build_batcher(settings.batch_tokens)
        self.parameters = {n: p for n, p in model.module.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise LearnscopeError("Every parameter is frozen. Set requires_grad on some.")
        groups: list[dict] = [
            {"params": [p for p in self.parameters.values() if p.ndim > 1]},
            {"params": [p for p in self.parameters.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups,
            betas=self.schedule.betas,
            eps=settings.adam_eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def open_session(
        self, precision: Precision, kernels: Kernels = "fast"
    ) -> AbstractContextManager[ModelSession]:
        mode: ModuleMode = "train" if self.settings.dropout else "train_without_dropout"
        return open_session(
            self.model, precision, gradients="parameters", kernels=kernels, mode=mode
        )

    def choose_precision(self) -> Precision:
        def compute_gradient(session: ModelSession, batch: Batch) -> Tensor:
            loss = compute_row_losses(session.forward(batch), batch).sum()
            gradients = torch.autograd.grad(
                loss, [*self.parameters.values()], materialize_grads=True
            )
            strides = ((g, max(1, g.numel() // _PRECISION_CHECK_VALUES) | 1) for g in gradients)
            return torch.cat([g.flatten()[::stride] * stride**0.5 for g, stride in strides])

        def compute_gradients(precision: Precision, sample: list[Example]) -> Tensor:
            with open_session(self.model, precision, gradients="parameters") as session:
                return torch.stack([compute_gradient(session, Batch([row])) for row in sample])

        rows = [self.examples[i] for i in self.schedule.get_batch(0)[:_PRECISION_CHECK_ROW_COUNT]]
        return choose_precision(self.settings.precision, compute_gradients, rows, self.model.device)

    def train(self, precision: Precision, steps: Iterable[int]) -> Iterator[float]:
        """Take each of `steps`, and yield its batch's mean loss from before the update."""
        with self.open_session(precision) as session:
            for step in steps:
                loss, gradients = self.compute_gradients(session.with_current_weights(), step)
                for parameter, gradient in zip(self.parameters.values(), gradients, strict=True):
                    parameter.grad = gradient
                max_norm = self.settings.max_grad_norm or math.inf
                norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), max_norm)
                if not norm.isfinite():
                    raise LearnscopeError(
                        f"Training diverged at step {step}. Try a lower --lr, with a new --out."
                    )
                apply_gradients(self.optimizer, self.schedule.get_learning_rate(step))
                yield loss

    def get_step_rows(self, step: int) -> tuple[list[Example], np.ndarray]:
        """Return a step's rows, and the coefficient of each one's loss."""
        indices = self.schedule.get_batch(step)
        examples, weights = [self.examples[index] for index in indices], self.weights[indices]
        if self.replay_examples:
            count = math.ceil(self.settings.replay_share * self.settings.batch_size)
            schedule = replace(self.schedule, row_count=len(self.replay_examples), batch_size=count)
            examples += [self.replay_examples[index] for index in schedule.get_batch(step)]
            weights = np.pad(weights, (0, len(examples) - len(weights)), constant_values=1)
        # The divisor ignores the weights, so the loss is linear in each of them.
        return examples, weights / sum(example.target_count for example in examples)

    def compute_losses(self, session: ModelSession, batch: Batch) -> Tensor:
        """Return each row's loss, with its KL penalty."""
        outputs = session.forward(batch)
        losses = compute_row_losses(outputs, batch)
        if self.kl_anchor is None:
            return losses
        with open_session(self.kl_anchor, session.precision) as anchor_session:
            anchor_outputs = anchor_session.forward(batch)
        kl = compute_segment_kl(anchor_outputs, outputs) * batch.get_segment_weights(losses)
        return losses + self.settings.kl_penalty * batch.layout.sum_by_row(kl)

    def compute_gradients(self, session: ModelSession, step: int) -> tuple[float, list[Tensor]]:
        """Return a step's loss, and its gradient before clipping."""
        examples, coefficients = self.get_step_rows(step)
        examples = [examples[index] for index in np.flatnonzero(coefficients)]
        coefficients, parameters = coefficients[coefficients != 0], list(self.parameters.values())

        def differentiate(batch: Batch) -> tuple[Tensor, Sequence[Tensor | None]]:
            # Not `backward`: a pass that runs out of memory must leave no gradient behind.
            losses = self.compute_losses(session, batch)
            loss = losses @ losses.new_tensor(coefficients[list(batch.example_indices)])
            return loss.detach(), torch.autograd.grad(loss, parameters, allow_unused=True)

        total_loss, totals = 0.0, {}
        with fork_seeded_rng(self.settings.seed, step):
            for _, (loss, gradients) in self.batcher.map(differentiate, examples):
                total_loss += float(loss)
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    if gradient is not None and parameter not in totals:
                        totals[parameter] = _match_strides(parameter, gradient)
                    elif gradient is not None:
                        totals[parameter] += gradient
        # The moments must decay even if every row has weight zero.
        return total_loss, [totals[p] if p in totals else torch.zeros_like(p) for p in parameters]

    def export_optimizer_state(self) -> TrainerState:
        return {
            f"{kind}/{name}": value.contiguous()
            for name, parameter in self.parameters.items()
            for kind, value in self.optimizer.state[parameter].items()
        }

    def copy_state(self) -> TrainerState:
        weights = {f"weight/{name}": parameter for name, parameter in self.parameters.items()}
        return {k: v.detach().clone() for k, v in (weights | self.export_optimizer_state()).items()}

    def load_state(self, state: TrainerState) -> None:
        self.optimizer.state.clear()
        for key, value in state.items():
            kind, name = key.split("/", 1)
            parameter = self.parameters[name]
            if kind == "weight":
                parameter.detach().copy_(value)
            else:
                value = value.to(parameter.device, copy=True)
                value = value if kind == "step" else _match_strides(parameter, value)
                self.optimizer.state[parameter][kind] = value


def _match_strides(parameter: Tensor, values: Tensor) -> Tensor:
    """The fused optimizer needs gradients and moments with the parameter's strides."""
    is_matching = values.stride() == parameter.stride()
    return values if is_matching else torch.empty_like(parameter).copy_(values)
