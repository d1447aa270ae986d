"""The audit's HTML report, whose size is bounded for any input size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from learnscope.audit.results import Audit, ProbeChange, Verification
from learnscope.drift.report import FIGURE_CAPTIONS, format_metric
from learnscope.report.page import render_page
from learnscope.report.sections import RenderedFigure, Section, Table

_MAX_TOKENS, _MAX_REGRESSIONS, _MAX_SUSPECTS = 160, 50, 100
_METRIC_LABELS = {
    "forward_kl": "Forward KL (nats)",
    "loss_change": "Loss change (nats)",
    "top_agreement": "Top-1 agreement",
    "cka": "CKA of the last layer",
}


def render_audit_page(audit: Audit, config: Mapping[str, Any], figure_directory: Path) -> str:
    sections = [_build_verification_section(audit.verification)] if audit.verification else []
    sections += [_build_probe_section(audit.probe)] if audit.probe else []
    sources = config["base"], config["tuned"][-1], config["data"]
    return render_page(
        "audit",
        audit=audit,
        names=[Path(str(name or "an in-memory model")).name.partition("@")[0] for name in sources],
        cleaned=audit.cleaned and Path(audit.cleaned).name,
        regressions=audit.regressions[:_MAX_REGRESSIONS],
        suspects=audit.suspects[:_MAX_SUSPECTS],
        sections=[*sections, _build_drift_section(audit.drift, figure_directory)],
        select_excerpt=_select_excerpt,
    )


def _select_excerpt(tokens: list[str], scores: list[float]) -> tuple[list[str], list[float]]:
    """Return the tokens around the highest score, and their negated scores."""
    start = max(0, min(int(np.argmax(scores)) - _MAX_TOKENS // 2, len(tokens) - _MAX_TOKENS))
    stop = start + _MAX_TOKENS
    prefix, suffix = ["… "] * (start > 0), [" …"] * (stop < len(tokens))
    negated = [0.0] * len(prefix) + [-score for score in scores[start:stop]] + [0.0] * len(suffix)
    return [*prefix, *tokens[start:stop], *suffix], negated


def _build_drift_section(drift: Mapping[str, Any], figure_directory: Path) -> Section:
    data, keep = drift["data"], drift["keep"]
    header = "Metric", f"Training rows ({data['rows']:,})", f"Keep rows ({keep['rows']:,})"
    rows = [
        (label, format_metric(data, name, ".3g"), format_metric(keep, name, ".3g"))
        for name, label in _METRIC_LABELS.items()
    ]
    figures = [
        RenderedFigure(name, caption, path.read_bytes())
        for name, caption in FIGURE_CAPTIONS.items()
        if (path := figure_directory / f"{name}.png").exists()
    ]
    return Section("Drift", "", [Table("Drift", header, rows)], figures)


def _build_verification_section(verification: Verification) -> Section:
    rows = []
    for name, loss in verification.keep_losses.items():
        recoveries = verification.recovery.get(name), verification.tied_recovery.get(name)
        cells = ("" if recovery is None else f"{recovery:.0%}" for recovery in recoveries)
        rows.append((name.capitalize(), f"{loss:.4g}", *cells))
    header = "Model", "Keep loss", "Recovery", "Recovery on attributed rows"
    table = Table("Verification by retraining", header, rows)
    return Section(table.title, f"Training settings: {verification.recipe}.", [table])


def _build_probe_section(probe: ProbeChange) -> Section:
    labels = {"known": "Correct before and after", "gained": "Gained", "lost": "Lost"}
    rows = [
        (label, len(getattr(probe, group)), " · ".join(probe.examples[group][:2]))
        for group, label in labels.items()
    ]
    text = f"Accuracy changed from {probe.base_accuracy:.0%} to {probe.tuned_accuracy:.0%}."
    return Section("Probe", text, [Table("Probe", ("Items", "Count", "Examples"), rows)])
