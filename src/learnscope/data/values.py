"""Reads typed values from a record's columns, whatever the file format made of them."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from learnscope.data.readers import normalize_column_name

_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class UnusableRowError(Exception):
    """This row cannot be scored. It keeps its index and is reported."""

    text = ""
    """The row's text, if it could be parsed."""


def get_column_value(record: Any, name: str) -> Any:
    """Return the value of column `name`, compared case-insensitively, or None."""
    items, name = record.items() if isinstance(record, Mapping) else (), normalize_column_name(name)
    return next((value for key, value in items if normalize_column_name(key) == name), None)


def has_value(record: Any, *names: str) -> bool:
    """Return whether any of the columns `names` is present and not blank."""
    return any(not is_blank(get_column_value(record, name)) for name in names)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def coerce_text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UnusableRowError(f"it has a {type(value).__name__} instead of text")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise UnusableRowError("its text has an unpaired surrogate") from None


def parse_boolean(value: Any) -> bool | None:
    return _BOOLEANS.get(str(value).strip().casefold())


def parse_number(record: Any, column: str) -> float:
    value = get_column_value(record, column)
    # A comma before exactly three digits could also separate thousands.
    text = (
        re.sub(r",(?!\d{3}$)", ".", value.strip().replace("\u2212", "-"))
        if isinstance(value, str)
        else value
    )
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(text)):
            return number
    raise UnusableRowError(f"its `{column}` is {value!r}, which is not a finite number")


def decode_json(value: Any) -> Any:
    """Return the value of a table's cell that contains JSON, and any other value unchanged."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def parse_list(value: Any, name: str) -> list[Any]:
    items = decode_json(value.tolist() if hasattr(value, "tolist") else value)
    if not isinstance(items, list | tuple):
        raise UnusableRowError(f"its `{name}` is not a {'JSON ' * isinstance(value, str)}list")
    return list(items)
