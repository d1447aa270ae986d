"""Orders checkpoints by step. A shell glob lists checkpoint-114 before checkpoint-40."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from learnscope.progress import log

_NUMBERED_CHECKPOINT = re.compile(
    r"(.*(?<![a-z])(?:checkpoint|ckpt|step|epoch|iter|iteration)s?[-_=]?)(\d+)(.*)", re.IGNORECASE
)
_EPOCH_PREFIX = re.compile(r"epoch[-_=]?\d+(?=[-_]step)")  # as in epoch=2-step=80
_FINAL_MODEL = re.compile(r"(?<![a-z])(final|last)(?![a-z])", re.IGNORECASE)


def sort_checkpoints[T](sources: Sequence[T]) -> list[T]:
    """Sort each series of paths that differ only in a step number, within the series' positions.

    A directory that contains the series, or has `final` or `last` in its name, is moved after it.
    All other sources keep their order.
    """
    paths = {
        index: Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100
        for index, source in enumerate(sources)
        if isinstance(source, str | os.PathLike)
    }
    series: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for index, path in paths.items():
        if match := _NUMBERED_CHECKPOINT.fullmatch(str(path)):
            series[_EPOCH_PREFIX.sub("", match[1]), match[3]][index] = int(match[2])
    positions: list[float] = list(range(len(sources)))
    for steps in series.values():
        for position, index in zip(steps, sorted(steps, key=steps.__getitem__), strict=True):
            positions[index] = position
    for steps in series.values():
        last_index = max(steps)
        for index, path in paths.items():
            is_named_final = len(steps) > 1 and _FINAL_MODEL.search(path.name)
            if index not in steps and (path in paths[last_index].parents or is_named_final):
                positions[index] = max(positions[index], last_index + 0.5)
    order = sorted(range(len(sources)), key=positions.__getitem__)
    if order != sorted(order):
        names = [paths[index].name for index in order if index in paths]
        log.info("Checkpoints in step order: %s.", ", ".join(names))
    return [sources[index] for index in order]
