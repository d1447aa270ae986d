"""`learnscope drift`: distances from a base model to one or more tuned models."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from learnscope.data.examples import filter_usable_rows, list_skipped_rows, sample_evenly
from learnscope.data.readers import DataSource, get_source_name
from learnscope.drift.alignment import align_vocabularies
from learnscope.drift.dataset import DriftDataset
from learnscope.drift.fisher import compute_diagonal_fisher
from learnscope.drift.report import save_drift
from learnscope.drift.results import Drift
from learnscope.drift.weights import compute_weight_drift
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_with_shared_weights
from learnscope.models.base import ModelWrapper
from learnscope.models.image import ImageClassifier
from learnscope.models.load import ModelSource, get_model_name, load_base, load_model
from learnscope.models.matching import match_base
from learnscope.models.ordering import sort_checkpoints
from learnscope.models.session import open_session
from learnscope.models.task import Task
from learnscope.models.text import Classifier
from learnscope.objectives.encoding import RowEncoder
from learnscope.objectives.labels import allow_missing_label
from learnscope.objectives.recorded import resolve_settings
from learnscope.settings.drift import DriftSettings
from learnscope.settings.options import DriftOptions
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.keys import build_settings_key
from learnscope.storage.run_directory import check_output_directory, open_run
from learnscope.storage.tensors import Tensors

_BASE_CACHE_BYTES = 1 << 30  # per dataset; forward passes beyond it are recomputed
_FISHER_ROW_COUNTS = {"custom": 1024, "classifier": 64, "image": 64}
_LM_FISHER_ROW_COUNT = 16  # each row has many predictions


def measure_drift(
    base: ModelSource,
    tuned: ModelSource | Sequence[ModelSource],
    data: DataSource,
    keep: DataSource | None = None,
    *,
    out: str | Path | None = None,
    tokenizer: Any = None,
    task: Task | None = None,
    **options: Unpack[DriftOptions],
) -> Drift:
    """Measure the distance from `base` to `tuned`, on `data` and on `keep`.

    Args:
        tuned: One model, or checkpoints in training order, which produce a trajectory.
        out: A directory for the results, the per-row metrics and an HTML report.
        options: The fields of `DriftSettings`, which are the command's flags.

    Returns:
        The drift of the last checkpoint.

    Raises:
        LearnscopeError: If an input is invalid, or the models' outputs are not comparable.
    """
    settings = DriftSettings.parse(options)
    checkpoints, names = resolve_checkpoints(tuned)
    check_output_directory(out, "drift")
    load_options: dict[str, Any] = {"tokenizer": tokenizer, "task": task, "device": settings.device}
    base = load_base(base, checkpoints, **load_options)
    checkpoints[0] = load_model(checkpoints[0], base=base, **load_options)
    settings, data = resolve_settings(DriftSettings, options, checkpoints[0], data, out)
    matched_base = base if settings.loss_mask == "text" else match_base(base, checkpoints[0])
    baseline = Baseline(
        matched_base, data, keep, settings, len(checkpoints) > 1, options.get("reference")
    )
    return compare_checkpoints(base, baseline, checkpoints, names, out, **load_options)


def compare_checkpoints(
    base: ModelWrapper,
    baseline: "Baseline",
    checkpoints: list[ModelSource],
    names: Sequence[str],
    out: str | Path | None,
    **load_options: Any,
) -> Drift:
    """Compare `baseline` with each of `checkpoints`, which is emptied so that they can be freed."""
    settings = baseline.requested_settings
    config = {"base": base.source_name, "tuned": names} | baseline.source_names | asdict(settings)
    with open_run(out, "drift", config) as run:
        trajectory, fingerprints, inputs = [], [], {"base": out and base.compute_fingerprint()}
        settings_key = build_settings_key(DriftSettings, settings)
        for name in names:
            model = load_model(checkpoints.pop(0), base=base, **load_options)
            fingerprints.append(out and model.compute_fingerprint())
            key = inputs, fingerprints[-1], baseline.digests, settings_key
            trajectory.append(baseline.compare_model(model, name, partial(run.open_cache, key=key)))
            del model  # free it before the next checkpoint loads
        result = replace(trajectory[-1], trajectory=trajectory if len(trajectory) > 1 else [])
        if run.is_persistent:
            run.write_record(config, inputs | {"tuned": fingerprints} | baseline.digests)
            save_drift(result, run)
            run.remove_cache("parts")
    return result


def resolve_checkpoints(tuned: ModelSource | Sequence[ModelSource]) -> tuple[list[Any], list[str]]:
    """Return the checkpoints in training order, and their display names."""
    checkpoints: list[Any] = sort_checkpoints(tuned) if isinstance(tuned, list | tuple) else [tuned]
    if not checkpoints:
        raise LearnscopeError("`tuned` is empty. Pass at least one tuned model.")
    return checkpoints, [get_model_name(source, index) for index, source in enumerate(checkpoints)]


class Baseline:
    """A base model and its datasets, to compare any number of tuned models with."""

    def __init__(
        self,
        base: ModelWrapper,
        data: DataSource,
        keep: DataSource | None,
        settings: DriftSettings,
        is_reused: bool = True,
        reference: ModelSource | None = None,
    ) -> None:
        self.requested_settings = settings
        if settings.outputs_only:
            overrides = dict.fromkeys(("weights", "fisher", "activations", "similarity"), False)
            settings = DriftSettings.parse(asdict(settings) | overrides)
        self.base = base.with_module(clone_with_shared_weights(base.module, upcast=True))
        self.datasets: dict[str, DriftDataset] = {}
        self._fishers: dict[tuple[str, ...], dict[str, Tensors]] = {}
        self.settings, self.source_names, self.digests = settings, {}, {}
        encoder, cache_bytes = (
            RowEncoder(self.base, settings, reference or self.base),
            _BASE_CACHE_BYTES * is_reused,
        )
        for split, source in ({"data": data} | ({} if keep is None else {"keep": keep})).items():
            split_encoder = encoder if split == "data" else encoder.query_encoder
            examples, self.digests[split] = split_encoder.read_examples(source, split == "data")
            if isinstance(self.base, Classifier | ImageClassifier):
                examples = [allow_missing_label(self.base, e, settings) for e in examples]
            self.source_names[split] = get_source_name(source)
            rows = filter_usable_rows(examples, self.source_names[split])
            if split == "data" and settings.data_rows:
                rows = sample_evenly(rows, settings.data_rows)
            skipped = list_skipped_rows(examples)
            self.datasets[split] = DriftDataset(rows, skipped, settings, cache_bytes)
        self.digests |= encoder.get_reference_inputs()

    def get_fishers(self, untied_names: tuple[str, ...]) -> dict[str, Tensors]:
        """Return the base's diagonal Fisher on each dataset, computing it on first use."""
        default_count = _FISHER_ROW_COUNTS.get(self.base.kind, _LM_FISHER_ROW_COUNT)
        if self.settings.fisher and untied_names not in self._fishers:
            fishers = {}
            for split, dataset in self.datasets.items():
                sample = sample_evenly(dataset.examples, self.settings.fisher_rows or default_count)
                fishers[split] = compute_diagonal_fisher(self.base, sample, untied_names)
            self._fishers[untied_names] = fishers
        return self._fishers.get(untied_names, {})

    def compare_model(
        self,
        tuned: ModelWrapper,
        name: str = "tuned",
        open_cache: Callable[[str], ArtifactCache] = lambda name: ArtifactCache(None),
    ) -> Drift:
        examples = [example for dataset in self.datasets.values() for example in dataset.examples]
        alignment = align_vocabularies(self.base, tuned, examples)
        notes, weights, drifts = [alignment.note] if alignment.note else [], None, {}
        with open_session(self.base) as before, open_session(tuned) as after:
            for split, dataset in self.datasets.items():
                cache = open_cache(f"parts/{split}")
                drifts[split] = dataset.compare_models(before, after, alignment, notes, cache)
            if self.settings.weights or self.settings.fisher:
                try:
                    weights, fisher_distances = compute_weight_drift(
                        self.base, tuned, self.get_fishers, alignment.token_ids
                    )
                except LearnscopeError as error:
                    notes.append(f"The models' weights are not compared: {error}.")
                else:
                    for split, distance in fisher_distances.items():
                        drifts[split] = replace(drifts[split], fisher_l2=distance)
        return Drift(name, drifts["data"], drifts.get("keep"), weights, list(dict.fromkeys(notes)))
