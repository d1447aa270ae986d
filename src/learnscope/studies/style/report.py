"""Aggregates the metrics over seeds, and builds the study's tables and figures."""

from collections.abc import Sequence
from typing import Any

from learnscope.report.figures import plot_band, plot_bars, render_figure, set_log_axis
from learnscope.report.sections import RenderedFigure, Section, Table
from learnscope.settings.studies import StyleSettings
from learnscope.stats import Estimate, estimate_mean
from learnscope.studies.style.strategies import PREFIXES, RECOMMENDED, Strategy

Summary = dict[str, dict[str, Estimate]]
METRICS = {"top1": "recall@1", "top5": "recall@5", "leakage": "leakage"}
"""The study's name for each retrieval metric."""
_FORM_TITLES = {
    "statement": "Pirate queries",
    "answer": "Answer-only queries",
    "choice": "Multiple-choice queries",
    "minority": "Facts trained in pirate style, queried in Shakespeare's",
}
_FAMILY_COLORS = {"original": "C0", "ours": "C1", "baseline": "C2", "control": "C6"}


def build_report(
    settings: StyleSettings, strategies: Sequence[Strategy], seed_metrics: Sequence[dict]
) -> tuple[dict[str, Any], list[Section]]:
    """Return the results and sections. `seed_metrics` is indexed by seed, strategy and metric."""
    strategies = [s for s in strategies if all(s.name in metrics for metrics in seed_metrics)]
    summary = {
        s.name: {m: estimate_mean([x[s.name][m] for x in seed_metrics], (0, 1)) for m in METRICS}
        for s in strategies
    }
    strategies = sorted(strategies, key=lambda s: -summary[s.name]["top1"].value)
    headline, sections = {}, []
    for form, title in _FORM_TITLES.items():
        ranking = [s for s in strategies if s.form == form]
        if ranking and form in PREFIXES:
            headline[form] = _build_headline(PREFIXES[form], ranking, summary)
        if ranking := [s for s in ranking if s.family != "dev"]:
            rows = [
                (s.name, s.family, *(f"{summary[s.name][m]:.1%}" for m in METRICS)) for s in ranking
            ]
            table = Table(title, ("Strategy", "Kind", "Top-1", "Top-5", "Leakage"), rows)
            figures = [_render_ranking(form, ranking, summary)] if form in PREFIXES else []
            sections.append(Section(title, tables=[table], figures=figures))
    sweep = Section("The sweep over k", figures=[_render_sweep(settings.components, summary)])
    seeds = dict(zip(settings.seeds, seed_metrics, strict=True))
    results = {"headline": headline, "strategies": summary, "seeds": seeds}
    return results, [_build_headline_section(headline, len(seed_metrics)), *sections, sweep]


def _build_headline(prefix: str, ranking: Sequence[Strategy], summary: Summary) -> dict[str, Any]:
    best_original = next(s.name for s in ranking if s.family == "original")
    best_on_dev = next((s.name.removeprefix("dev_") for s in ranking if s.family == "dev"), None)
    return {
        "plain": summary[f"{prefix}no_precond"]["top1"],
        "pca_chosen_on_dev": best_on_dev,
        "pca": summary[best_on_dev]["top1"] if best_on_dev else None,
        "best_original_name": best_original,
        "best_original": summary[best_original]["top1"],
        "bm25": summary[f"{prefix}bm25"]["top1"],
        "recommended": summary[prefix + RECOMMENDED]["top1"],
    }


def _build_headline_section(headline: dict[str, dict[str, Any]], seed_count: int) -> Section:
    labels = {
        "plain": "Plain cosine",
        "pca": "PCA, with k selected on dev facts",
        "best_original": "The original's best strategy",
        "bm25": "BM25",
        "recommended": "--ignore-style",
    }
    rows = [
        (label, *(f"{column[key]:.1%}" if column[key] else "" for column in headline.values()))
        for key, label in labels.items()
    ]
    note = f"Means over {seed_count} seeds, with 95% intervals." if seed_count > 1 else "One seed."
    return Section(
        "Does the best match state the same fact?",
        f"{note} The original's best strategy is selected on the test queries, which favors it. "
        "The settings of learnscope's strategies were selected on other facts.",
        [Table("Top-1 accuracy", ("Method", *(_FORM_TITLES[form] for form in headline)), rows)],
    )


def _render_ranking(form: str, ranking: Sequence[Strategy], summary: Summary) -> RenderedFigure:
    def draw_panels(accuracy: Any, leakage: Any) -> None:
        names, colors = [s.name for s in ranking], [_FAMILY_COLORS[s.family] for s in ranking]
        for axes, metric, label in ((accuracy, "top1", "Top-1"), (leakage, "leakage", "Leakage")):
            plot_bars(axes, names, [summary[name][metric] for name in names], color=colors)
            axes.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5), xlabel=label)
        leakage.set_yticks([])
        for family, color in _FAMILY_COLORS.items():
            accuracy.plot([], [], "s", color=color, label=family)
        accuracy.legend(loc="lower right")

    description = f"{_FORM_TITLES[form]}: accuracy and leakage"
    return render_figure(form, description, draw_panels, (1, 2), (8, 1 + 0.2 * len(ranking)))


def _render_sweep(components: Sequence[int], summary: Summary) -> RenderedFigure:
    def draw_panel(axes: Any) -> None:
        for name in ("pca_k{}", "pca_k{}_index", "semantic_pca_k{}", "semantic_pca_k{}_index"):
            if name.format(components[0]) in summary:
                estimates = [summary[name.format(k)]["top1"] for k in components]
                plot_band(axes, components, estimates, name.format(""))
        set_log_axis(axes, components)
        axes.set(xlabel="Components removed from each layer", ylabel="Top-1")
        axes.legend()

    return render_figure("sweep", "Top-1 accuracy against k", draw_panel)
