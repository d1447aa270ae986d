"""The models and rows under audit, loaded once."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from learnscope.audit.changes import compute_feature_gradient
from learnscope.data.batching import Batch
from learnscope.data.digests import compute_rows_digest
from learnscope.data.examples import Example, count_tokens, sample_by_tokens, sample_evenly
from learnscope.drift.alignment import VocabularyAlignment, align_vocabularies
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_merged, has_quantized_weights, is_adapter
from learnscope.models.base import ModelWrapper
from learnscope.models.session import open_session
from learnscope.models.text import LanguageModel
from learnscope.objectives.base import evaluate_row_losses
from learnscope.objectives.encoding import RowEncoder
from learnscope.progress import log
from learnscope.settings.audit import AuditSettings
from learnscope.train.schedule import fork_seeded_rng

MAX_DRIFT_ROWS = 1000
"""Of the training rows. Every keep row is compared."""
_SAMPLED_ROW_COUNT, _SAMPLED_TOKEN_COUNT = 128, 48
_MIN_TOKENS_FOR_ESTIMATE = 100_000


@dataclass(frozen=True)
class AuditInputs:
    base: ModelWrapper
    tuned: ModelWrapper
    records: list[Any]
    rows: list[Example]
    """The usable rows of `records`."""
    keep_records: list[Any]
    keep: list[Example]
    settings: AuditSettings
    encoder: RowEncoder

    def compute_digests(self) -> dict[str, str]:
        return {
            "base weights": self.base.compute_fingerprint(),
            "tuned weights": self.tuned.compute_fingerprint(),
            "data": compute_rows_digest(self.records),
            "keep": compute_rows_digest(self.keep_records),
        } | self.encoder.get_reference_inputs()

    def get_merged_base(self) -> ModelWrapper:
        """Return the base without adapters or quantization, since attribution uses full layers."""
        module = self.base.module
        needs_merge = is_adapter(module) or has_quantized_weights(module)
        return self.base.with_module(clone_merged(module)) if needs_merge else self.base

    def compute_tuned_gradient(self, batch: Batch) -> Tensor:
        """Return the tuned model's feature gradient on `batch`, in the base's vocabulary."""
        tuned, alignment = self._aligned_tuned
        with open_session(tuned) as session:
            segments = alignment.translate_segments(batch.segments)
            outputs = session.forward(Batch.from_segments(segments))
            if outputs.head is not None and alignment.token_ids is not None:
                token_ids = alignment.token_ids.to(outputs.targets.device)
                outputs.targets.copy_(token_ids[outputs.targets].clamp(min=0))
            gradient = compute_feature_gradient(outputs)
        if outputs.head is not None or alignment.columns is None:
            return gradient
        indices = alignment.columns.tuned[alignment.columns.base >= 0].to(gradient.device)
        return gradient[:, indices] * (indices >= 0)

    @cached_property
    def _aligned_tuned(self) -> tuple[ModelWrapper, VocabularyAlignment]:
        tuned, module = self.tuned, self.tuned.module
        if isinstance(tuned, LanguageModel) and tuned.linear_head is None and is_adapter(module):
            tuned = tuned.with_module(clone_merged(module))  # the adapter may target the head
        return tuned, align_vocabularies(self.base, tuned, self.keep)

    def log_time_estimate(self, checkpoint_count: int) -> None:
        """For a large input, log the duration extrapolated from a timed forward pass."""
        train_tokens, keep_tokens = count_tokens(self.rows), count_tokens(self.keep)
        if train_tokens + keep_tokens < _MIN_TOKENS_FOR_ESTIMATE:
            return
        sample = sample_by_tokens(self.rows, 2000)
        start_time = time.perf_counter()
        evaluate_row_losses(self.base, sample, self.settings.batch_tokens)
        seconds_per_token = (time.perf_counter() - start_time) / count_tokens(sample)
        drift_tokens = count_tokens(sample_evenly(self.rows, MAX_DRIFT_ROWS)) + keep_tokens
        total_tokens = 2 * train_tokens + (1 + 1.5 * checkpoint_count) * drift_tokens
        log.info(
            "%s: expect about %d minutes%s. An interrupted audit can be resumed.",
            f"{train_tokens:,} training and {keep_tokens:,} keep tokens",
            1 + total_tokens * seconds_per_token / 60,
            ", and three fine-tunes for --verify" * self.settings.verify,
        )


def sample_keep_rows(base: ModelWrapper, seed: int) -> list[dict[str, str]]:
    """Return text sampled from `base`, as the default keep set."""
    if not isinstance(base, LanguageModel) or base.kind != "causal" or base.tokenizer is None:
        raise LearnscopeError(
            "A keep set can be sampled only from a causal language model with a tokenizer. Pass "
            "--keep with rows that the tuned model should still predict correctly."
        )
    tokenizer = base.tokenizer
    special_ids = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None]
    start_id = (special_ids or tokenizer("\n").input_ids)[0]
    input_ids = torch.full((_SAMPLED_ROW_COUNT, 1), start_id, device=base.device)
    length = min(_SAMPLED_TOKEN_COUNT, base.row_tokenizer.context_length - 1)
    unbiased_sampling = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    with fork_seeded_rng(seed), open_session(base):
        output_ids = base.module.generate(  # type: ignore[operator]
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=length,
            min_new_tokens=min(8, length),
            pad_token_id=start_id,
            do_sample=True,
            **unbiased_sampling,
        )
    texts = tokenizer.batch_decode(output_ids[:, 1:], skip_special_tokens=True)
    return [{"text": text} for text in texts if text.strip()]
