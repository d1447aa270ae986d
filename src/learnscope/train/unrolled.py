"""Differentiates queries' losses through a whole run, with respect to the rows' weights.

This is MAGIC (Ilyas and Engstrom, 2025). The run is replayed in fp32 and traversed backwards.
States that do not fit in memory are recomputed from a midpoint, so about log2(steps) are held.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.precision import FP32
from learnscope.models.session import open_session
from learnscope.objectives.base import compute_row_losses
from learnscope.progress import log, show_progress
from learnscope.train.schedule import BETAS, fork_seeded_rng
from learnscope.train.spec import TrainingSpec
from learnscope.train.trainer import Trainer, TrainerState

COPIES_PER_QUERY = 5
"""How many tensors of the size of the trained weights are held for each query."""
MIN_SMOOTHNESS = 0.8
_REMOVED_FRACTION, _MIN_FINITE_DIFFERENCE_STEP = 0.02, 0.02
_MAX_RELATIVE_ERROR = 0.1
_compute_gradients = partial(torch.autograd.grad, materialize_grads=True)
_ADVICE = (
    "Train again with a larger --adam-eps (try 1e-3 to 1e-1) and a larger --batch-size, or a lower "
    "--lr; smooth activations such as GELU help too. Or use --method ekfac-cg."
)


def check_smoothness(spec: TrainingSpec, tuned: ModelWrapper) -> float:
    """Return how well the run's derivative predicts the removal of rows, or raise if poorly."""
    if any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in tuned.module.modules()):
        raise LearnscopeError(
            "`unrolled` does not differentiate batch norm's running statistics. "
            "Use layer or group norm, or --method ekfac-cg."
        )
    rows = np.random.default_rng(0).permutation(spec.trained_rows)
    rows = rows[: 1 + int(_REMOVED_FRACTION * len(rows))]
    trainer = spec.build_trainer(spec.initial_model)

    def get_weights(model: ModelWrapper) -> Tensor:
        return _flatten(model.module.get_parameter(name).detach() for name in trainer.parameters)

    def retrain(removed_fraction: float) -> Tensor:
        return get_weights(spec.retrain(rows.tolist(), removed_fraction, FP32))

    final = retrain(0)
    change = (retrain(1) - final).double()
    # If the weights move little, a small step would be lost in their rounding.
    rounding = torch.finfo(final.dtype).eps * float(final.norm()) * trainer.schedule.step_count**0.5
    step = max(_MIN_FINITE_DIFFERENCE_STEP, 3 * rounding / max(float(change.norm()), 3 * rounding))
    slope = (retrain(step) - final).double() / step
    squared_error = (slope - change).square().sum()
    smoothness = 1 - float(squared_error / (slope @ slope + change @ change + 1e-300))
    if not smoothness >= MIN_SMOOTHNESS:
        raise LearnscopeError(
            f"This run is not smooth enough to differentiate: its smoothness is {smoothness:.2f}, "
            f"and the minimum is {MIN_SMOOTHNESS}. {_ADVICE}"
        )
    update_norm = (get_weights(spec.initial_model) - final).norm()
    error = float((get_weights(tuned) - final).norm() / update_norm)
    if not error <= _MAX_RELATIVE_ERROR:
        raise LearnscopeError(
            f"The fp32 replay does not reproduce --model: the relative parameter error is "
            f"{error:.2f}, and the maximum is {_MAX_RELATIVE_ERROR}. Pass the run's own model, or "
            "train again with --precision fp32."
        )
    log.info("The run's smoothness is %.3f.", smoothness)
    return smoothness


