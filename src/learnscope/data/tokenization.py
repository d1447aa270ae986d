"""Converts records to token ids, targets and windows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import xxhash

from learnscope.data.examples import IGNORE_INDEX, Example, Segment
from learnscope.data.labels import LabelSpace
from learnscope.data.messages import format_turn
from learnscope.data.preferences import IMPLICIT_PROMPT_KEY
from learnscope.data.render import Span, render_row
from learnscope.data.rows import Row, parse_row
from learnscope.data.trainer_masks import mask_completions, mask_generations, tokenize_prompt
from learnscope.data.values import UnusableRowError, get_column_value
from learnscope.data.windows import split_causal_windows, split_encoder_windows
from learnscope.settings.base import TRAINER_MASKS, ReadSettings

ModelKind = Literal["causal", "masked", "classifier", "seq2seq"]
PARTIAL_REPLY_COLUMN = "partial"
"""If true, the row's reply is only a beginning, so no end-of-turn token is scored."""
_MASKED_FRACTION = 0.15


@dataclass(frozen=True)
class _Tokens:
    ids: np.ndarray
    labels: np.ndarray
    """Each token's id where it may be scored, else `IGNORE_INDEX`."""
    sequence_ids: np.ndarray
    """Which text of a pair each token belongs to, or -1 for a special token."""
    token_types: np.ndarray | None = None

    @staticmethod
    def from_mask(ids: np.ndarray, scored: np.ndarray) -> "_Tokens":
        return _Tokens(ids, np.where(scored, ids, IGNORE_INDEX), np.zeros_like(ids))


