"""Learning curves, their controls, and the verdict on them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from learnscope import stats
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_merged
from learnscope.probe import controls
from learnscope.probe.items import MASK, Item
from learnscope.probe.learners import Learner
from learnscope.probe.results import Curve
from learnscope.progress import log
from learnscope.settings.probe import PAPER_SIZES, Control, Method, ProbeSettings
from learnscope.stats import Estimate
from learnscope.train.schedule import fork_seeded_rng

_PAPER_WEIGHTS = (0.23, 0.20, 0.17, 0.14, 0.11, 0.08, 0.07)
_MIN_MARGIN = 0.2  # a fraction of `1 - baseline`
_MAX_QUICK_SIZE = 500


def resolve_methods(settings: ProbeSettings, items: Sequence[Item]) -> tuple[Method, ...]:
    has_mask = any(MASK in item.question for item in items)
    return settings.methods or (("mlp", "linear") if has_mask else ("qa",))


def resolve_controls(settings: ProbeSettings, items: Sequence[Item]) -> list[Control]:
    has_arguments = any(item.arguments for item in items)
    if settings.arguments and not has_arguments:
        raise LearnscopeError(f"--arguments {settings.arguments!r} matches in no question.")
    available: list[Control] = ["no-language", "no-language-tested"] if has_arguments else []
    if settings.keywords:
        controls.perturb_keywords(items, settings.keywords)  # raises if no keyword occurs
        available.append("perturbed")
    for control in set(settings.controls or ()) - {*available, "random-encoder"}:
        flag = "--keywords" if control == "perturbed" else "--arguments"
        raise LearnscopeError(f"The {control} control needs {flag}.")
    return available if settings.controls is None else list(settings.controls)


def compute_curves(learner: Learner, train: list[Item], test: list[Item]) -> list[Curve]:
    """Return each method's curve, followed by the control curves of the first method."""
    method, *other_methods = resolve_methods(learner.settings, test)
    enabled = resolve_controls(learner.settings, test)
    tests: dict[str | None, list[Item]] = {None: test}
    if "no-language-tested" in enabled:
        tests["no-language-tested"] = [controls.remove_language(item, {}) for item in test]
    standard, *controlled = _train_curves(learner, method, train, tests)
    if "no-language" in enabled:
        replacements = controls.build_choice_replacements(train + test)
        splits = [[controls.remove_language(i, replacements) for i in s] for s in (train, test)]
        controlled += _train_curves(learner, method, splits[0], {"no-language": splits[1]})
    if "perturbed" in enabled:
        splits = [controls.perturb_keywords(s, learner.settings.keywords) for s in (train, test)]
        controlled += _train_curves(learner, method, splits[0], {"perturbed": splits[1]})
    if "random-encoder" in enabled:
        untrained = _build_untrained_learner(learner)
        controlled += _train_curves(untrained, method, train, {"random-encoder": test})
    others = [_train_curves(learner, name, train, {None: test})[0] for name in other_methods]
    return [standard, *others, *(_add_sensitivity(curve, standard) for curve in controlled)]


def compute_size_weights(sizes: Sequence[int]) -> np.ndarray:
    """Return the paper's weights, interpolated in log size and normalized."""
    weights = np.interp(np.log(sizes), np.log(PAPER_SIZES), _PAPER_WEIGHTS)
    return weights / weights.sum()


def build_verdict(zero_shot: Estimate, baseline: float, curves: Sequence[Curve]) -> str:
    def exceeds_baseline(estimate: Estimate) -> bool:
        is_significant = (estimate.value if estimate.low is None else estimate.low) > baseline
        return is_significant and estimate.value >= baseline + _MIN_MARGIN * (1 - baseline)

    if exceeds_baseline(zero_shot):
        return "Known beforehand: it is clearly above the baseline with no training."
    if not curves:
        return "Not shown to be known: it is not clearly above the baseline with no training."
    learned = [
        (size, curve.method)
        for curve in curves
        for size, mean in zip(curve.sizes, curve.means, strict=True)
        if not curve.control and exceeds_baseline(mean)
    ]
    if not learned:
        return f"Not learned: no curve clears the baseline by {curves[0].sizes[-1]} examples."
    size, method = min(learned)
    speed = "Quickly" if size <= _MAX_QUICK_SIZE else "Slowly"
    text = f"{speed} learned: {method} is clearly above the baseline at {size} examples."
    if any(c.control == "no-language" and c.ws.value >= curves[0].ws.value - 0.02 for c in curves):
        text += " It does as well without the language, so the examples taught it, not the words."
    return text


def build_curve(method: str, control: str | None, sizes: list[int], accuracies: Tensor) -> Curve:
    """Summarize `[sizes, seeds]` accuracies."""
    values = accuracies.double().numpy()
    means = [stats.estimate_mean(by_seed, (0, 1)) for by_seed in values]
    ws = stats.estimate_mean(compute_size_weights(sizes) @ values, (0, 1))
    return Curve(method, control, sizes, values.tolist(), means, ws, max(m.value for m in means))


def _train_curves(
    learner: Learner, method: Method, train: list[Item], tests: dict[str | None, list[Item]]
) -> list[Curve]:
    log.info("Curve: %s.", ", ".join([method, *filter(None, tests)]))
    sizes, accuracies = learner.compute_accuracies(method, train, list(tests.values()))
    return [build_curve(method, name, sizes, accuracies[:, i]) for i, name in enumerate(tests)]


def _add_sensitivity(control: Curve, standard: Curve) -> Curve:
    differences = [a.value - b.value for a, b in zip(standard.means, control.means, strict=False)]
    weights = compute_size_weights(standard.sizes[: len(differences)])
    return replace(control, language_sensitivity=float(weights @ np.maximum(differences, 0)))


def _build_untrained_learner(learner: Learner) -> Learner:
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

    model = learner.model
    auto_class = AutoModelForMaskedLM if model.kind == "masked" else AutoModelForCausalLM
    with fork_seeded_rng(0):
        module = auto_class.from_config(clone_merged(model.module).config).float()
    untrained = model.with_module(module.to(model.device).eval().requires_grad_(False))
    untrained.source_name = None  # prevents loading the pretrained pooler
    return Learner(untrained, learner.settings, learner.cache.open_subcache("untrained"))
