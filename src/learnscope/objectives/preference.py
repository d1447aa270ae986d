"""Preference losses, equal to those of TRL's DPOTrainer, KTOTrainer and RewardTrainer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from learnscope.data.batching import Batch
from learnscope.data.examples import IGNORE_INDEX, Example, join_sequences
from learnscope.data.preferences import PAIR_COLUMNS, is_pair, split_pair
from learnscope.data.rows import REPLY_COLUMNS
from learnscope.data.values import (
    UnusableRowError,
    get_column_value,
    has_value,
    parse_boolean,
    parse_number,
)
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.matching import is_reward_model
from learnscope.models.outputs import ModelOutputs
from learnscope.models.text import Classifier
from learnscope.objectives.base import Objective, fill_loss_inputs, register_objective
from learnscope.objectives.curvature import OutputCurvature, RankOneCurvature
from learnscope.objectives.reference import compute_token_log_probs
from learnscope.progress import log

_KL_SAMPLE_ROWS = 128


class _PairObjective(Objective):
    columns: ClassVar[tuple[str, ...]] = PAIR_COLUMNS

    @classmethod
    def accepts_model(cls, model: ModelWrapper) -> bool:
        return model.kind == "causal"

    @classmethod
    def accepts_row(cls, record: Any) -> bool:
        return is_pair(record)

    def encode_row(self, record: Any) -> Example:
        chosen, rejected = self.encode_completions(split_pair(record, self.settings.prompt_column))
        text = f"{chosen.text}\nrejected: {_remove_common_lines(rejected.text, chosen.text)}"
        return join_sequences([chosen, rejected], text)

    def encode_completions(self, records: Sequence[Mapping[str, Any]]) -> list[Example]:
        return self.row_tokenizer.encode_completions(records, self.settings)

    def add_reference_log_probs(
        self, examples: list[Example], names: Sequence[str]
    ) -> list[Example]:
        """Add the reference's log-probability of each sequence, unless a column has it."""
        return fill_loss_inputs(
            examples,
            names,
            lambda rows: (
                [float(tokens.sum()) for tokens in sequences]
                for sequences in self.reference.get_token_log_probs(rows)
            ),
        )