@dataclass(frozen=True)
class RowTokenizer:
    tokenizer: Any
    """May be None when every row is `input_ids`."""
    kind: ModelKind
    context_length: int
    vocabulary_size: int
    label_space: LabelSpace | None = None

    def encode_row(self, record: Any, settings: ReadSettings) -> Example:
        row = self._parse_row(record, settings)
        if get_column_value(record, PARTIAL_REPLY_COLUMN) is True:
            settings = replace(settings, learn_to_stop=False)
        with _attach_text(row):
            if row.input_ids:
                return self._build_example(row, self._read_ids(row), settings)
            if self.kind == "causal" and settings.loss_mask in TRAINER_MASKS:
                return self._build_example(row, self._mask_as_trainer(row, settings), settings)
            return self._build_example(row, self._tokenize_row(row, settings), settings)

    def encode_completions(self, records: Sequence[Any], settings: ReadSettings) -> list[Example]:
        """Encode replies to one prompt as TRL's preference trainers do: all after it is scored."""
        if get_column_value(records[0], IMPLICIT_PROMPT_KEY):  # it can end inside a word
            settings = replace(settings, loss_mask="completion", chat_template=False)
        elif settings.loss_mask == "text":
            settings = replace(settings, loss_mask="assistant")
        rows = [self._parse_row(record, settings) for record in records]
        with _attach_text(rows[0]):
            if rows[0].input_ids:
                sequences = [self._read_ids(row) for row in rows]
            else:
                rows = [_split_last_turn(row) for row in rows]
                masked = mask_completions(rows, self._get_tokenizer(), appends_eos=True)
                sequences = [_Tokens.from_mask(*pair) for pair in masked]
            pairs = zip(rows, sequences, strict=True)
            if self.kind == "classifier":
                pairs = zip([replace(row, label=0.0) for row in rows], sequences, strict=True)
            return [self._build_example(row, tokens, settings) for row, tokens in pairs]

    def encode_rollout(
        self, record: Any, settings: ReadSettings, max_length: int | None
    ) -> tuple[Example, bool]:
        """Encode a sampled completion. Also return whether it was cut off at `max_length`."""
        row = _split_last_turn(self._parse_row(record, replace(settings, loss_mask="completion")))
        replies = (row.messages or [])[row.first_scored_turn :]
        reply = replies[0]["content"] if replies else row.completion
        if reply is None or len(replies) > 1 or (replies and format_turn(replies[0]) != reply):
            return self.encode_row(record, replace(settings, loss_mask="assistant")), False
        with _attach_text(row):
            tokenizer = self._get_tokenizer()
            prompt_ids = tokenize_prompt(row, tokenizer)
            ids = tokenizer(reply, add_special_tokens=False, verbose=False).input_ids
            is_truncated = max_length is not None and len(ids) >= max_length
            if not is_truncated and tokenizer.eos_token_id not in (None, *ids[-1:]):
                ids.append(tokenizer.eos_token_id)
            scored = np.arange(len(prompt_ids) + len(ids)) >= len(prompt_ids)
            tokens = _Tokens.from_mask(np.array(prompt_ids + ids), scored)
            return self._build_example(row, tokens, settings), is_truncated

    def _parse_row(self, record: Any, settings: ReadSettings) -> Row:
        row = parse_row(record, settings)
        if settings.chat_template and getattr(self.tokenizer, "chat_template", None):
            return row.to_chat()
        is_exact = get_column_value(record, "unscored") is not None  # a program wrote this row
        return row.add_separator() if settings.loss_mask == "assistant" and not is_exact else row

    def _build_example(self, row: Row, tokens: _Tokens, settings: ReadSettings) -> Example:
        text = row.format_text() or self._decode(tokens.ids)
        return Example(0, None, text, self._build_segments(row, tokens, settings), tokens.ids)

    def _get_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise UnusableRowError(
                "it is text, and the model has no tokenizer "
                "(save one in its directory, or pass `tokenizer=`)"
            )
        return self.tokenizer

    def _mask_as_trainer(self, row: Row, settings: ReadSettings) -> _Tokens:
        if settings.loss_mask == "generation":
            return _Tokens.from_mask(*mask_generations(row, self._get_tokenizer()))
        ((ids, scored),) = mask_completions([row], self._get_tokenizer(), settings.learn_to_stop)
        return _Tokens.from_mask(ids, scored | (settings.loss_mask == "all"))

    def decode_tokens(self, ids: np.ndarray) -> list[str]:
        """Return each token's text in context, with its leading space."""
        if self.tokenizer is None:
            return [f" {token}" for token in ids]
        texts: list[str] = []
        decoded_count = 0  # a character that spans several tokens is assigned to the last
        for end in range(1, len(ids) + 1):
            start = max(0, decoded_count - 4)
            prefix, text = self._decode(ids[start:decoded_count]), self._decode(ids[start:end])
            if text.endswith("\ufffd") and end - decoded_count < 4:
                texts.append("")
            else:
                texts.append(text[len(prefix) :])
                decoded_count = end
        return texts

    def require_known_tokens(self, ids: Sequence[Any]) -> None:
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocabulary_size:
                raise UnusableRowError(
                    f"token {token} is outside the vocabulary of {self.vocabulary_size}"
                )

    def _decode(self, ids: np.ndarray) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)

    def _read_ids(self, row: Row) -> _Tokens:
        ids = row.input_ids or []
        labels = ids if row.labels is None or self.kind == "classifier" else row.labels
        if len(labels) != len(ids):
            raise UnusableRowError("its `labels` and `input_ids` differ in length")
        self.require_known_tokens([*ids, *(label for label in labels if label != IGNORE_INDEX)])
        is_special = np.isin(ids, self.tokenizer.all_special_ids if self.tokenizer else [])
        is_special[1:-1] = False  # only the first and last are repeated in every window
        return _Tokens(np.array(ids), np.array(labels), -is_special.astype(np.int64))

    def _tokenize_row(self, row: Row, settings: ReadSettings) -> _Tokens:
        rendered = render_row(row, self._get_tokenizer(), settings.loss_mask == "text")
        bos = self.tokenizer.bos_token
        has_special_tokens = rendered.is_templated or bool(bos and rendered.text.startswith(bos))
        encoding = self.tokenizer(
            rendered.text,
            row.text_pair if self.kind == "classifier" else None,
            add_special_tokens=not has_special_tokens,
            return_offsets_mapping=rendered.scored is not None,
            verbose=False,
        )
        ids = np.array(encoding["input_ids"], dtype=np.int64)
        scored = np.ones(len(ids), dtype=bool)
        if rendered.scored is not None:
            offsets = np.array(encoding["offset_mapping"])
            scored = _mask_spans(offsets, rendered.scored)
            replies = rendered.replies or rendered.scored
            if self.kind == "causal" and settings.learn_to_stop:
                if not rendered.is_templated:
                    ids, scored = self._append_eos(ids, scored)
                elif settings.loss_mask == "text":  # the token after each reply
                    in_reply = _mask_spans(offsets, replies)
                    scored[1:] |= in_reply[:-1] & ~in_reply[1:]
                else:
                    for _, end in replies:
                        scored[self._find_turn_end(ids, offsets[:, 0], end)] = True
        labels = np.where(scored, ids, IGNORE_INDEX)
        if self.kind == "causal":
            return _Tokens(ids, labels, np.zeros_like(ids))
        sequence_ids = np.array([-1 if i is None else i for i in encoding.sequence_ids()], int)
        types = np.array(encoding.get("token_type_ids", []))
        return _Tokens(ids, labels, sequence_ids, types if types.any() else None)

    def _find_turn_end(self, ids: np.ndarray, starts: np.ndarray, reply_end: int) -> slice:
        """Return the tokens from the character `reply_end` through the end-of-turn token."""
        first = int((starts < reply_end).sum())
        if self._is_control_token(ids[first - 1]) and not self._is_control_token(ids[first:][:1]):
            return slice(0)  # a reply with a tool call can end in its own token
        is_spaced = not self._decode(ids[first : first + 1]).strip()
        return slice(
            first, first + 1 + (is_spaced and self._is_control_token(ids[first + 1 :][:1]))
        )

    def _is_control_token(self, ids: np.ndarray) -> bool:
        """Return whether `ids` is one special token, which decoding can skip."""
        return ids.size == 1 and not self.tokenizer.decode(ids.flatten().tolist(), True)

    def _append_eos(self, ids: np.ndarray, scored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if (eos_id := self.tokenizer.eos_token_id) is None:
            return ids, scored
        if ids[-1] == eos_id:
            ids, scored = ids[:-1], scored[:-1]
        return np.append(ids, eos_id), np.append(scored, True)

    def _build_segments(self, row: Row, tokens: _Tokens, settings: ReadSettings) -> list[Segment]:
        length = min(settings.max_length or self.context_length, self.context_length)
        if self.kind == "causal":
            segments = []
            stops = accumulate(row.sequence_lengths or [len(tokens.ids)], initial=0)
            for start, stop in pairwise(stops):
                if settings.truncate and settings.truncation_mode == "keep_end":
                    start = max(start, stop - length)
                span = slice(start, min(stop, start + length) if settings.truncate else stop)
                for window in split_causal_windows(tokens.ids[span], tokens.labels[span], length):
                    segments.append(replace(window, positions=np.add(window.positions, start)))
        else:
            windows = split_encoder_windows(tokens.sequence_ids, length)
            build = self._mask_windows if self.kind == "masked" else self._label_windows
            segments = build(row, tokens, windows[:1] if settings.truncate else windows)
        if segments:
            return segments
        if settings.truncate and len(tokens.ids) > length:
            reason = f"its prompt fills all {length} tokens after truncation"
        elif len(tokens.ids) == 1:
            reason = "a first token has no context to be predicted from"
        else:
            reason = "none of its tokens is a target"
        raise UnusableRowError(f"nothing is left to score, since {reason}")

    def _mask_windows(self, row: Row, tokens: _Tokens, windows: list[np.ndarray]) -> list[Segment]:
        inputs, targets = tokens.ids, tokens.labels
        if row.labels is None:  # a row with `labels` is already masked
            if self.tokenizer is None:
                raise UnusableRowError("it has no `labels`, and masking needs a tokenizer")
            masked = np.flatnonzero((targets != IGNORE_INDEX) & (tokens.sequence_ids >= 0))
            if row.text is not None or row.input_ids is not None:
                masked = _sample_masked_positions(masked, tokens.ids)
            inputs, targets = inputs.copy(), np.full_like(targets, IGNORE_INDEX)
            inputs[masked], targets[masked] = self.tokenizer.mask_token_id, tokens.ids[masked]
        tokens = replace(tokens, ids=inputs)
        return [
            _slice_window(tokens, window, targets=targets[window], target_count=count)
            for window in windows
            if (count := int((targets[window] != IGNORE_INDEX).sum()))
        ]

    def _label_windows(self, row: Row, tokens: _Tokens, windows: list[np.ndarray]) -> list[Segment]:
        assert self.label_space is not None
        label = self.label_space.encode(row.label)
        weight = 1 / len(windows)  # every row has a total weight of one
        return [
            _slice_window(tokens, window, targets=label, weight=weight, target_count=weight)
            for window in windows
            if len(window)
        ]


@contextmanager
def _attach_text(row: Row) -> Iterator[None]:
    try:
        yield
    except UnusableRowError as error:
        error.text = row.format_text()
        raise


def _split_last_turn(row: Row) -> Row:
    """Make the last turn the completion of a chat that has no separate prompt."""
    if row.messages is None or row.first_scored_turn:
        return row
    return replace(row, first_scored_turn=len(row.messages) - 1)


def _slice_window(tokens: _Tokens, window: np.ndarray, **fields: Any) -> Segment:
    types = None if tokens.token_types is None else tokens.token_types[window]
    return Segment(tokens.ids[window], len(window), positions=window, token_types=types, **fields)


def _mask_spans(offsets: np.ndarray, spans: list[Span]) -> np.ndarray:
    starts, ends = offsets.reshape(-1, 2).T
    scored = np.zeros(len(starts), dtype=bool)
    for start, end in spans:
        scored |= (starts < end) & (ends > start)
    return scored


def _sample_masked_positions(candidates: np.ndarray, ids: np.ndarray) -> np.ndarray:
    # A hash, not a generator's stream: stored gradients must get the same masks in any version.
    seed = xxhash.xxh3_64_intdigest(ids.astype("<i8").tobytes())
    order = sorted(candidates, key=lambda index: xxhash.xxh3_64_intdigest(b"%d" % index, seed))
    return np.array(order[: max(1, round(_MASKED_FRACTION * len(order)))], dtype=np.int64)
