"""Applies a tokenizer's chat template reproducibly, and reports its failures by row."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from string import ascii_letters
from typing import Any

from learnscope.data.messages import Messages
from learnscope.data.values import UnusableRowError
from learnscope.errors import summarize_error

MARKER = "\ue000\ue001"  # private-use characters, which templates pass through
_TEMPLATE_DATE = datetime(2024, 7, 26)  # the Llama 3 templates' default


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    arguments: Mapping[str, Any]
    """A row's `tools` and `chat_template_kwargs`."""

    def render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        return self.apply(messages, tokenize=False, add_generation_prompt=add_generation_prompt)

    def apply(self, messages: Messages, template: str | None = None, **options: Any) -> Any:
        template = template or self.tokenizer.get_chat_template(tools=self.arguments.get("tools"))
        if "strftime_now" in template:
            template = _build_date_macro() + template
        options = {**self.arguments, **options, "chat_template": template}
        try:
            with suppress(TypeError):
                return self.tokenizer.apply_chat_template(messages, **options)
            # Some templates concatenate a tool call's arguments, and so need them as a string.
            return self.tokenizer.apply_chat_template(
                [*map(_serialize_arguments, messages)], **options
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UnusableRowError(
                f"the chat template rejects it ({summarize_error(error)})"
            ) from None


def _serialize_arguments(turn: dict[str, Any]) -> dict[str, Any]:
    def serialize(call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function") or {}
        if isinstance(function.get("arguments", ""), str):
            return call
        return call | {"function": function | {"arguments": json.dumps(function["arguments"])}}

    return (
        turn | {"tool_calls": [*map(serialize, turn["tool_calls"])]}
        if "tool_calls" in turn
        else turn
    )


@cache
def _build_date_macro() -> str:
    """Return a Jinja macro that replaces `strftime_now` and formats `_TEMPLATE_DATE`.

    transformers does not pass functions to a template, so the macro substitutes each directive.
    """
    replacements = [("%%", MARKER)]
    for directive in (f"%{flag}{code}" for flag in ("", "-", "^") for code in ascii_letters):
        with suppress(ValueError):  # a directive that this platform does not have
            replacements.append((directive, _TEMPLATE_DATE.strftime(directive)))
    return (
        "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
        f"{{% for old, new in {[*replacements, (MARKER, '%')]!a} %}}"
        "{% set result.text = result.text.replace(old, new) %}"
        "{% endfor %}{{ result.text }}{% endmacro %}\n"
    )