def compute_unrolled_scores(
    spec: TrainingSpec, queries: Sequence[Example], memory_budget_bytes: int
) -> Tensor:
    """Return `[queries, rows]`: the first-order increase of each loss if a row were removed."""
    trainer = spec.build_trainer(spec.copy_initial_model())
    step_count = trainer.schedule.step_count
    state_bytes = 3 * sum(parameter.nbytes for parameter in trainer.parameters.values())
    max_states = max(2, memory_budget_bytes // state_bytes)
    states = _iterate_states_backwards(trainer, trainer.copy_state(), 0, step_count + 1, max_states)
    trainer.load_state(next(states))
    adjoint = _Adjoint.from_queries(trainer, queries)
    scores = torch.zeros(len(queries), len(spec.examples), dtype=torch.float64)
    steps = show_progress(range(step_count)[::-1], "Unrolling")
    for step, state in zip(steps, states, strict=True):
        trainer.load_state(state)
        rows, derivatives = adjoint.reverse_step(trainer, step)
        scores[:, rows] -= derivatives
    if not scores.isfinite().all():
        raise LearnscopeError(f"The derivative of this run overflows. {_ADVICE}")
    return scores


def _iterate_states_backwards(
    trainer: Trainer, first_state: TrainerState, start: int, stop: int, max_states: int
) -> Iterator[TrainerState]:
    """Yield the states before steps `stop - 1` down to `start`, given the one before `start`."""
    trainer.load_state(first_state)
    if stop - start <= max_states:
        states = [trainer.copy_state() for _ in trainer.train(FP32, range(start, stop - 1))]
        while states:
            yield states.pop()
        yield first_state
        return
    middle = (start + stop) // 2
    list(trainer.train(FP32, range(start, middle)))
    yield from _iterate_states_backwards(trainer, trainer.copy_state(), middle, stop, max_states)
    yield from _iterate_states_backwards(trainer, first_state, start, middle, max_states)


@dataclass
class _Adjoint:
    """`[queries, parameters]` derivatives of the final losses with respect to AdamW's state."""

    weights: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor

    @staticmethod
    def from_queries(trainer: Trainer, queries: Sequence[Example]) -> "_Adjoint":
        parameters = list(trainer.parameters.values())
        weights = parameters[0].new_zeros(len(queries), sum(p.numel() for p in parameters))
        with open_session(trainer.model, gradients="parameters") as session:
            for total, query in zip(weights, queries, strict=True):
                for batch in (Batch([term]) for term in query.split_terms()):
                    loss = compute_row_losses(session.forward(batch), batch).sum()
                    total += _flatten(_compute_gradients(loss, parameters))
        return _Adjoint(weights, torch.zeros_like(weights), torch.zeros_like(weights))

    def reverse_step(self, trainer: Trainer, step: int) -> tuple[list[int], Tensor]:
        """Return the step's rows, and the derivatives with respect to their log-weights."""
        with trainer.open_session(FP32) as session:
            gradient = _flatten(trainer.compute_gradients(session, step)[1])
        cotangents = self._reverse_optimizer(trainer, step, gradient)
        examples, coefficients = trainer.get_step_rows(step)
        parameters, active = list(trainer.parameters.values()), np.flatnonzero(coefficients)
        derivatives = torch.zeros(len(cotangents), len(examples), dtype=torch.float64)

        def differentiate(batch: Batch) -> Tensor:
            scales = cotangents.new_ones(len(batch.rows), requires_grad=True)
            weights = scales * scales.new_tensor(coefficients[active[list(batch.example_indices)]])
            loss = trainer.compute_losses(session, batch) @ weights
            gradient = _flatten(_compute_gradients(loss, parameters, create_graph=True))
            vjps = (
                _compute_gradients(gradient, [*parameters, scales], c, True) for c in cotangents
            )
            return torch.stack([_flatten(vjp) for vjp in vjps])

        with (
            fork_seeded_rng(trainer.settings.seed, step),
            trainer.open_session(FP32, "twice_differentiable") as session,
        ):
            for batch, vjps in trainer.batcher.map(differentiate, [examples[i] for i in active]):
                self.weights += vjps[:, : len(gradient)]
                indices = torch.from_numpy(active[list(batch.example_indices)])
                derivatives.index_add_(1, indices, vjps[:, len(gradient) :].to(derivatives))
        row_count = len(trainer.schedule.get_batch(step))  # replay rows come after these
        return [example.row for example in examples[:row_count]], derivatives[:, :row_count]

    @torch.no_grad()
    def _reverse_optimizer(self, trainer: Trainer, step: int, gradient: Tensor) -> Tensor:
        """Move to the state before the update, and return the cotangents of `gradient`."""
        settings, parameters = trainer.settings, list(trainer.parameters.values())
        lr, (beta1, beta2) = trainer.schedule.get_learning_rate(step), BETAS
        norm = gradient.norm()
        clip_scale = ((settings.max_grad_norm or torch.inf) / (norm + 1e-6)).clamp(max=1)
        clipped = gradient * clip_scale
        exp_avg, exp_avg_sq = (
            _flatten(trainer.optimizer.state[p].get(kind, torch.zeros_like(p)) for p in parameters)
            for kind in ("exp_avg", "exp_avg_sq")
        )
        exp_avg = beta1 * exp_avg + (1 - beta1) * clipped
        step_size, correction = lr / (1 - beta1 ** (step + 1)), 1 - beta2 ** (step + 1)
        rms = ((beta2 * exp_avg_sq + (1 - beta2) * clipped**2) / correction).sqrt()
        denominator = rms + settings.adam_eps
        self.exp_avg.addcmul_(self.weights, -step_size / denominator)
        slope = step_size * (exp_avg / rms).where(rms > 0, 0) / (2 * correction * denominator**2)
        self.exp_avg_sq.addcmul_(self.weights, slope)
        cotangents = self.exp_avg * (1 - beta1)
        cotangents.addcmul_(self.exp_avg_sq, 2 * (1 - beta2) * clipped)
        if clip_scale < 1:
            cotangents.addr_(cotangents @ gradient, gradient / (norm * (norm + 1e-6)), alpha=-1)
            cotangents *= clip_scale
        self.exp_avg *= beta1
        self.exp_avg_sq *= beta2
        if settings.weight_decay:
            decays = (torch.full_like(p, settings.weight_decay * (p.ndim > 1)) for p in parameters)
            self.weights *= 1 - lr * _flatten(decays)
        return cotangents


def _flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
