"""Builds the tables, figures and report sections of a probe."""

import math
from collections.abc import Sequence
from typing import Any

from learnscope.probe.results import ModelProbe, ProbeResult
from learnscope.report import figures
from learnscope.report.sections import RenderedFigure, Section, Table

_MAX_LISTED_ERRORS = 15


def build_tables(result: ProbeResult) -> list[Table]:
    header, rows = ("Model", "Accuracy (95% interval)", "Chance", "Majority", "Items"), []
    for probe in result.models:
        accuracies = (f"{value:.1%}" for value in (probe.estimate, probe.chance, probe.majority))
        rows.append((probe.model, *accuracies, sum(not item.problem for item in probe.items)))
    changes = [(name, f"{change:+.1%}") for name, change in result.changes.items()]
    tables = [
        Table("Zero-shot", header, rows),
        Table(f"Against {result.models[0].model}", ("Model", "Change"), changes),
        build_wording_table("Wordings", result.models),
    ]
    if result.curves:
        tables.append(build_curve_table("Accuracy (%) by training size", result.models))
    return [table for table in tables if table.rows]


def describe_probe(probe: ModelProbe) -> list[str]:
    lines = [f"{probe.model}: {probe.verdict}"]
    if probe.constant_answer is not None:
        lines.append(
            f"It answers {probe.constant_answer!r} to every item, "
            "so its zero-shot accuracy is only the frequency of that answer."
        )
    return lines


def build_wording_table(title: str, probes: Sequence[ModelProbe]) -> Table:
    rows = [(p.model, text, f"{value:.1%}") for p in probes for text, value in p.wordings.items()]
    return Table(title, ("Model", "Wording", "Accuracy"), rows)


def build_curve_table(title: str, probes: Sequence[ModelProbe]) -> Table:
    def format_cell(value: float | None) -> str:
        return "" if value is None else f"{100 * value:.1f}"

    sizes = sorted({size for probe in probes for curve in probe.curves for size in curve.sizes})
    rows = []
    for probe in probes:
        for curve in probe.curves:
            means = {size: mean.value for size, mean in zip(curve.sizes, curve.means, strict=True)}
            zero_shot = probe.accuracy if curve.name in ("mlp", "linear") else None
            cells = [format_cell(value) for value in (zero_shot, *map(means.get, sizes))]
            cells += [f"{curve.ws:.1%}".replace("%", ""), format_cell(curve.max)]
            rows.append((probe.model, curve.name, *cells, format_cell(curve.language_sensitivity)))
    return Table(title, ("Model", "Curve", "0", *map(str, sizes), "WS", "MAX", "Sensitivity"), rows)


def render_curves(name: str, probe: ModelProbe) -> RenderedFigure:
    def plot_curves(axes: Any) -> None:
        for curve in probe.curves:
            figures.plot_band(axes, curve.sizes, curve.means, curve.name)
        baseline = max(probe.chance, probe.majority)
        axes.axhline(probe.accuracy, color="k", linestyle="--", linewidth=1, label="zero-shot")
        axes.axhline(baseline, color="0.6", linestyle=":", label="baseline")
        figures.set_log_axis(axes, probe.curves[0].sizes)
        axes.set(title=probe.model, xlabel="Training examples", ylabel="Accuracy", ylim=(0, 1.02))
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    description = f"Learning curves of {probe.model}, with 95% bands"
    return figures.render_figure(name, description, plot_curves, size=(8, 3.6))


def build_sections(result: ProbeResult) -> list[Section]:
    sections = [Section("Summary", result.scoring, build_tables(result))]
    for index, probe in enumerate(result.models):
        text = " ".join(describe_probe(probe)).removeprefix(f"{probe.model}: ")
        errors = _build_error_table(probe)
        plots = [render_curves(f"curves-{index}", probe)] if probe.curves else []
        sections.append(Section(probe.model, text, [errors] if errors.rows else [], plots))
    return sections


def _build_error_table(probe: ModelProbe) -> Table:
    errors = [
        (math.exp(max(item.log_probs)), item)
        for item in probe.items
        if item.log_probs and item.prediction != item.answer
    ]
    rows = []
    for probability, item in sorted(errors, key=lambda error: -error[0])[:_MAX_LISTED_ERRORS]:
        prediction, answer = item.choices[item.prediction or 0], item.choices[item.answer or 0]
        rows.append((item.question[:200], item.row, prediction, f"{probability:.0%}", answer))
    header = ("Question", "Row", "Prediction", "Probability", "Answer")
    return Table("Most confident zero-shot errors", header, rows)
