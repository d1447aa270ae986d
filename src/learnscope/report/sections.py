"""Report content as data, shared by the HTML, terminal and JSON outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    figures: Sequence["RenderedFigure"] = ()
    matches: Sequence[Any] = ()
    heatmaps: Sequence["TokenHeatmap"] = ()


@dataclass(frozen=True)
class TokenHeatmap:
    """A text whose tokens are blue where their score is positive, and orange where negative."""

    caption: str
    tokens: Sequence[str]
    scores: Sequence[float]


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    """The file's name without its suffix."""
    description: str
    png: bytes
