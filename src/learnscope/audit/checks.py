"""The audit's optional checks: a probe of both models, and retraining without the suspects."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from learnscope.audit.inputs import AuditInputs
from learnscope.audit.results import ProbeChange, Suspect, Verification
from learnscope.data.readers import DataSource
from learnscope.errors import LearnscopeError
from learnscope.models.load import load_model
from learnscope.objectives.base import evaluate_row_losses
from learnscope.probe.run import run_probe
from learnscope.settings.audit import AuditSettings
from learnscope.settings.base import ComputeSettings, ReadSettings
from learnscope.settings.train import FinetuneSettings
from learnscope.stats import Estimate, estimate_ratio
from learnscope.storage.cache import ArtifactCache
from learnscope.train.retrains import RetrainCache
from learnscope.train.spec import TrainingSpec, is_finetune_directory
from learnscope.train.trainer_run import is_trainer_directory, load_trainer_spec

_TRAINING_FLAGS = ("epochs", "lr", "batch_size", "lora_rank")
_PROBE_GROUPS = {(True, True): "known", (False, True): "gained", (True, False): "lost"}
"""Keyed by whether the base and the tuned model answer correctly."""
_MAX_EXAMPLES = 5


def compute_probe_change(inputs: AuditInputs, items: DataSource, out: Path) -> ProbeChange:
    options = ComputeSettings.extract_options(inputs.settings)
    result = run_probe([inputs.base, inputs.tuned], items, out=out, **options)
    base, tuned = result.models
    rows: dict[str, list[int]] = {group: [] for group in _PROBE_GROUPS.values()}
    examples: dict[str, list[str]] = {group: [] for group in rows}
    for old, new in zip(base.items, tuned.items, strict=True):
        group = _PROBE_GROUPS.get((old.prediction == old.answer, new.prediction == new.answer))
        if group and not (old.problem or new.problem) and new.answer is not None:
            rows[group].append(new.row)
            if len(examples[group]) < _MAX_EXAMPLES:
                examples[group].append(f"{new.question[:200]} ({new.choices[new.answer][:100]})")
    change = result.changes[tuned.model]
    return ProbeChange(
        base.estimate, tuned.estimate, change, base.chance, **rows, examples=examples
    )


def find_training_run(tuned: Any, settings: AuditSettings) -> str | Path | None:
    """Return the run that --verify repeats, or None if flags define it. This loads no model."""
    flags = [name for name in (*_TRAINING_FLAGS, "run") if getattr(settings, name) is not None]
    if flags and not settings.verify:
        raise LearnscopeError(f"--{flags[0].replace('_', '-')} requires --verify.")
    if settings.run and len(flags) > 1:
        raise LearnscopeError("Pass --verify either --run or flags such as --lr, not both.")
    is_run = is_finetune_directory(tuned) or is_trainer_directory(tuned)
    run = settings.run or (tuned if is_run and not flags else None)
    if settings.verify and run is None and None in (settings.epochs, settings.lr):
        raise LearnscopeError(
            "--verify requires the training settings. Pass --epochs and --lr (and --batch-size), "
            "or the output directory of `learnscope finetune` or of a Trainer as --run."
        )
    return run


def load_training_spec(inputs: AuditInputs, run: str | Path | None) -> TrainingSpec:
    settings, base, data = inputs.settings, inputs.base, inputs.records
    kwargs = {"tokenizer": base.tokenizer, "task": getattr(base, "task", None)}
    model = base.source_name or base.module  # a live module may have frozen parameters
    options = ReadSettings.extract_options(settings) | ComputeSettings.extract_options(settings)
    if run is not None and is_trainer_directory(run):
        is_tuned = str(Path(run).expanduser().resolve()) == inputs.tuned.source_name
        tuned = inputs.tuned if is_tuned else load_model(run, base=base, device=settings.device)
        return load_trainer_spec(tuned, base, data, options)
    if run is not None:
        return TrainingSpec.from_run(run, model=model, data=data, device=settings.device, **kwargs)
    overrides = {name: getattr(settings, name) for name in _TRAINING_FLAGS}
    adapter = getattr(inputs.tuned.module, "active_peft_config", None)
    if not hasattr(base.module, "peft_config"):
        overrides["lora_rank"] = settings.lora_rank or getattr(adapter, "r", None)
    if settings.loss_mask == "text":
        del options["learn_to_stop"]  # version 0.1 trained with it, and scored without it
    options |= {name: value for name, value in overrides.items() if value is not None}
    return TrainingSpec.from_settings(model, data, FinetuneSettings.parse(options), **kwargs)


def verify_suspects(
    inputs: AuditInputs, spec: TrainingSpec, suspects: Sequence[Suspect], directory: Path
) -> Verification:
    retrains = RetrainCache(spec, inputs.keep, ArtifactCache(directory / spec.digest))
    reproduction = retrains.measure_reproduction(inputs.tuned) if spec.schedule else None
    removals = {
        "all rows": [],
        "without suspects": [suspect.row for suspect in suspects],
        "without random rows": retrains.sample_rows(len(suspects), inputs.settings.seed),
    }
    losses = {"base": evaluate_row_losses(inputs.base, inputs.keep).numpy()}
    losses |= zip(removals, retrains.compute_losses(removals.values()), strict=True)
    attributed_rows = [row for suspect in suspects for row in suspect.keep_rows]
    is_attributed = np.isin([example.row for example in inputs.keep], attributed_rows)

    def estimate_recovery(mask: np.ndarray) -> dict[str, Estimate | None]:
        decreases = {name: (losses["all rows"] - values)[mask] for name, values in losses.items()}
        increase = decreases["base"]
        return {
            name: estimate_ratio(decreases[name], increase) if increase.sum() > 0 else None
            for name in list(removals)[1:]
        }

    settings, target_count = spec.settings, sum(example.target_count for example in inputs.keep)
    return Verification(
        f"{settings.epochs} epochs, learning rate {settings.lr:g}, batch size {settings.batch_size}"
        + (f", LoRA rank {settings.lora_rank}" if settings.lora_rank else ""),
        {name: float(values.sum() / target_count) for name, values in losses.items()},
        estimate_recovery(np.ones_like(is_attributed)),
        estimate_recovery(is_attributed),
        reproduction,
    )
