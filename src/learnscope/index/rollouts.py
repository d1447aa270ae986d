"""Scores each GRPO rollout against the other rollouts of its prompt.

A group's advantages sum to zero, so whatever its rollouts share cancels in training, though it is
in each one's gradient. Subtracting the group's mean score per unit of advantage removes it, and
leaves the group's total dot product unchanged.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from learnscope.data.rows import REPLY_COLUMNS
from learnscope.data.values import get_column_value, has_value, parse_number
from learnscope.index.reader import IndexReader
from learnscope.influence.ranking import ScoreBlock
from learnscope.objectives.policy_gradient import compute_group_key

_MAX_IMBALANCE = 0.01  # a group whose advantages have a larger relative sum is incomplete


@dataclass(frozen=True)
class RolloutBaseline:
    """The affine map `score * scales[row] - advantages[row] * means[query, groups[row]]`."""

    groups: Tensor
    advantages: Tensor
    """Zero for a row that is not in a complete group."""
    scales: Tensor
    means: Tensor

    def get_offsets(self, rows: slice) -> Tensor:
        return -self.advantages[rows] * self.means[:, self.groups[rows]]


def fit_rollout_baseline(
    reader: IndexReader, blocks: Iterable[ScoreBlock], is_cosine: bool
) -> RolloutBaseline | None:
    """Return None, without reading `blocks`, unless the index has complete groups of rollouts."""
    settings = reader.manifest.settings
    is_grpo = (
        settings.get("objective") in (None, "grpo") and settings.get("loss_mask", "text") != "text"
    )
    if not is_grpo or not has_value(reader.read_first_usable_record(), "advantage"):
        return None
    stored = reader.get_or_fit("rollouts", 1, lambda: _find_groups(reader))
    groups, advantages = stored["groups"], stored["advantages"]
    if not advantages.any():
        return None
    units = advantages.sign() if is_cosine else advantages  # a cosine keeps only its sign
    counts, sums = torch.bincount(groups, advantages.ne(0).float()), torch.zeros(())
    for start, scores in blocks:
        rows = slice(start, start + scores.shape[1])
        values = (scores / units[rows]).where(units[rows] != 0, 0)
        sums = sums + scores.new_zeros(len(scores), len(counts)).index_add_(1, groups[rows], values)
    scales = (advantages / units).where(units != 0, 1)
    return RolloutBaseline(groups, advantages, scales, sums / counts.clamp(min=1))


def _find_groups(reader: IndexReader) -> dict[str, Tensor]:
    indices: dict[int, int] = {}
    groups, advantages = np.zeros(reader.row_count, np.int64), np.zeros(reader.row_count)
    replies: dict[int, set[int]] = {}
    for row, record in enumerate(reader.iter_records()):
        if reader.is_usable[row] and has_value(record, "advantage"):
            key = compute_group_key(record, reader.manifest.settings["prompt_column"])
            groups[row] = group = indices.setdefault(key, len(indices))
            advantages[row] = parse_number(record, "advantage")
            replies.setdefault(group, set()).add(
                hash(str([get_column_value(record, n) for n in REPLY_COLUMNS]))
            )
    sums, magnitudes = (np.bincount(groups, values) for values in (advantages, abs(advantages)))
    is_varied = np.array([len(replies[group]) > 1 for group in range(len(sums))])
    advantages *= (is_varied & (abs(sums) <= _MAX_IMBALANCE * magnitudes))[groups]
    return {"groups": torch.from_numpy(groups), "advantages": torch.from_numpy(advantages).float()}
