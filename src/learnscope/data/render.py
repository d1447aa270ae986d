"""Renders a row as the model's input string, with the character spans that are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, batched
from typing import Any

from learnscope.data.chat_template import MARKER, ChatTemplate
from learnscope.data.messages import Messages, format_turn
from learnscope.data.rows import Row
from learnscope.data.values import UnusableRowError

Span = tuple[int, int]


@dataclass(frozen=True)
class RenderedRow:
    text: str
    scored: list[Span] | None = None
    """Character ranges in the loss. None means all of the text."""
    is_templated: bool = False
    """Whether a chat template has already written the special tokens."""
    replies: list[Span] | None = None
    """The spans of the full replies, if `scored` excludes ranges of them."""


def render_row(row: Row, tokenizer: Any, text_only: bool = False) -> RenderedRow:
    """With `text_only`, reasoning and tool calls and a turn's `weight` are ignored."""
    rendered = _render_full_row(row, tokenizer, text_only)
    if not row.unscored or not rendered.scored:
        return rendered
    *earlier_spans, (start, end) = rendered.scored
    completion = row.messages[-1]["content"] if row.messages else row.completion or ""
    stripped_count = completion.find(rendered.text[start:end])  # a template may strip whitespace
    if stripped_count < 0:
        raise UnusableRowError("the chat template alters its completion, so `unscored` is invalid")
    offset = start - stripped_count
    cuts = [min(end, max(start, offset + bound)) for pair in row.unscored for bound in pair]
    bounds = accumulate([start, *cuts, end], max)
    spans = [(low, high) for low, high in batched(bounds, 2) if low < high]
    return replace(rendered, scored=earlier_spans + spans, replies=rendered.scored)


def _render_full_row(row: Row, tokenizer: Any, text_only: bool) -> RenderedRow:
    if row.messages is not None:
        indices = _list_scored_turns(row.messages, row.first_scored_turn, text_only)
        if not tokenizer.chat_template:
            return _render_transcript(row.messages, indices, text_only)
        template = ChatTemplate(tokenizer, row.template_arguments)
        text = template.render(row.messages)
        spans = [_find_reply(text, row.messages, i, template, text_only) for i in indices]
        return RenderedRow(text, spans, is_templated=True)
    if row.completion is None:
        return RenderedRow(row.text or "")
    prompt = row.prompt or ""
    text = prompt + row.completion
    return RenderedRow(text, [(len(prompt), len(text))])


def _list_scored_turns(messages: Messages, first_turn: int, text_only: bool) -> list[int]:
    indices = []
    for index, turn in enumerate(messages[first_turn:], first_turn):
        weight = 1 if text_only else turn.get("weight", 1)
        if weight not in (0, 1):
            raise UnusableRowError(f"a turn has `weight` {weight!r}, which is neither 0 nor 1")
        text = turn["content"] if text_only else format_turn(turn)
        if turn["role"] == "assistant" and weight and text.strip():
            indices.append(index)
    if not indices:
        raise UnusableRowError("it has no assistant turn with text, so nothing is left to score")
    return indices


def _render_transcript(messages: Messages, scored: list[int], text_only: bool) -> RenderedRow:
    text, spans = "", []
    for index, turn in enumerate(messages):
        text += ("\n" if index else "") + f"{turn['role']}: "
        content = turn["content"] if text_only else format_turn(turn)
        if index in scored:
            spans.append((len(text), len(text) + len(content)))
        text += content
    return RenderedRow(text, spans)


def _find_reply(
    text: str, messages: Messages, index: int, template: ChatTemplate, text_only: bool
) -> Span:
    """Render again with the reply replaced by a marker, and return the span that differs.

    Searching for the reply's text would find `end` inside `<|im_end|>`.
    """
    marker = (messages[index] if text_only else {"role": "assistant"}) | {"content": MARKER}
    try:
        marked_text = template.render([*messages[:index], marker, *messages[index + 1 :]])
    except UnusableRowError:  # the template rejects a tool's result without its call
        start = measure_common_prefix(text, template.render([*messages[:index], marker]))
        end = measure_common_prefix(text, template.render(messages[: index + 1]))
        return start, len(text[:end].rstrip())
    start = measure_common_prefix(text, marked_text)
    return start, len(text) - measure_common_prefix(text[start:][::-1], marked_text[start:][::-1])


def measure_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    mismatches = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))
