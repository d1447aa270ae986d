"""Progress bars and the package logger, both on stderr."""

import logging
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm

log = logging.getLogger("learnscope")


def show_progress(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """Return a progress bar that is enabled only on a terminal or in a notebook."""
    return tqdm(items, desc=label, disable=None, leave=False, **options)
