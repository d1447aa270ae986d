"""Finds a run's input files from another working directory, or after the project has moved."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from learnscope.errors import LearnscopeError


def locate_input(stored_name: str, anchors: Sequence[Path], is_match: Callable[[str], bool]) -> str:
    """Return the current path of `stored_name`, or `stored_name` itself if there is none.

    Each suffix of an absolute path, or a whole relative path, is tried under each anchor
    and its ancestors. `is_match` selects among several candidates; the caller verifies the result.
    """
    stored_path = Path(stored_name).expanduser()
    parts = stored_path.parts
    starts = range(1, len(parts)) if stored_path.is_absolute() else [0]
    roots = [root for anchor in anchors for root in (anchor.resolve(), *anchor.resolve().parents)]
    paths = [stored_path, *(root.joinpath(*parts[start:]) for start in starts for root in roots)]
    candidates: dict[Path, str] = {}
    for path in paths:
        with suppress(OSError):
            # A symlink is not resolved, because its suffix determines the file format.
            candidates.setdefault(path.resolve(strict=True), str(path.absolute()))
    for candidate in candidates.values() if len(candidates) > 1 else ():
        with suppress(LearnscopeError):
            if is_match(candidate):
                return candidate
    return next(iter(candidates.values()), stored_name)


def is_missing_path(source: object) -> bool:
    """Return whether `source` is a recorded local path at which nothing exists."""
    return isinstance(source, str) and Path(source).is_absolute() and not Path(source).exists()
