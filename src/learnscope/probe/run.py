"""`learnscope probe`: zero-shot accuracy on multiple-choice items, and learning curves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from learnscope.data.digests import compute_record_digest
from learnscope.data.readers import DataSource, get_source_name
from learnscope.errors import LearnscopeError
from learnscope.models.load import ModelSource, get_model_name, load_base
from learnscope.models.ordering import sort_checkpoints
from learnscope.models.session import open_session
from learnscope.models.text import LanguageModel
from learnscope.probe import controls, curves, report
from learnscope.probe.items import Item, filter_usable_items, read_items
from learnscope.probe.learners import Learner
from learnscope.probe.results import ItemResult, ModelProbe, ProbeResult
from learnscope.progress import log
from learnscope.report.page import write_report
from learnscope.settings.options import ProbeOptions
from learnscope.settings.probe import ProbeSettings
from learnscope.stats import Estimate, estimate_mean, estimate_proportion
from learnscope.storage.keys import build_settings_key
from learnscope.storage.run_directory import check_output_directory, open_run


def run_probe(
    model: ModelSource | Sequence[ModelSource],
    data: DataSource,
    train: DataSource | None = None,
    *,
    out: str | Path | None = None,
    tokenizer: Any = None,
    **options: Unpack[ProbeOptions],
) -> ProbeResult:
    """Score one or more language models on the multiple-choice items in `data`.

    Args:
        train: Training items of the same task, for learning curves.
        out: The directory for `results.json`, the report and resumable work.
        options: The fields of `ProbeSettings`, which are the command's flags.

    Returns:
        Each model's accuracy, item scores and curves.

    Raises:
        LearnscopeError: If an option is invalid, no item is usable, or a model is unsupported.
    """
    settings, data_name = ProbeSettings.parse(options), get_source_name(data)
    sources: list[Any] = sort_checkpoints(model) if isinstance(model, list | tuple) else [model]
    if not sources:
        raise LearnscopeError("Pass at least one model as --model.")
    if train is None and (settings.methods or settings.controls or settings.keywords):
        raise LearnscopeError("--methods, --controls and --keywords require --train.")
    check_output_directory(out, "probe")
    items = read_items(data, settings)
    if all(item.problem for item in items):
        filter_usable_items(items, data_name)  # raises
    curves.resolve_controls(settings, items)  # validates them before a model is loaded
    train_items = [] if train is None else _read_train_items(train, items, settings)
    names = [get_model_name(source, index) for index, source in enumerate(sources)]
    train_name = None if train is None else get_source_name(train)
    config = {"models": names, "data": data_name, "train": train_name} | asdict(settings)
    live_models = [source for source in sources if not isinstance(source, str | Path)]
    probes, fingerprints = [], []
    with open_run(out, "probe", config) as run:
        for source, name in zip(sources, names, strict=True):
            wrapper = load_base(source, live_models, tokenizer=tokenizer, device=settings.device)
            if not isinstance(wrapper, LanguageModel) or wrapper.tokenizer is None:
                raise LearnscopeError(
                    "Probing needs a masked, causal or encoder-decoder language model with its "
                    "tokenizer."
                )
            fingerprints.append(out and wrapper.compute_fingerprint())
            key = [fingerprints[-1], build_settings_key(ProbeSettings, settings)]
            learner = Learner(wrapper, settings, run.open_cache("parts", key))
            with open_session(wrapper):
                probes.append(_probe_model(learner, name, items, train_items, data_name))
            del wrapper, learner  # frees memory for the next model
        scoring = f"A choice's score is the {settings.normalise} of its tokens' log-probabilities."
        changes = {probe.model: _estimate_change(probes[0], probe) for probe in probes[1:]}
        result = ProbeResult(probes, scoring, changes)
        if run.is_persistent:
            data_digest, train_digest = map(compute_record_digest, (items, train_items))
            inputs = {"models": fingerprints, "data": data_digest, "train": train_digest}
            run.write_record(config, inputs)
            write_report(run, result.summary(), "Probe results", report.build_sections(result))
            run.remove_cache("parts")
    return result


def _read_train_items(train: DataSource, test: list[Item], settings: ProbeSettings) -> list[Item]:
    usable = filter_usable_items(read_items(train, settings), get_source_name(train))
    test_keys = {(item.question, frozenset(item.choices)) for item in test}
    items = [item for item in usable if (item.question, frozenset(item.choices)) not in test_keys]
    if not items:
        raise LearnscopeError("Every item of --train is also in --data. Pass disjoint items.")
    if len(items) < len(usable):
        log.warning("Excluded %d training items that are test items.", len(usable) - len(items))
    if len(items) < max(settings.sizes):
        log.info("Skipping the --sizes that exceed the %d training items.", len(items))
    # Further items would be encoded but rarely sampled.
    max_count = max(settings.sizes) * min(2, len(settings.seeds))
    return [items[i] for i in sorted(np.random.RandomState(0).permutation(len(items))[:max_count])]


def _probe_model(
    learner: Learner, name: str, items: list[Item], train: list[Item], data_name: str
) -> ModelProbe:
    parsed = [item for item in items if not item.problem]
    methods = curves.resolve_methods(learner.settings, items) if train else ()
    scored = learner.score_items(parsed, capture_vectors="mlp" in methods or "linear" in methods)
    problems = {parsed[index].row: problem for index, problem in scored.problems.items()}
    items = [replace(item, problem=item.problem or problems.get(item.row)) for item in items]
    test = filter_usable_items(items, data_name)
    log_probs = dict(zip((i.row for i in parsed), scored.choice_log_probs.tolist(), strict=True))
    results = [_build_item_result(item, log_probs.get(item.row, [])) for item in items]
    answered = [result for result in results if not result.problem]
    is_correct = [result.prediction == result.answer for result in answered]
    accuracy = estimate_proportion(is_correct)
    predictions = {result.choices[result.prediction or 0] for result in answered}
    chance = float(np.mean([1 / len(item.choices) for item in test]))
    counters = Counter(item.answer for item in test), Counter(i.choices[i.answer] for i in test)
    majority = max(max(counter.values()) for counter in counters) / len(test)
    learning_curves = curves.compute_curves(learner, train, test) if train else []
    return ModelProbe(
        model=name,
        accuracy=accuracy.value,
        interval=(accuracy.low, accuracy.high),
        chance=chance,
        majority=majority,
        constant_answer=predictions.pop() if len(predictions) == 1 and len(test) > 1 else None,
        verdict=curves.build_verdict(accuracy, max(chance, majority), learning_curves),
        items=results,
        wordings=_evaluate_wordings(learner, test, is_correct),
        curves=learning_curves,
    )


def _build_item_result(item: Item, padded_log_probs: list[float]) -> ItemResult:
    if item.problem:
        return ItemResult(item.row, item.question, item.choices, problem=item.problem)
    log_probs = padded_log_probs[: len(item.choices)]
    prediction = int(np.argmax(log_probs))
    return ItemResult(item.row, item.question, item.choices, item.answer, log_probs, prediction)


def _evaluate_wordings(
    learner: Learner, test: list[Item], is_correct: list[bool]
) -> dict[str, Estimate]:
    outcomes: dict[str, list[bool]] = {}
    for item, outcome in zip(test, is_correct, strict=True):
        outcomes.setdefault(item.wording or "as given", []).append(outcome)
    for template in learner.settings.wordings:
        scored = learner.score_items([controls.apply_wording(i, template) for i in test], False)
        matches = scored.choice_log_probs.argmax(1) == scored.answers
        outcomes[template] = matches[scored.usable_indices].tolist()
    if len(outcomes) < 2:
        return {}
    return {wording: estimate_proportion(values) for wording, values in outcomes.items() if values}


def _estimate_change(first: ModelProbe, other: ModelProbe) -> Estimate:
    differences = [
        (b.prediction == b.answer) - (a.prediction == a.answer)
        for a, b in zip(first.items, other.items, strict=True)
        if not (a.problem or b.problem)
    ]
    return estimate_mean(differences, (-1, 1))
