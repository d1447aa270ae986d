"""The user-facing exception, and helpers for its messages."""

import importlib
from types import ModuleType


class LearnscopeError(Exception):
    """An error in the inputs or the environment. The message states the cause and the fix."""


def import_extra(name: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or raise an error with its install command."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise LearnscopeError(
            f"{purpose} requires the `{name}` package. Run: pip install {package or name}"
        ) from error


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`'s message, for quoting in another message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
