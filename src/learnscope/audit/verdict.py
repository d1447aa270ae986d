"""Summarizes an audit in sentences."""

from collections.abc import Iterator
from typing import Any

from learnscope.audit.results import Audit, Verification
from learnscope.drift.report import get_estimate

_MAX_RELATIVE_MISMATCH = 0.25
_MITIGATION = (
    "To reduce it, retrain with a KL penalty, replayed keep rows or a lower learning rate "
    "(--kl-penalty, --replay and --lr of `learnscope finetune`)."
)


def generate_verdict(audit: Audit, row_count: int) -> Iterator[str]:
    data, keep = (_select_losses(audit.drift[split]) for split in ("data", "keep"))
    if keep["total_variation"] == data["total_variation"] == 0:
        yield "The two models make identical predictions."
    else:
        label = "Improvement" if data["loss_change"] < 0 else "No improvement"
        yield f"{label}: on the training rows, {_describe_change(data)}."
        if data["loss_change"] > 0:
            yield "Check that BASE comes before TUNED, and that --data is the training data."
        label = "No significant regression" if audit.damage == "none" else "Regression"
        if audit.damage != "none" and keep["accuracy_change"] == 0:
            label = "Lower confidence"
        yield (
            f"{label}: the loss increased on {audit.keep_rows_worse:,} of the {keep['rows']:,} "
            f"keep rows. Over all keep rows, {_describe_change(keep)}."
        )
    if audit.keep_sampled:
        yield (
            "The keep rows are text sampled from the base model, so any change increases their "
            "expected loss. Pass --keep with rows from your task for a more specific result."
        )
    if audit.damage == "spread":
        yield f"No suspects: the regression is spread over many training rows. {_MITIGATION}"
    elif audit.damage == "concentrated":
        yield _describe_suspects(audit, row_count)
        if audit.verification:
            yield from _describe_verification(audit.verification, keep["loss_change"])
        else:
            yield "This is an estimate from gradients. Add --verify to test it by retraining."
    if probe := audit.probe:
        yield (
            f"Probe: the base model scored {probe.base_accuracy:.0%}, where chance is "
            f"{probe.chance:.0%}. The tuned model gained {len(probe.gained)} items and lost "
            f"{len(probe.lost)}, a change of {probe.change:+.1%}."
        )


def _select_losses(drift: dict[str, Any]) -> dict[str, Any]:
    """Return a split's metrics, with the losses of its objective if that is not sft."""
    if drift.get("objective_change") is None:
        return drift
    losses = {f"{prefix}_loss": drift[f"{prefix}_objective"] for prefix in ("base", "tuned")}
    intervals = {"loss_change": drift["intervals"].get("objective_change", ())}
    losses |= {"loss_change": drift["objective_change"], "intervals": intervals}
    return drift | losses | dict.fromkeys(("base_accuracy", "accuracy_change"))


def _describe_suspects(audit: Audit, row_count: int) -> str:
    labels = {"contradicts": "contradicting a keep row", "outlier": "harming many keep rows"}
    reasons: list[str] = [suspect.reason for suspect in audit.suspects]
    counts = [f"{reasons.count(key):,} {label}" for key, label in labels.items() if key in reasons]
    return (
        f"Suspects: {len(reasons):,} of the {row_count:,} training rows ({' and '.join(counts)}). "
        f"The keep rows attributed to them account for {audit.tied_share:.0%} of the loss increase."
        + (f" The remainder is diffuse. {_MITIGATION}" if audit.tied_share < 0.5 else "")
    )


def _describe_verification(verification: Verification, loss_change: float) -> Iterator[str]:
    if verification.reproduction:
        yield verification.reproduction.describe()
    recovery, control = verification.recovery.values()
    if recovery is None or control is None:
        yield "Not verified: retraining with these settings does not increase the keep loss."
        return
    increase = verification.keep_losses["all rows"] - verification.keep_losses["base"]
    if abs(increase - loss_change) > _MAX_RELATIVE_MISMATCH * abs(loss_change):
        yield (
            f"Retraining on all rows increases the keep loss by {increase:.3g} nats, not "
            f"{loss_change:.3g}, so the training settings differ and the recovery is approximate."
        )
    label = "Verified" if (recovery.low or 0) > max(0, control.value) else "Inconclusive"
    yield (
        f"{label}: retraining without the suspects recovered {recovery:.0%} of the increase in "
        f"keep loss, and without as many random rows {control:.0%}."
    )


def _describe_change(drift: dict[str, Any]) -> str:
    text = f"the loss went from {drift['base_loss']:.3g} to {drift['tuned_loss']:.3g} nats"
    text += f", a change of {get_estimate(drift, 'loss_change'):+.3g}"
    if drift["base_accuracy"] is not None:
        text += f", and accuracy from {drift['base_accuracy']:.0%} to {drift['tuned_accuracy']:.0%}"
    return text
