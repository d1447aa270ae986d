"""Formats drift as tables, figures and an HTML report."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from learnscope import distributed
from learnscope.drift.results import Drift, RowDrift
from learnscope.report.figures import plot_band, render_figure
from learnscope.report.page import write_report
from learnscope.report.sections import RenderedFigure, Section, Table, TokenHeatmap
from learnscope.stats import Estimate
from learnscope.storage.run_directory import RunDirectory

FIGURE_CAPTIONS = {"layers": "Drift of each hidden layer", "trajectory": "Drift over checkpoints"}
_TRAJECTORY_METRICS = ("forward_kl", "loss_change")
_METRIC_LABELS = {
    "forward_kl": "Forward KL",
    "reverse_kl": "Reverse KL",
    "total_variation": "Total variation",
    "distribution_l2": "Distribution L2",
    "top_agreement": "Top-1 agreement",
    "base_loss": "Loss before",
    "tuned_loss": "Loss after",
    "loss_change": "Loss change",
    "base_objective": "Objective before",
    "tuned_objective": "Objective after",
    "objective_change": "Objective change",
    "perplexity_ratio": "Perplexity ratio",
    "base_accuracy": "Accuracy before",
    "tuned_accuracy": "Accuracy after",
    "accuracy_change": "Accuracy change",
    "fisher_l2": "Fisher L2",
    "activation_l1": "Activation L1",
    "activation_l2": "Activation L2",
    "cka": "CKA",
    "cknna": "CKNNA (mutual)",
    "cknna_huh": "CKNNA (Huh et al.)",
}


@distributed.run_on_rank_zero
def save_drift(drift: Drift, run: RunDirectory) -> None:
    for split, data_drift in drift.splits.items():
        columns = {name: values.tolist() for name, values in data_drift.per_row.items()}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        run.write_json_lines(f"{split}_rows.jsonl", rows)
    write_report(run, drift.summary(), "Drift report", list(_build_sections(drift)))


def get_estimate(metrics: Mapping[str, Any], name: str) -> Estimate:
    """Return a metric and its interval, or NaN, from the fields of a `DataDrift`."""
    value = math.nan if metrics[name] is None else metrics[name]
    return Estimate(value, *metrics["intervals"].get(name, ()))


def format_metric(metrics: Mapping[str, Any], name: str, spec: str) -> str:
    return "n/a" if metrics[name] is None else format(get_estimate(metrics, name), spec)


def build_tables(drift: Drift) -> list[Table]:
    splits = drift.splits.values()
    rows = [
        (label, *(format_metric(vars(split), name, ".4g") for split in splits))
        for name, label in _METRIC_LABELS.items()
        if any(getattr(split, name) is not None for split in splits)
    ]
    for percentile, label in (("50", "median"), ("99", "99th percentile"), ("100", "maximum")):
        values = [split.forward_kl_percentiles.get(percentile) for split in splits]
        if None not in values:
            rows.append((f"Forward KL, {label}", *(f"{value:.4g}" for value in values)))
    header = ("Metric", *(f"{name} ({split.rows:,} rows)" for name, split in drift.splits.items()))
    tables = [Table(f"Drift of {drift.model}", header, rows)]
    if weights := drift.weights:
        distances = {"Weight L1": weights.l1, "Spectral norm": weights.spectral_norm}
        rows = [(label, f"{value:.4g}") for label, value in distances.items()]
        tables.append(Table("Weights", ("Metric", "Value"), rows))
    if drift.trajectory:
        columns = {"Checkpoint": [checkpoint.model for checkpoint in drift.trajectory]}
        for split in drift.splits:
            for name in _TRAJECTORY_METRICS:
                cells = [f"{mean.value:.4g}" for mean in _get_trajectory(drift, split, name)]
                columns[f"{_METRIC_LABELS[name]} on {split}"] = cells
        tables.append(Table("Trajectory", list(columns), list(zip(*columns.values(), strict=True))))
    return tables


def _get_trajectory(drift: Drift, split: str, name: str) -> list[Estimate]:
    return [get_estimate(vars(checkpoint.splits[split]), name) for checkpoint in drift.trajectory]


def _render_figures(drift: Drift) -> Iterator[RenderedFigure]:
    def plot_layers(*panels: Any) -> None:
        for axes, name in zip(panels, ("activation_l2", "cka"), strict=True):
            for split, data_drift in drift.splits.items():
                values = [getattr(layer, name) for layer in data_drift.layers]
                axes.plot(range(1, len(values) + 1), values, "o-", label=split)
            axes.set(xlabel="Hidden layer", ylabel=_METRIC_LABELS[name])
            axes.locator_params(axis="x", integer=True)
        panels[0].legend()

    def plot_trajectory(*panels: Any) -> None:
        for axes, name in zip(panels, _TRAJECTORY_METRICS, strict=True):
            for split in drift.splits:
                estimates = _get_trajectory(drift, split, name)
                plot_band(axes, range(1, len(estimates) + 1), estimates, split)
            axes.set(xlabel="Checkpoint", ylabel=f"{_METRIC_LABELS[name]} (nats)")
            axes.locator_params(axis="x", integer=True)
        panels[0].legend()

    if drift.data.layers:
        yield render_figure("layers", FIGURE_CAPTIONS["layers"], plot_layers, (1, 2), (8, 3))
    if drift.trajectory:
        caption = FIGURE_CAPTIONS["trajectory"]
        yield render_figure("trajectory", caption, plot_trajectory, (1, 2), (8, 3))


def _build_heatmap(row: RowDrift) -> TokenHeatmap:
    losses = f"loss {row.base_loss:.3g} → {row.tuned_loss:.3g}"
    caption = f"Row {row.row} · drift {row.change:.3g} · {losses}"
    scores = [-change for change in row.token_loss_changes]
    return TokenHeatmap(caption, row.tokens or [row.text], scores or [0.0])


def _build_sections(drift: Drift) -> Iterator[Section]:
    notes = ["Means over scored tokens, in nats, with 95% intervals over rows.", *drift.notes]
    yield Section("Summary", " ".join(notes), build_tables(drift), list(_render_figures(drift)))
    header = ("Context", "Token", "Row", "Drift", "Base predicts", "Tuned predicts")
    for split, data_drift in drift.splits.items():
        tokens = [
            (t.context[-60:], t.token, t.row, f"{t.change:.3g}", t.base_top, t.tuned_top)
            for t in data_drift.most_changed_tokens
        ]
        yield Section(
            f"Most changed rows of {split}",
            "Blue tokens became more likely, and orange tokens less likely.",
            [Table("Most changed tokens", header, tokens)] if tokens else [],
            heatmaps=[_build_heatmap(row) for row in data_drift.most_changed_rows],
        )
    if drift.weights:
        layers = sorted(drift.weights.layers, key=lambda layer: -(layer.spectral_norm or 0))[:15]
        rows = [(w.name, f"{w.spectral_norm or 0:.3g}", f"{w.l1:.3g}") for w in layers]
        table = Table("Most changed weights", ("Parameter", "Spectral norm", "Weight L1"), rows)
        yield Section(table.title, tables=[table])
