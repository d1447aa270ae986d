"""Finds and compares work that version 0.1 stored under a shorter model fingerprint."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from learnscope.storage.serialization import to_json

_FINGERPRINT = re.compile(r"([0-9a-f]{32})\+[0-9a-f]{16}")


def strip_configuration(text: str) -> str:
    """Reduce each model fingerprint in `text` to its weights digest.

    Version 0.1 stored only that digest, so this gives the key under which it stored its work.
    """
    return _FINGERPRINT.sub(r"\1", text)


def compute_key_digests(
    key: Any, hash_function: Callable[[bytes], str] = xxhash.xxh3_64_hexdigest
) -> tuple[str, str]:
    """Return the digest of `key`, and the digest that version 0.1 computed for the same work."""
    serialized = to_json(key)
    legacy = strip_configuration(serialized)
    return hash_function(serialized.encode()), hash_function(legacy.encode())


def resolve_keyed_name(directory: Path | None, template: str, key: Any) -> str:
    """Return the name of `key`'s entry, or the name that version 0.1 used if only that exists."""
    current, legacy = (template.format(digest) for digest in compute_key_digests(key))
    if directory and any(directory.glob(f"{legacy}*")) and not any(directory.glob(f"{current}*")):
        return legacy
    return current


def resolve_model_directory(parent: Path, name: str, fingerprint: str) -> Path:
    """Return the directory for one model's results, or the one that version 0.1 wrote."""
    legacy = parent / f"{name}-{fingerprint[:8]}"
    return legacy if legacy.exists() else legacy.with_name(f"{legacy.name}-{fingerprint[-8:]}")


def describe_difference(name: str, stored_value: Any, value: Any) -> str | None:
    """Return what differs between a stored input hash and the current one, or None."""
    stored, current = to_json(stored_value), to_json(value)
    if stored in (current, strip_configuration(current)):
        return None
    if strip_configuration(stored) == strip_configuration(current):
        model_role = name.split()[0]
        return f"{model_role} config, adapter config, tokenizer or task"
    return name
