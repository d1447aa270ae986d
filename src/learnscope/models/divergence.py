"""Exact distances between two models' predictions, computed in chunks of logits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot
from torch.utils.checkpoint import checkpoint

from learnscope.errors import LearnscopeError
from learnscope.models.outputs import ModelOutputs

_CPU_BLOCK_LOGITS = 1 << 18  # small enough to stay in the CPU cache between passes


@dataclass(frozen=True)
class LogitColumns:
    """For each outcome of either model, its index in that model's logits, or -1."""

    base: Tensor
    tuned: Tensor


def compute_divergences(
    base: ModelOutputs, tuned: ModelOutputs, columns: LogitColumns | None = None
) -> dict[str, Tensor]:
    """Return each prediction's distances, losses and top classes. Overflow produces NaN."""
    shapes = [(len(outputs.features), outputs.class_count) for outputs in (base, tuned)]
    if shapes[0][0] != shapes[1][0] or (not columns and shapes[0] != shapes[1]):
        raise LearnscopeError(f"Logits of shapes {shapes[0]} and {shapes[1]} cannot be compared.")
    size = min(base.rows_per_chunk, tuned.rows_per_chunk)
    block_size = max(1, _CPU_BLOCK_LOGITS // base.class_count) if base.features.is_cpu else size
    chunks = base.iterate_logits(size), tuned.iterate_logits(size), base.targets.split(size)
    results = []
    for base_logits, tuned_logits, targets in zip(*chunks, strict=True):
        blocks = (t.split(block_size) for t in (base_logits, tuned_logits.to(base_logits), targets))
        for before, after, block_targets in zip(*blocks, strict=True):
            if columns:
                before = _gather_columns(before, columns.base)
                after = _gather_columns(after, columns.tuned)
            results.append(_compare_logits(before, after, block_targets))
    metrics = {name: torch.cat([result[name] for result in results]) for name in results[0]}
    for name, outputs in (("base_loss", base), ("tuned_loss", tuned)):
        if outputs.task_losses is not None and not columns:
            indices = outputs.segment_indices
            metrics[name] = (outputs.task_losses / torch.bincount(indices))[indices]
    return metrics | {"target": base.targets}


def _gather_columns(logits: Tensor, indices: Tensor) -> Tensor:
    indices = indices.to(logits.device)
    return logits[:, indices].masked_fill_(indices < 0, -torch.inf)


def _compare_logits(base: Tensor, tuned: Tensor, targets: Tensor) -> dict[str, Tensor]:
    log_p, log_q = base.log_softmax(1), tuned.log_softmax(1)
    p, q, log_ratio = log_p.exp(), log_q.exp(), log_p - log_q
    forward_kl, reverse_kl = vecdot(p, log_ratio), -vecdot(q, log_ratio)
    if not (forward_kl + reverse_kl).isfinite().all():  # an outcome has probability 0
        forward_kl, reverse_kl = (
            terms.nan_to_num(torch.inf, torch.inf).masked_fill(log_probs.isneginf(), 0).sum(1)
            for terms, log_probs in ((p * log_ratio, log_p), (q * -log_ratio, log_q))
        )
    difference = q.sub_(p)
    # Its sum is the rounding error of the two normalizers, which would dominate a small KL.
    rounding_error, indices = difference.sum(1), targets.clamp(0, base.shape[1] - 1)[:, None]
    return {
        "forward_kl": (forward_kl + rounding_error).clamp(min=0),
        "reverse_kl": (reverse_kl - rounding_error).clamp(min=0),
        "distribution_l2": torch.linalg.vector_norm(difference, dim=1),
        "total_variation": difference.abs_().sum(1) / 2,
        "base_loss": -log_p.gather(1, indices)[:, 0].masked_fill(targets < 0, torch.nan),
        "tuned_loss": -log_q.gather(1, indices)[:, 0].masked_fill(targets < 0, torch.nan),
        "base_top": _compute_argmax(base),
        "tuned_top": _compute_argmax(tuned),
    }


def _compute_argmax(logits: Tensor) -> Tensor:
    # NumPy's argmax is vectorized on a CPU, and PyTorch's is not.
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def compute_kl(base_logits: Tensor, logits: Tensor) -> Tensor:
    """Return the differentiable KL(base || model) over the last axis."""
    log_p = base_logits.log_softmax(-1)
    return vecdot(log_p.exp(), log_p - logits.log_softmax(-1))


def compute_segment_kl(base: ModelOutputs, tuned: ModelOutputs) -> Tensor:
    """Return each segment's summed forward KL. The backward pass recomputes the logits."""

    def compute_chunk(rows: slice) -> Tensor:
        return compute_kl(base.compute_logits(rows).detach(), tuned.compute_logits(rows))

    size = tuned.rows_per_chunk // 4 + 1
    chunks = (slice(start, start + size) for start in range(0, len(tuned.features), size))
    kls = [checkpoint(compute_chunk, rows, use_reentrant=False) for rows in chunks]
    return tuned.sum_by_segment(torch.cat(kls))
