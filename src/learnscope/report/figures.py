"""Renders figures without pyplot, so the caller's figures and backend are unaffected."""

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from learnscope.report.sections import RenderedFigure

if TYPE_CHECKING:
    from learnscope.stats import Estimate

# The Okabe-Ito palette, which is colorblind-safe.
_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"]


def render_figure(
    name: str,
    description: str,
    draw: Callable[..., Any],
    panels: tuple[int, int] = (1, 1),
    size: tuple[float, float] = (7, 4),
) -> RenderedFigure:
    """Call `draw` with one Axes per panel, and return the figure as a PNG."""
    import matplotlib
    from cycler import cycler
    from matplotlib.figure import Figure

    style: Any = {
        "axes.prop_cycle": cycler(color=_COLORS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "font.size": 9,
        "text.parse_math": False,  # labels may contain user text
    }
    with matplotlib.rc_context(style):
        figure = Figure(figsize=size, layout="constrained")
        draw(*figure.subplots(*panels, squeeze=False).flat)
        stream = io.BytesIO()
        figure.savefig(stream, format="png", dpi=120)
    return RenderedFigure(name, description, stream.getvalue())


def get_bounds(estimates: Sequence["Estimate"]) -> tuple[list[float], list[float], list[float]]:
    """Return the values, lower bounds and upper bounds. A missing bound equals the value."""
    return (
        [e.value for e in estimates],
        [e.value if e.low is None else e.low for e in estimates],
        [e.value if e.high is None else e.high for e in estimates],
    )


def plot_band(
    axes: Any,
    x: Sequence[float],
    estimates: Sequence["Estimate"],
    label: str,
    line_style: str = "-",
) -> None:
    values, lows, highs = get_bounds(estimates)
    (line,) = axes.plot(x, values, linestyle=line_style, marker="o", markersize=3, label=label)
    axes.fill_between(x, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)


def plot_bars(axes: Any, y: Any, estimates: Sequence["Estimate"], **style: Any) -> None:
    values, lows, highs = get_bounds(estimates)
    lower_errors = [max(0.0, value - low) for value, low in zip(values, lows, strict=True)]
    upper_errors = [max(0.0, high - value) for value, high in zip(values, highs, strict=True)]
    axes.barh(y, values, xerr=[lower_errors, upper_errors], error_kw={"linewidth": 0.8}, **style)


def set_log_axis(axes: Any, ticks: Sequence[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
