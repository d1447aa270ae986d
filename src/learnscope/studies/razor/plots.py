"""Figure 3, Table 1 and the four CKNNA plots."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from learnscope.report.figures import plot_bars, render_figure
from learnscope.report.sections import Section, Table
from learnscope.stats import Estimate
from learnscope.studies.razor.analysis import TABLE_1, TARGET_ACCURACY, get_column, list_checkpoints

_METHOD_LABELS = {
    "sft1": "SFT-1",
    "sft2": "SFT-2",
    "oracle": "Oracle SFT",
    "grpo": "GRPO",
    "grpo_kl": "GRPO+KL",
}
_KL_LABEL = "Forward KL on the new task (nats)"
_FORGETTING_LABEL = "Forgetting (old accuracy lost)"


def build_forgetting_section(runs: list[dict], summary: dict[str, Any]) -> Section:
    rows = [
        (_METHOD_LABELS[method], "never learned" if accuracy is None else f"{accuracy:.3f}")
        for method, accuracy in summary["best_old_accuracy_once_learned"].items()
    ]
    plot = partial(_plot_figure_3, list_checkpoints(runs))
    return Section(
        "Learning against forgetting",
        f"{summary['runs']} runs and {summary['checkpoints']} checkpoints, from a base with "
        f"{summary['base']['new']:.3f} on parity, {summary['base']['old']:.3f} on Fashion-MNIST.",
        [Table(f"Best old accuracy at {TARGET_ACCURACY:.0%} parity", ("Method", "Accuracy"), rows)],
        [render_figure("figure3", "Accuracy, KL and forgetting", plot, (1, 3), (11, 3.6))],
    )


def build_predictor_section(fits: dict[str, Any]) -> Section:
    rows = []
    for name, (label, paper_r_squared) in TABLE_1.items():
        old_task_fit = fits[name.replace("_new", "_old")]
        values = fits[name]["r_squared"], fits[name]["spearman"], old_task_fit["r_squared"]
        cells = ["n/a" if value is None else f"{value:.2f}" for value in values]
        rows.append((label, paper_r_squared, *cells[:2], cells[2] if name.endswith("_new") else ""))
    header = ("Predictor", "Paper's R²", "R²", "Spearman", "R² on old-task inputs")
    return Section(
        "Predictors of forgetting",
        "A quadratic fit over all checkpoints, with 95% intervals from resampling runs.",
        [Table("Predictors of forgetting", header, rows)],
        [render_figure("table1", "R squared of each predictor", partial(_plot_table_1, fits))],
    )


def build_trajectory_section(runs: list[dict], probe: str) -> Section:
    plots = {
        "cknna_by_method": ("Mean and standard deviation per method", _plot_by_method),
        "cknna_by_run": ("Each run, colored by its forgetting", _plot_by_run),
        "cknna_by_quartile": ("Means per quartile of forgetting", _plot_by_quartile),
        "cknna_final": ("Final CKNNA against forgetting", _plot_final_cknna),
    }

    def draw_panel(title: str, plot: Any, axes: Any) -> None:
        ylabel = f"CKNNA to the base ({probe} images)"
        axes.set(title=title, xlabel="Fraction of training", ylabel=ylabel)
        plot(axes, runs, f"cknna_{probe}")

    figures = [
        render_figure(name, title, partial(draw_panel, title, plot), size=(6, 3.6))
        for name, (title, plot) in plots.items()
    ]
    return Section("Representation drift", "Last hidden layer, k = 10.", figures=figures)


def _group_by_method(rows: list[dict]) -> Iterator[tuple[list[dict], dict[str, str]]]:
    for index, (method, label) in enumerate(_METHOD_LABELS.items()):
        if method_rows := [row for row in rows if row["method"] == method]:
            yield method_rows, {"label": label, "color": f"C{index}"}


def _plot_figure_3(rows: list[dict], pareto: Any, forgetting: Any, learning: Any) -> None:
    for method_rows, style in _group_by_method(rows):
        new, old = get_column(method_rows, "accuracy_new"), get_column(method_rows, "accuracy_old")
        kl, order = get_column(method_rows, "forward_kl_new"), np.lexsort((-old, -new))
        frontier = order[old[order] >= np.maximum.accumulate(old[order])]
        pareto.plot(new[frontier], old[frontier], **style)
        marker_style = {"s": 6, "alpha": 0.4, "color": style["color"], "linewidths": 0}
        pareto.scatter(new, old, **marker_style)
        forgetting.scatter(kl, get_column(method_rows, "forgetting"), **marker_style)
        learning.scatter(kl, new, **marker_style)
    kl = get_column(rows, "forward_kl_new")
    fit = np.polynomial.Polynomial.fit(kl, get_column(rows, "forgetting"), 2)
    forgetting.plot(*fit.linspace(), "k--", linewidth=1, label="Quadratic fit")
    pareto.set(xlabel="New-task accuracy", ylabel="Old-task accuracy")
    forgetting.set(xlabel=_KL_LABEL, ylabel=_FORGETTING_LABEL)
    learning.set(xlabel=_KL_LABEL, ylabel="New-task accuracy")
    pareto.legend()
    forgetting.legend()


def _plot_table_1(fits: dict[str, Any], axes: Any) -> None:
    positions, (labels, paper_values) = np.arange(len(TABLE_1)), zip(*TABLE_1.values(), strict=True)
    estimates = [fits[name]["r_squared"] or Estimate(0.0) for name in TABLE_1]
    plot_bars(axes, positions - 0.2, estimates, height=0.4, label="This run")
    axes.barh(positions + 0.2, paper_values, 0.4, color="0.7", label="Paper")
    axes.set(xlim=(0, 1), xlabel="R² for forgetting", yticks=positions, yticklabels=labels)
    axes.invert_yaxis()
    axes.legend(loc="lower right")


def _get_trajectory(run: dict, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """Return training fractions and CKNNA values, starting from 1 at the base model."""
    values = np.append(1.0, get_column(run["checkpoints"], metric))
    return np.linspace(0, 1, len(values)), values


def _plot_mean(axes: Any, runs: list[dict], metric: str, show_std: bool, **style: Any) -> None:
    x = np.linspace(0, 1, 5)  # runs of any number of epochs have checkpoints at these fractions
    trajectories = np.array([np.interp(x, *_get_trajectory(run, metric)) for run in runs])
    mean, std = np.nanmean(trajectories, axis=0), np.nanstd(trajectories, axis=0)
    axes.plot(x, mean, "o-", markersize=3, **style)
    if show_std:
        axes.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.12, linewidth=0)
    axes.legend()


def _plot_by_method(axes: Any, runs: list[dict], metric: str) -> None:
    for method_runs, style in _group_by_method(runs):
        _plot_mean(axes, method_runs, metric, show_std=True, **style)


def _plot_by_run(axes: Any, runs: list[dict], metric: str) -> None:
    from matplotlib.collections import LineCollection

    trajectories = [np.column_stack(_get_trajectory(run, metric)) for run in runs]
    forgetting = get_column(list_checkpoints(runs, last_only=True), "forgetting")
    lines = axes.add_collection(LineCollection(trajectories, array=forgetting, linewidths=0.7))
    axes.autoscale()
    axes.figure.colorbar(lines, label=_FORGETTING_LABEL)


def _plot_by_quartile(axes: Any, runs: list[dict], metric: str) -> None:
    forgetting = get_column(list_checkpoints(runs, last_only=True), "forgetting")
    for indices in np.array_split(np.argsort(forgetting), min(4, len(runs))):
        label = f"Forgetting {forgetting[indices[0]]:.2f} to {forgetting[indices[-1]]:.2f}"
        _plot_mean(axes, [runs[index] for index in indices], metric, show_std=False, label=label)


def _plot_final_cknna(axes: Any, runs: list[dict], metric: str) -> None:
    for rows, style in _group_by_method(list_checkpoints(runs, last_only=True)):
        axes.scatter(get_column(rows, "forgetting"), get_column(rows, metric), s=12, **style)
    axes.set(xlabel=_FORGETTING_LABEL)
    axes.legend()
