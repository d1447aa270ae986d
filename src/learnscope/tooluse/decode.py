"""Greedy batched decoding in which each row can call tools."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from learnscope.errors import LearnscopeError
from learnscope.models.load import ModelSource, load_model
from learnscope.tooluse.causal import CausalDecoder
from learnscope.tooluse.tools import Tool, find_trigger, normalize_tools

_LOOKBACK_TOKENS = 8  # decoded before new tokens, so that their spacing is correct


@runtime_checkable
class Decoder(Protocol):
    """A model that decodes with a cache. Logits are `[rows, vocabulary]`, for the next token."""

    end_tokens: frozenset[int]
    context: int

    def encode_prompt(self, text: str) -> list[int]: ...

    def encode(self, text: str) -> list[int]:
        """Encode a continuation, without special tokens or an added space."""

    def decode(self, tokens: Sequence[int]) -> str: ...

    def start(self, prompts: Sequence[list[int]]) -> Tensor: ...

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, rows: Tensor) -> None:
        """Remove all rows except `rows` from the cache."""

    def running(self) -> Any:
        """Return the context manager that encloses `start`, `step` and `keep`."""


@dataclass(frozen=True)
class Generation:
    parts: list[tuple[str, bool]]
    """The text as consecutive `(text, is_tool_output)` pairs."""
    error: str | None = None
    """Why the row stopped before an end token."""

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)


def generate_with_tools(
    model: ModelSource | Decoder,
    prompts: Sequence[str],
    tools: Tool | Sequence[Tool] = (),
    *,
    max_new_tokens: int = 256,
    batch_size: int = 64,
    tokenizer: Any = None,
) -> list[Generation]:
    """Continue each prompt greedily, and insert a tool's result after each of its triggers.

    Args:
        model: A Hugging Face causal model, its name, or a `Decoder`.
        max_new_tokens: The limit for each row, including tool output.

    Returns:
        One generation for each prompt. A tool's exception sets `error` on that row only.

    Raises:
        LearnscopeError: If an argument is invalid or the model is not causal.
    """
    if isinstance(prompts, str):
        raise LearnscopeError("`prompts` must be a list of strings, not a string.")
    if min(max_new_tokens, batch_size) < 1:
        raise LearnscopeError("`max_new_tokens` and `batch_size` must be at least 1.")
    tools = normalize_tools(tools)
    if not isinstance(model, Decoder):
        model = CausalDecoder(load_model(model, tokenizer=tokenizer))
    rows = [_Row(model, prompt, tools, max_new_tokens) for prompt in prompts]
    pending = sorted((row for row in rows if not row.is_finished), key=lambda row: len(row.tokens))
    with model.running(), torch.no_grad():
        for batch in batched(pending, batch_size):
            _decode_batch(model, batch)
    return [row.build_generation() for row in rows]


def _decode_batch(decoder: Decoder, rows: Sequence["_Row"]) -> None:
    logits = decoder.start([row.tokens for row in rows])
    while True:
        predictions = logits.argmax(-1).tolist()
        tokens = [row.select_token(token) for row, token in zip(rows, predictions, strict=True)]
        active = [index for index, row in enumerate(rows) if not row.is_finished]
        if not active:
            return
        if len(active) <= 0.75 * len(rows):  # copying the cache costs more than a few finished rows
            decoder.keep(torch.tensor(active))
            rows, tokens = [rows[i] for i in active], [tokens[i] for i in active]
        logits = decoder.step(torch.tensor(tokens))


class _Row:
    def __init__(self, decoder: Decoder, prompt: str, tools: list[Tool], max_tokens: int) -> None:
        self.decoder, self.tokens, self.tools = decoder, decoder.encode_prompt(prompt), tools
        self.spans: list[tuple[str, bool]] = []
        self.forced: deque[int] = deque()
        self.error: str | None = None
        self.is_finished = False
        self.span_start = len(self.tokens)  # of the model's text since the last tool output
        self.max_length = min(self.span_start + max_tokens, decoder.context)
        if not 0 < self.span_start < self.max_length:
            self._set_error(f"the prompt length {self.span_start} is 0 or fills the context")

    def select_token(self, prediction: int) -> int:
        """Return the next input token: a forced one if there is any, or else `prediction`."""
        if self.is_finished:
            return 0
        if not self.forced and prediction in self.decoder.end_tokens:
            self.is_finished = True
            return 0
        if not self.forced and self.tools:
            self._call_triggered_tool(prediction)
        if not self.is_finished:
            self.tokens.append(self.forced.popleft() if self.forced else prediction)
            if len(self.tokens) >= self.max_length:
                self._set_error("it reached `max_new_tokens` or the model's context length")
        return self.tokens[-1]

    def build_generation(self) -> Generation:
        spans = [*self.spans, (self._decode_span(), False)]
        return Generation([span for span in spans if span[0]], self.error)

    def _decode_span(self, *extra: int) -> str:
        prefix = self.tokens[max(0, self.span_start - _LOOKBACK_TOKENS) : self.span_start]
        text = self.decoder.decode([*prefix, *self.tokens[self.span_start :], *extra])
        return text[len(self.decoder.decode(prefix)) :]

    def _call_triggered_tool(self, prediction: int) -> None:
        generated = self._decode_span(prediction)
        if not (trigger := find_trigger(generated, self.tools)):
            return
        end, tool = trigger
        # `prediction` is not in the cache yet, so its text after the trigger can be dropped.
        is_truncated = end < len(generated)
        remainder = generated[len(self._decode_span()) : end] if is_truncated else ""
        self.spans.append((generated[:end], False))
        try:
            result = tool.compute_result("".join(text for text, _ in self.spans))
        except LearnscopeError as error:
            self.span_start = len(self.tokens)
            self._set_error(str(error))
            return
        self.spans.append((result, True))
        self.forced.extend([] if is_truncated else [prediction])
        self.forced.extend(self.decoder.encode(remainder + result))
        self.span_start = len(self.tokens) + len(self.forced)

    def _set_error(self, reason: str) -> None:
        self.is_finished, self.error = True, reason
