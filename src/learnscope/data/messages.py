"""Normalizes chat messages from the OpenAI, ShareGPT and Alpaca schemas."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from learnscope.data.readers import normalize_column_name
from learnscope.data.values import (
    UnusableRowError,
    coerce_text,
    decode_json,
    get_column_value,
    parse_list,
)

Messages = list[dict[str, Any]]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "function_call")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def decode_messages(value: Any) -> Any:
    """Return one message, or messages in JSON, as a list. Return any other value unchanged."""
    if not isinstance(value, str):
        return [value] if isinstance(value, Mapping) else value
    turns = decode_json(value) if value.lstrip().startswith(("[", "{")) else []
    turns = [turns] if isinstance(turns, Mapping) else turns
    with suppress(UnusableRowError):  # a reply may itself be JSON
        if turns and isinstance(turns, list) and _parse_turn(turns[0])["role"] in _KNOWN_ROLES:
            return turns
    return value


def parse_messages(value: Any, converts_tool_turns: bool = True) -> Messages:
    turns = [_parse_turn(turn) for turn in parse_list(value, "messages")]
    return [*map(_convert_tool_turn, turns)] if converts_tool_turns else turns


def parse_context(values: Mapping[str, Any]) -> Messages:
    """Return the turns that a `system` column and Alpaca's `history` put before the prompt."""
    turns = [{"role": "system", "content": values["system"]}] if "system" in values else []
    for exchange in parse_list(values.get("history", []), "history"):
        if isinstance(exchange, Mapping):
            turns.append(dict(exchange))
        elif len(texts := parse_list(exchange, "history")) == 2:
            turns += [
                {"role": "user", "content": texts[0]},
                {"role": "assistant", "content": texts[1]},
            ]
        else:
            raise UnusableRowError("an entry of its `history` is not a [prompt, reply] pair")
    return parse_messages(turns)


def format_turn(turn: Mapping[str, Any]) -> str:
    """Return a turn's reasoning, text and tool calls as plain text."""
    calls = (get_column_value(call, "function") or call for call in turn.get("tool_calls", ()))
    reasoning = next((turn[key] for key in REASONING_KEYS if key in turn), "")
    texts = [reasoning, turn["content"], *(json.dumps(call, default=str) for call in calls)]
    return "\n".join(text for text in texts if isinstance(text, str) and text)


def _parse_turn(turn: Any) -> dict[str, Any]:
    if not isinstance(turn := decode_json(turn), Mapping):  # `datasets` may store a turn as JSON
        raise UnusableRowError("a message is not an object with `role` and `content`")
    turn = {normalize_column_name(key): item for key, item in turn.items() if item is not None}
    if "role" not in turn and {"from", "value"} <= set(turn):
        speaker = coerce_text(turn.pop("from")).lower()
        turn["role"], turn["content"] = _SHAREGPT_ROLES.get(speaker, speaker), turn.pop("value")
    if "role" not in turn:
        raise UnusableRowError(f"a message has {', '.join(turn)} instead of `role` and `content`")
    if "tool_calls" in turn:
        turn["tool_calls"] = [*map(decode_json, parse_list(turn["tool_calls"], "tool_calls"))]
    content = turn.get("content", "")
    if isinstance(content, list):
        content = "".join(_parse_content_block(block, turn) for block in content)
    elif isinstance(content, Mapping):  # a tool's result
        content = json.dumps(content, default=str)
    return turn | {"role": coerce_text(turn["role"]).lower(), "content": coerce_text(content)}


def _convert_tool_turn(turn: dict[str, Any]) -> dict[str, Any]:
    """Convert ShareGPT's `function_call` and `observation` turns to OpenAI's."""
    if turn["role"] == "observation":
        return turn | {"role": "tool"}
    if turn["role"] != "function_call":
        return turn
    calls = decode_json(turn["content"])
    calls = [calls] if isinstance(calls, Mapping) else parse_list(calls, "function_call")
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return turn | {"role": "assistant", "content": "", "tool_calls": tool_calls}


def _parse_content_block(block: Any, turn: dict[str, Any]) -> str:
    """Return a block's text. A reasoning block is moved to `turn` instead."""
    if isinstance(block, str):
        return block
    kind = coerce_text(get_column_value(block, "type") or "text")
    if kind not in REASONING_KEYS and not kind.endswith("text"):
        raise UnusableRowError(f"it has a content block of type {kind}, and only text is supported")
    texts = (get_column_value(block, key) for key in ("text", "value", kind))
    text = coerce_text(next((text for text in texts if text is not None), None))
    if kind in REASONING_KEYS:  # templates differ in the key that they read
        turn["reasoning_content"] = turn["thinking"] = text
        return ""
    return text
