"""Runs a model over a cloze's slots, computing each common input or prefix once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from learnscope.data.batching import Batcher
from learnscope.data.examples import Example, Segment
from learnscope.models.base import upcast_to_float32
from learnscope.models.session import ModelSession
from learnscope.models.text import LanguageModel
from learnscope.probe.cloze import Slot, TokenIds

_MAX_TREE_NODES = 256  # the cost of attention is quadratic in this
_MAX_TREE_DEPTH = 128  # shorter than any sliding window, which a tree's mask would override
_SlotGroup = tuple[Segment, list[tuple[int, int]]]
"""One model input, and the slot index and position of each slot in it."""


@dataclass(frozen=True)
class ForwardPass:
    slot_indices: list[int]
    positions: list[int]
    """Each slot's index into the flattened `[batch, length]` positions."""
    features: Tensor

    def gather_slots(self, values: Tensor) -> Tensor:
        return upcast_to_float32(values.flatten(0, 1)[self.positions])


@dataclass(frozen=True)
class ModelRunner:
    """A language model with its open session and its batcher."""

    model: LanguageModel
    session: ModelSession
    batcher: Batcher

    def run_slots(self, slots: Sequence[Slot]) -> Iterator[ForwardPass]:
        if self.model.kind == "causal":
            if max(len(ids) for _, ids, _ in slots) <= _MAX_TREE_DEPTH and self.supports_trees():
                return self._run_groups(_group_by_tree(slots), self._compute_tree_features)
            slots = _extend_prefixes(slots)
        return self._run_groups(_group_by_input(slots), self._compute_features)

    def supports_trees(self) -> bool:
        """Check that a branch is independent of its siblings. Recurrent and ALiBi models fail."""
        tree, branch = _PrefixTree(), (4, 5, 9, 10)
        tree.insert((4, 5, 6, 7, 8))
        node = tree.insert(branch)
        expected = self._compute_features([Segment(np.array(branch), len(branch))])[0, -1]
        if self.model.row_tokenizer.context_length >= _MAX_TREE_NODES:
            with suppress(RuntimeError, ValueError, TypeError, IndexError):
                actual = self._compute_tree_features([Segment(tree, len(tree.nodes))])[0, node]
                return bool((actual - expected).norm() < 1e-4 * expected.norm())
        return False

    def _run_groups(
        self, groups: list[_SlotGroup], compute: Callable[[Sequence[Segment]], Tensor]
    ) -> Iterator[ForwardPass]:
        examples = [Example(i, None, segments=[segment]) for i, (segment, _) in enumerate(groups)]
        for batch, features in self.batcher.map(lambda batch: compute(batch.segments), examples):
            positions = {
                slot_index: row * features.shape[1] + position
                for row, group_index in enumerate(batch.example_indices)
                for slot_index, position in groups[group_index][1]
            }
            yield ForwardPass(list(positions), list(positions.values()), features)

    def _compute_features(self, segments: Sequence[Segment]) -> Tensor:
        return self.model.compute_features(self.model.build_inputs(segments), self.session)

    def _compute_tree_features(self, segments: Sequence[Segment]) -> Tensor:
        trees, width = [s.inputs for s in segments], max(s.size for s in segments)
        ids, depths = torch.zeros(2, len(trees), width, dtype=torch.long)
        for row, tree in enumerate(trees):
            ids[row, : len(tree.nodes)] = torch.tensor([path[-1] for path in tree.nodes])
            depths[row, : len(tree.nodes)] = torch.tensor([len(path) - 1 for path in tree.nodes])
        is_masked = torch.from_numpy(~np.stack([tree.mask[:width, :width] for tree in trees]))
        mask = torch.zeros(is_masked.shape).masked_fill_(is_masked, -torch.inf)[:, None]
        tensors = {"input_ids": ids, "position_ids": depths, "attention_mask": mask}
        inputs = {name: tensor.to(self.model.device) for name, tensor in tensors.items()}
        return self.model.compute_features({**inputs, "use_cache": False}, self.session)


class _PrefixTree:
    """Sequences packed as one, with each prefix once. A token attends only to its ancestors."""

    def __init__(self) -> None:
        self.nodes: dict[TokenIds, int] = {}
        self.slots: list[tuple[int, int]] = []
        self.mask = np.eye(_MAX_TREE_NODES, dtype=bool)

    def insert(self, ids: TokenIds) -> int | None:
        """Return the last node of `ids`, or None if the tree would exceed `_MAX_TREE_NODES`."""
        prefix_length = len(ids)
        while prefix_length and ids[:prefix_length] not in self.nodes:
            prefix_length -= 1
        if len(self.nodes) + len(ids) - prefix_length > _MAX_TREE_NODES:
            return None
        for length in range(prefix_length + 1, len(ids) + 1):
            node = self.nodes[ids[:length]] = len(self.nodes)
            if length > 1:
                self.mask[node] |= self.mask[self.nodes[ids[: length - 1]]]
        return self.nodes[ids]


def _extend_prefixes(slots: Sequence[Slot]) -> list[Slot]:
    """Replace each input with a longer one that starts with it, if there is one."""
    extensions: dict[TokenIds, TokenIds] = {}
    longest: TokenIds = ()
    for ids in sorted({ids for _, ids, _ in slots}, reverse=True):
        longest = extensions[ids] = longest if longest[: len(ids)] == ids else ids
    return [(source, extensions[ids], position) for source, ids, position in slots]


def _group_by_input(slots: Sequence[Slot]) -> list[_SlotGroup]:
    groups: dict[tuple[TokenIds, TokenIds], list[tuple[int, int]]] = {}
    for slot_index, (source, ids, position) in enumerate(slots):
        groups.setdefault((source, ids), []).append((slot_index, position))
    return [
        (Segment(np.array(ids), len(ids) + len(source), source=np.array(source)), group)
        for (source, ids), group in groups.items()
    ]


def _group_by_tree(slots: Sequence[Slot]) -> list[_SlotGroup]:
    trees = [_PrefixTree()]
    for slot_index in sorted(range(len(slots)), key=lambda index: slots[index][1]):
        while (node := trees[-1].insert(slots[slot_index][1])) is None:
            trees.append(_PrefixTree())
        trees[-1].slots.append((slot_index, node))
    return [(Segment(tree, len(tree.nodes)), tree.slots) for tree in trees]
