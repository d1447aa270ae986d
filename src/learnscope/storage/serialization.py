"""Converts any value to JSON that is the same in every process."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from typing import Any

import xxhash

_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def to_json(value: Any, indent: int | None = None) -> str:
    try:
        return json.dumps(value, indent=indent, default=_convert_to_json_value, allow_nan=False)
    except ValueError:  # JSON has no NaN or infinity, so they become null
        finite_value = json.loads(
            json.dumps(value, default=_convert_to_json_value), parse_constant=lambda _: None
        )
        return json.dumps(finite_value, indent=indent)


def compute_json_digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(to_json(value).encode())


def _convert_to_json_value(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if _has_stable_string(value):
        return str(value)
    return f"<{type(value).__name__} {compute_json_digest(_extract_state(value))}>"


def _has_stable_string(value: Any) -> bool:
    """Return whether `str(value)` is independent of memory addresses and of the hash seed."""
    if isinstance(value, set | frozenset):
        return all(isinstance(item, int) for item in value)
    if isinstance(value, str | bytes | int | float | None):
        return True
    text = str(value).lower()
    has_id = f"{id(value):x}" in text or str(id(value)) in text
    return not (has_id or _MEMORY_ADDRESS.search(text))


def _extract_state(value: Any, ancestor_ids: tuple[int, ...] = ()) -> Any:
    """Return the content of `value` as JSON values that do not depend on object identity."""
    if id(value) in ancestor_ids:
        return ["cycle", ancestor_ids.index(id(value))]

    def extract_child(child: Any) -> Any:
        return _extract_state(child, (*ancestor_ids, id(value)))

    if isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        return sorted(compute_json_digest(extract_child(item)) for item in items)
    if isinstance(value, list | tuple):
        return [extract_child(item) for item in value]
    if hasattr(value, "tolist"):
        return extract_child(value.tolist())
    if hasattr(value, "getpalette"):  # a PIL image
        pixel_digest = xxhash.xxh3_64_hexdigest(value.tobytes())
        return [value.mode, value.size, value.getpalette(), pixel_digest]
    if _has_stable_string(value):
        return repr(value) if isinstance(value, str) else str(value)
    state = None
    with suppress(TypeError):  # an extension type whose state cannot be read
        state = value.__getstate__()
    return [getattr(value, "__qualname__", type(value).__qualname__), extract_child(state)]
