"""Zero-shot scores, with the vectors that a head can later be trained on."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from learnscope.models.base import require_finite
from learnscope.models.outputs import ModelOutputs
from learnscope.probe.cloze import Slot, build_cloze
from learnscope.probe.items import Item
from learnscope.probe.passes import ModelRunner
from learnscope.progress import show_progress


@dataclass(frozen=True)
class ScoredItems:
    """Items as `[items, choices, targets]` tensors, padded where `weights` is zero."""

    slots: Tensor
    tokens: Tensor
    log_probs: Tensor
    weights: Tensor
    """1 for each target, or with `mean` the reciprocal of its choice's target count."""
    answers: Tensor
    vectors: Tensor
    """`[slots, width]` inputs of the captured layer."""
    problems: dict[int, str]

    def sum_by_choice(self, log_probs: Tensor, item_indices: Any = slice(None)) -> Tensor:
        weights = self.weights[item_indices]
        return (log_probs * weights).sum(-1).masked_fill(weights[..., 0] == 0, -torch.inf)

    @property
    def choice_log_probs(self) -> Tensor:
        return self.sum_by_choice(self.log_probs).log_softmax(-1)

    @property
    def usable_indices(self) -> Tensor:
        return self.weights[:, 0, 0].nonzero()[:, 0]


def score_items(
    runner: ModelRunner, items: Sequence[Item], reduction: str, layer: nn.Module | None
) -> ScoredItems:
    """Score every choice, and capture the input of `layer` at each slot."""
    cloze = build_cloze(runner.model, items)
    targets = torch.tensor(cloze.targets, dtype=torch.long).view(-1, 4)
    item_indices, choice_indices, slot_indices, tokens = targets.unbind(1)
    log_probs, vectors = _score_targets(runner, list(cloze.slots), slot_indices, tokens, layer)
    require_finite(log_probs[:, None], [items[i].row for i in item_indices.tolist()], "score")
    max_choices = max(len(item.choices) for item in items)
    _, counts = (item_indices * max_choices + choice_indices).unique_consecutive(return_counts=True)
    steps = torch.arange(len(tokens)) - (counts.cumsum(0) - counts).repeat_interleave(counts)
    divisors = counts if reduction == "mean" else torch.ones_like(counts)
    shape = len(items), max_choices, max(counts.tolist(), default=1)
    slots, tokens, log_probs, weights = (
        values.new_zeros(shape).index_put_((item_indices, choice_indices, steps), values)
        for values in (slot_indices, tokens, log_probs, 1 / divisors.repeat_interleave(counts))
    )
    answers = torch.tensor([item.answer for item in items])
    return ScoredItems(slots, tokens, log_probs, weights, answers, vectors, cloze.problems)


def _score_targets(
    runner: ModelRunner, slots: list[Slot], indices: Tensor, tokens: Tensor, layer: nn.Module | None
) -> tuple[Tensor, Tensor]:
    """Return each token's log-probability at its index into `slots`, and each slot's vector."""
    log_probs, vectors = torch.zeros(len(indices)), torch.zeros(len(slots), 0)
    captured: dict[str, Tensor] = {}
    hook = layer and layer.register_forward_pre_hook(lambda _, args: captured.update(input=args[0]))
    with hook or nullcontext(), show_progress(None, "Scoring", total=len(slots), delay=1) as bar:
        for result in runner.run_slots(slots) if slots else ():
            slot_rows = torch.full((len(slots),), -1)
            slot_rows[result.slot_indices] = torch.arange(len(result.slot_indices))
            in_batch = (slot_rows[indices] >= 0).nonzero()[:, 0]
            features, rows = result.gather_slots(result.features), slot_rows[indices[in_batch]]
            log_probs[in_batch] = _compute_log_probs(runner, features, rows, tokens[in_batch]).cpu()
            if layer:
                inputs = result.gather_slots(captured["input"]).float().cpu()
                vectors = vectors if vectors.shape[1] else torch.zeros(len(slots), inputs.shape[1])
                vectors[result.slot_indices] = inputs
            bar.update(len(result.slot_indices))
    return log_probs, vectors


def _compute_log_probs(runner: ModelRunner, features: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    outputs = ModelOutputs(features, ids, rows, len(features), runner.session.lm_head)
    log_probs, chunk_size = features.new_zeros(len(rows)), outputs.rows_per_chunk
    rows, ids = rows.to(features.device), ids.to(features.device)
    for chunk_index, logits in enumerate(outputs.iterate_logits(chunk_size)):
        in_chunk = rows // chunk_size == chunk_index
        chunk_rows = rows[in_chunk] % chunk_size
        blocks = logits.split(8 if logits.is_cpu else chunk_size)
        normalizers = torch.cat([block.logsumexp(1) for block in blocks])
        log_probs[in_chunk] = logits[chunk_rows, ids[in_chunk]] - normalizers[chunk_rows]
    return log_probs.float()
