"""Hugging Face encoder-decoder language models, such as T5. A row's prompt is the source."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from learnscope.data.batching import pad_ids
from learnscope.data.examples import IGNORE_INDEX, Example, Segment
from learnscope.data.layout import get_source_width
from learnscope.data.rows import Row, parse_row
from learnscope.data.tokenization import PARTIAL_REPLY_COLUMN
from learnscope.data.values import UnusableRowError, get_column_value
from learnscope.models.adapters import unwrap_peft_model
from learnscope.models.text import LanguageModel
from learnscope.settings.base import ReadSettings


class EncoderDecoder(LanguageModel):
    def encode_row(self, record: Any, settings: ReadSettings) -> Example:
        row = parse_row(record, settings)
        source, labels = self._tokenize_row(row)
        if get_column_value(record, PARTIAL_REPLY_COLUMN) is True or not settings.learn_to_stop:
            labels = labels[:-1] if labels[-1:] == [self.config.eos_token_id] else labels
        length = min(settings.max_length or np.inf, self.row_tokenizer.context_length)
        if max(len(source), len(labels)) > length and not settings.truncate:
            raise UnusableRowError(f"it is longer than {length} tokens, and --truncate is not set")
        source, labels = (self._truncate(ids, int(length)) for ids in (source, labels))
        if not source or not labels:
            raise UnusableRowError("its prompt or its completion has no tokens")
        # Position t predicts label t, so it is shown on the token before that label.
        positions = len(source) - 1 + np.arange(len(labels))
        segment = Segment(
            self._shift_right(labels),
            len(labels),
            len(labels),
            np.array(labels),
            positions,
            source=np.array(source),
        )
        token_ids = np.array(source + labels)
        text = (
            "".join(self.row_tokenizer.decode_tokens(token_ids))
            if row.input_ids
            else f"{row.prompt}\n{row.completion}"
        )
        return Example(0, record, text, [segment], token_ids)

    def build_inputs(self, segments: Sequence[Segment]) -> dict[str, Any]:
        sources = [s.inputs if s.source is None else s.source for s in segments]
        inputs = super().build_inputs([Segment(source, len(source)) for source in sources])
        width = get_source_width([*map(len, sources)], [segment.size for segment in segments])
        inputs = {name: F.pad(ids, (0, width - ids.shape[1])) for name, ids in inputs.items()}
        decoder_ids = pad_ids([segment.inputs for segment in segments], 0, self.device)
        return inputs | {"decoder_input_ids": decoder_ids, "use_cache": False}

    def _tokenize_row(self, row: Row) -> tuple[list[int], list[int]]:
        if row.input_ids and row.labels:
            labels = [label for label in row.labels if label != IGNORE_INDEX]
            self.row_tokenizer.require_known_tokens([*row.input_ids, *labels])
            return row.input_ids, labels
        if not (row.prompt and row.completion and self.tokenizer):
            raise UnusableRowError(
                "an encoder-decoder model needs `input_ids` and `labels`, or a tokenizer, `prompt` "
                "and `completion`"
            )
        encoding = self.tokenizer(row.prompt, text_target=row.completion, verbose=False)
        return encoding["input_ids"], encoding["labels"]

    def _truncate(self, ids: list[int], length: int) -> list[int]:
        """Keep the end-of-sequence token, as the tokenizer's own truncation does."""
        keeps_eos = len(ids) > length and ids[-1] == self.config.eos_token_id
        return ids[: length - keeps_eos] + ids[-1:] * keeps_eos

    def _shift_right(self, labels: list[int]) -> np.ndarray:
        module = unwrap_peft_model(self.module)
        if hasattr(module, "prepare_decoder_input_ids_from_labels"):
            return module.prepare_decoder_input_ids_from_labels(torch.tensor([labels]))[0].numpy()
        return np.array([module.config.decoder_start_token_id, *labels[:-1]])
