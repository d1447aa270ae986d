"""Splits a preference pair into two records with a common prompt."""

from collections.abc import Mapping
from typing import Any

from learnscope.data.messages import decode_messages
from learnscope.data.readers import normalize_column_name
from learnscope.data.render import measure_common_prefix
from learnscope.data.rows import CHAT_COLUMNS, PROMPT_COLUMNS
from learnscope.data.values import UnusableRowError, coerce_text, has_value, is_blank

PAIR_COLUMNS = ("chosen", "rejected")
IMPLICIT_PROMPT_KEY = "has_implicit_prompt"
_OTHER_SCHEMAS = (*CHAT_COLUMNS, "text", "input_ids", "labels", "attention_mask")


def is_pair(record: Any) -> bool:
    return has_value(record, *PAIR_COLUMNS, "chosen_ids")


def split_pair(record: Any, prompt_column: str | None = None) -> list[dict[str, Any]]:
    """Return the chosen and the rejected reply, each as a record with a prompt and a completion."""
    items = record.items() if isinstance(record, Mapping) else ()
    values = {normalize_column_name(name): value for name, value in items if not is_blank(value)}
    common = {name: value for name, value in values.items() if name not in _OTHER_SCHEMAS}
    if "chosen_ids" in values and "rejected_ids" in values:
        return [common | {"completion_ids": values[f"{name}_ids"]} for name in PAIR_COLUMNS]
    if missing := [name for name in PAIR_COLUMNS if name not in values]:
        raise UnusableRowError(f"its `{missing[0]}` is empty")
    replies = [decode_messages(values[name]) for name in PAIR_COLUMNS]
    if (is_chat := isinstance(replies[0], list)) != isinstance(replies[1], list):
        raise UnusableRowError("one of `chosen` and `rejected` is a chat, and the other is text")
    replies = replies if is_chat else [*map(coerce_text, replies)]
    turns = next((values[name] for name in CHAT_COLUMNS if name in values), None)
    has_prompt = has_value(values, *PROMPT_COLUMNS, prompt_column or "prompt")
    # Some datasets repeat the prompt in both replies, beside a plain copy of it.
    repeats_prompt = is_chat and min(map(len, replies)) > 1 and replies[0][0] == replies[1][0]
    if repeats_prompt and not isinstance(decode_messages(values.get("prompt")), list):
        has_prompt, turns = False, None
    if turns is not None and not has_prompt:
        common["prompt"] = turns
    elif not has_prompt:
        length = _find_prompt_length(*replies)
        common.pop(normalize_column_name(prompt_column or "prompt"), None)
        common["prompt"], replies = replies[0][:length], [reply[length:] for reply in replies]
        common[IMPLICIT_PROMPT_KEY] = True
    return [common | {"completion": reply} for reply in replies]


def _find_prompt_length(chosen: Any, rejected: Any) -> int:
    """Return the length of an implicit prompt, as `trl.extract_prompt` finds it."""
    shortest = min(len(chosen), len(rejected))
    if (length := measure_common_prefix(chosen, rejected)) == shortest:
        return shortest - 1
    return length - (chosen[length - 1 : length] == " ")
