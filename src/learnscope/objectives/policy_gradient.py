"""The policy gradient of TRL's GRPOTrainer on logged rollouts, taken as on-policy."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.digests import compute_record_digest
from learnscope.data.examples import Example, join_sequences
from learnscope.data.rows import PROMPT_COLUMNS, REPLY_COLUMNS
from learnscope.data.values import (
    UnusableRowError,
    decode_json,
    get_column_value,
    has_value,
    parse_number,
)
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.outputs import ModelOutputs
from learnscope.objectives.base import Objective, fill_loss_inputs, register_objective
from learnscope.objectives.curvature import CrossEntropyCurvature, OutputCurvature

_STD_EPSILON = 1e-4
_REFERENCE_KEY = "ref_per_token_logps"


@register_objective
class GrpoObjective(Objective):
    name, priority, columns = "grpo", 2, ("advantage", "reward")
    # On-policy, these differ only in whether a completion is divided by its length.
    loss_types, default_beta = ("dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo"), 0.0
    option_defaults = {  # noqa: RUF012
        "temperature": 1.0,
        "max_completion_length": 0.0,
        "mask_truncated_completions": 0.0,
        "use_bias_correction_kl": 1.0,
        "scale_rewards": 1.0,
    }
    _group_rewards: dict[int, list[float]] | None = None

    @classmethod
    def accepts_model(cls, model: ModelWrapper) -> bool:
        return model.kind == "causal"

    @classmethod
    def accepts_row(cls, record: Any) -> bool:
        has_reply = has_value(record, "reward") and has_value(record, *REPLY_COLUMNS)
        return has_reply or has_value(record, "advantage")

    def fit(self, records: Iterator[Any]) -> None:
        """Collect the rewards of each group: the rows that share a prompt and a `step`."""
        self._group_rewards = defaultdict(list)
        for record in records:
            if has_value(record, "advantage"):
                return
            with suppress(UnusableRowError):
                self._group_rewards[compute_group_key(record, self.settings.prompt_column)].append(
                    parse_number(record, "reward")
                )

    def encode_row(self, record: Any) -> Example:
        advantage, tokenizer = self._get_advantage(record), self.row_tokenizer
        max_length = int(self.options["max_completion_length"]) or None
        sequence, is_truncated = tokenizer.encode_rollout(record, self.settings, max_length)
        if is_truncated and self.options["mask_truncated_completions"]:
            raise UnusableRowError("its completion was truncated, and the run masked those")
        example = join_sequences([sequence], f"{sequence.text}\nadvantage: {advantage:.3g}")
        if self.loss_type not in ("grpo", "sapo", "dr_grpo"):  # a mean over all tokens
            pairs = zip(example.segments, sequence.segments, strict=True)
            segments = [replace(new, target_count=old.target_count) for new, old in pairs]
            example = replace(example, segments=segments)
        return replace(example, loss_inputs={"advantage": advantage})

    def prepare_examples(self, examples: list[Example]) -> list[Example]:
        if not self.beta:
            return examples
        return fill_loss_inputs(
            examples,
            [_REFERENCE_KEY],
            lambda rows: ([row[0].tolist()] for row in self.reference.get_token_log_probs(rows)),
        )

    def compute_row_losses(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        log_probs = -self._apply_temperature(outputs).token_losses
        losses = -self._sum_by_row(log_probs, outputs, batch) * batch.get_loss_input(
            "advantage", log_probs
        )
        if self.beta:
            reference = log_probs.new_tensor(
                [v for row in batch.rows for v in row.loss_inputs[_REFERENCE_KEY]]
            )
            kl = (reference - log_probs).expm1() - (reference - log_probs)
            if self.options["use_bias_correction_kl"]:
                kl = kl * (log_probs - log_probs.detach()).exp()
            losses = losses + self.beta * self._sum_by_row(kl, outputs, batch)
        if self.loss_type in ("grpo", "sapo"):
            return losses / self._sum_by_row(torch.ones_like(log_probs), outputs, batch)
        return losses

    def build_curvature(self, outputs: ModelOutputs, batch: Batch) -> OutputCurvature:
        """Return the policy's Fisher information, as the natural policy gradient uses it."""
        return CrossEntropyCurvature(outputs, outputs.features.new_ones(len(outputs.features), 1))

    def _sum_by_row(self, token_values: Tensor, outputs: ModelOutputs, batch: Batch) -> Tensor:
        return batch.layout.sum_by_row(outputs.sum_by_segment(token_values))

    def _apply_temperature(self, outputs: ModelOutputs) -> ModelOutputs:
        if (temperature := self.options["temperature"]) == 1:
            return outputs
        if self.beta or (outputs.head and outputs.head.layer.bias is not None):
            raise LearnscopeError(
                f"GRPO at temperature {temperature} is not supported with a KL penalty or with a "
                "bias in the output layer. Pass --beta 0, or --loss-options temperature=1."
            )
        return replace(outputs, features=outputs.features / temperature)

    def _get_advantage(self, record: Any) -> float:
        if has_value(record, "advantage") or not has_value(record, "reward"):
            return parse_number(record, "advantage")
        reward = parse_number(record, "reward")
        rewards = (self._group_rewards or {}).get(
            compute_group_key(record, self.settings.prompt_column), []
        )
        if len(rewards) < 2:
            raise UnusableRowError(
                "no other row has its prompt, so its `reward` has no baseline; "
                "--objective sft ignores that column"
            )
        scale = np.std(rewards, ddof=1) + _STD_EPSILON if self.options["scale_rewards"] else 1
        return float((reward - np.mean(rewards)) / scale) if np.ptp(rewards) else 0.0


def compute_group_key(record: Any, prompt_column: str | None) -> int:
    names = (prompt_column or "prompt", "prompt_ids", *PROMPT_COLUMNS, "step")
    values = [get_column_value(record, name) for name in names]
    if isinstance(turns := decode_json(get_column_value(record, "messages")), list):
        values.append(turns[:-1])
    return compute_record_digest(values)