@register_objective
class DpoObjective(_PairObjective):
    name, priority = "dpo", 3
    loss_types, default_beta = ("sigmoid", "ipo", "hinge"), 0.1

    def prepare_examples(self, examples: list[Example]) -> list[Example]:
        return self.add_reference_log_probs(examples, ("ref_chosen_logps", "ref_rejected_logps"))

    def compute_row_losses(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        margins = self._compute_margins(outputs, batch)
        if self.loss_type == "ipo":
            return (margins - 1 / (2 * self.beta)) ** 2
        if self.loss_type == "hinge":
            return torch.relu(1 - self.beta * margins)
        return -F.logsigmoid(self.beta * margins)

    def build_curvature(self, outputs: ModelOutputs, batch: Batch) -> OutputCurvature:
        margins = self._compute_margins(outputs, batch)
        if self.loss_type == "ipo":
            return RankOneCurvature(outputs, batch, 2**0.5 * margins)
        # The hinge has no curvature, so it takes the logistic loss's.
        return _build_logistic_curvature(outputs, batch, self.beta * margins)

    def _compute_margins(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        chosen, rejected = batch.sum_by_sequence(-outputs.segment_losses)
        chosen = chosen - batch.get_loss_input("ref_chosen_logps", chosen)
        rejected = rejected - batch.get_loss_input("ref_rejected_logps", rejected)
        if self.loss_type != "ipo":
            return chosen - rejected
        lengths = batch.sum_by_sequence(
            outputs.sum_by_segment(torch.ones_like(outputs.token_losses))
        )
        return chosen / lengths[0] - rejected / lengths[1]


@register_objective
class KtoObjective(_PairObjective):
    """A row is a labeled completion, or a pair, which counts as one completion of each label."""

    name, priority, columns = "kto", 1, ("label", "kto_tag")
    loss_types, default_beta = ("kto", "apo_zero_unpaired"), 0.1
    option_defaults = {"desirable_weight": 1.0, "undesirable_weight": 1.0, "kl": float("nan")}  # noqa: RUF012

    @classmethod
    def accepts_row(cls, record: Any) -> bool:
        is_labeled = parse_boolean(_get_label(record)) is not None
        has_reply = is_labeled and has_value(record, *REPLY_COLUMNS)
        return has_reply or is_pair(record)

    def encode_row(self, record: Any) -> Example:
        if is_pair(record):
            pair = super().encode_row(record)
            segments = [replace(s, target_count=2 * s.target_count) for s in pair.segments]
            return replace(pair, segments=segments)
        if (label := parse_boolean(_get_label(record))) is None:
            raise UnusableRowError("its `label` is not true or false")
        (sequence,) = self.encode_completions([record])
        example = join_sequences([sequence], f"{sequence.text}\nlabel: {str(label).lower()}")
        # Only rows with equally many sequences may share a batch.
        segments = [replace(segment, group="unpaired") for segment in example.segments]
        return replace(example, segments=segments, loss_inputs={"label": label})

    def fit(self, records: Iterator[Any]) -> None:
        sample = list(islice(records, _KL_SAMPLE_ROWS))
        labels = [_get_label(record) for record in sample if has_value(record, *self.columns)]
        if not self.settings.objective and None in map(parse_boolean, labels):
            raise LearnscopeError(
                "Only some values of `label` are true or false. Pass --objective sft to ignore the "
                "column, or --objective kto to skip the other rows."
            )
        needs_kl = self.loss_type == "kto" and np.isnan(self.options["kl"])
        if needs_kl and not all(has_value(record, "kl") for record in sample):
            self.options["kl"] = self._estimate_kl([*filter(self.accepts_row, sample)])
            log.info("KTO's KL baseline is held at %.3f nats.", self.options["kl"])

    def _estimate_kl(self, records: list[Any]) -> float:
        """Return the mean log-ratio of each prompt with the previous row's reply, as TRL does."""
        replies, mismatched = [], []
        for record in records:
            with suppress(UnusableRowError):
                sequence = self.encode_row(record).segments[0]
                start = int(np.argmax(sequence.targets != IGNORE_INDEX))
                replies.append(
                    (sequence.inputs[: start + 1].tolist(), sequence.targets[start:].tolist())
                )
        for (prompt_ids, _), (_, ids) in zip(replies, replies[-1:] + replies[:-1], strict=True):
            with suppress(UnusableRowError):
                mismatched += self.encode_completions(
                    [{"prompt_ids": prompt_ids, "completion_ids": ids}]
                )
        if not mismatched:
            return 0.0
        reference = sum(row[0].sum() for row in self.reference.get_token_log_probs(mismatched))
        policy = sum(map(np.sum, compute_token_log_probs(self.model, mismatched, None)))
        return max(0.0, float(policy - reference) / len(mismatched))

    def prepare_examples(self, examples: list[Example]) -> list[Example]:
        kl = 0.0 if self.loss_type != "kto" or np.isnan(self.options["kl"]) else self.options["kl"]
        examples = fill_loss_inputs(examples, ["kl"], lambda rows: [[kl]] * len(rows))
        for is_paired in (False, True):
            indices = [
                i for i, e in enumerate(examples) if ("label" not in e.loss_inputs) == is_paired
            ]
            names = ("ref_chosen_logps", "ref_rejected_logps") if is_paired else ("ref_logps",)
            prepared = self.add_reference_log_probs([examples[i] for i in indices], names)
            for index, example in zip(indices, prepared, strict=True):
                examples[index] = example
        return examples

    def compute_row_losses(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        log_probs = batch.sum_by_sequence(-outputs.segment_losses)
        like = log_probs[0]
        if len(log_probs) == 1:
            terms = [("ref_logps", batch.get_loss_input("label", like))]
        else:
            terms = [
                ("ref_chosen_logps", torch.ones_like(like)),
                ("ref_rejected_logps", 0 * like.detach()),
            ]
        losses = torch.zeros_like(like)
        for values, (name, labels) in zip(log_probs, terms, strict=True):
            rewards = values - batch.get_loss_input(name, like) - batch.get_loss_input("kl", like)
            weights = labels * self.options["desirable_weight"]
            weights = weights + (1 - labels) * self.options["undesirable_weight"]
            losses = losses + weights * torch.sigmoid(self.beta * rewards * (1 - 2 * labels))
        return losses


@register_objective
class RewardObjective(_PairObjective):
    """The Bradley-Terry loss of a scalar head."""

    name, priority = "reward", 3
    option_defaults = {"center_rewards_coefficient": 0.0}  # noqa: RUF012

    @classmethod
    def accepts_model(cls, model: ModelWrapper) -> bool:
        return is_reward_model(model)

    def encode_completions(self, records: Sequence[Mapping[str, Any]]) -> list[Example]:
        assert isinstance(self.model, Classifier)
        if self.model.config.pad_token_id is None:
            raise LearnscopeError("A reward model needs `config.pad_token_id`, to batch its pairs.")
        sequences = super().encode_completions(records)
        limit = self.settings.max_length
        if self.settings.truncate and limit and any(len(s.token_ids) > limit for s in sequences):  # type: ignore[arg-type]
            raise UnusableRowError(f"it is longer than {limit} tokens, so RewardTrainer drops it")
        return sequences

    def encode_row(self, record: Any) -> Example:
        margin = parse_number(record, "margin") if has_value(record, "margin") else 0.0
        return replace(super().encode_row(record), loss_inputs={"margin": margin})

    def compute_row_losses(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        chosen, rejected = self._compute_rewards(outputs, batch)
        losses = -F.logsigmoid(chosen - rejected - batch.get_loss_input("margin", chosen))
        return losses + self.options["center_rewards_coefficient"] * (chosen + rejected) ** 2

    def build_curvature(self, outputs: ModelOutputs, batch: Batch) -> OutputCurvature:
        chosen, rejected = self._compute_rewards(outputs, batch)
        logits = chosen - rejected - batch.get_loss_input("margin", chosen)
        return _build_logistic_curvature(outputs, batch, logits)

    def select_predictions(self, outputs: ModelOutputs, batch: Batch) -> ModelOutputs:
        """A pair has one prediction: the log-odds that the chosen reply is preferred."""
        chosen, rejected = self._compute_rewards(outputs, batch)
        indices = outputs.segment_indices[:: len(batch.rows[0].segments)]
        return ModelOutputs(
            (chosen - rejected)[:, None], torch.ones_like(indices), indices, outputs.segment_count
        )

    def _compute_rewards(self, outputs: ModelOutputs, batch: Batch) -> list[Tensor]:
        rewards = outputs.features[:, 0]
        return batch.sum_by_sequence(rewards * batch.get_segment_weights(rewards))


def _get_label(record: Any) -> Any:
    """`kto_tag` is LLaMA-Factory's name."""
    return get_column_value(record, "kto_tag" if has_value(record, "kto_tag") else "label")


def _build_logistic_curvature(
    outputs: ModelOutputs, batch: Batch, logits: Tensor
) -> OutputCurvature:
    variances = (torch.sigmoid(logits) * torch.sigmoid(-logits)).detach()
    return RankOneCurvature(outputs, batch, variances.sqrt() * logits)


def _remove_common_lines(text: str, other: str) -> str:
    lines, other_lines = text.split("\n"), other.split("\n")
    differing = (
        i for i, pair in enumerate(zip(lines, other_lines, strict=False)) if pair[0] != pair[1]
    )
    return "\n".join(lines[next(differing, len(lines) - 1) :]).removeprefix("assistant: ")
