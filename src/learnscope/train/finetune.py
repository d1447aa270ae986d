"""`learnscope finetune`: a seeded, resumable run whose output directory is a model."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from torch import nn

from learnscope.data.examples import SkippedRow, list_skipped_rows
from learnscope.data.readers import DataSource
from learnscope.errors import LearnscopeError
from learnscope.models.checksums import CHECKSUMS_FILE, OPTIMIZER_FILE, compute_weight_digests
from learnscope.models.load import ModelSource
from learnscope.models.task import Task
from learnscope.objectives.recorded import peek_record, uses_template
from learnscope.progress import log, show_progress
from learnscope.settings.options import FinetuneOptions
from learnscope.settings.train import FinetuneSettings
from learnscope.storage.atomic import write_array, write_text
from learnscope.storage.run_directory import (
    RUN_FILE,
    RunDirectory,
    check_output_directory,
    open_run,
    read_run_record,
)
from learnscope.storage.serialization import to_json
from learnscope.train.checkpoints import (
    get_checkpoint_step,
    list_checkpoints,
    restore_checkpoint,
    save_checkpoint,
)
from learnscope.train.spec import WEIGHTS_FILE, RowWeights, TrainingSpec
from learnscope.train.trainer import Trainer

_MAX_DEFAULT_CHECKPOINTS = 10


class ReplayOptions(FinetuneOptions, total=False):
    model: ModelSource | None
    data: DataSource | None
    tokenizer: Any
    task: Task | None
    row_weights: RowWeights | None


@dataclass(frozen=True)
class FinetuneResult:
    """What `finetune` and `replay` return. `path` is the output directory."""

    path: Path
    model: nn.Module
    """The tuned module. A live model passed to `finetune` is copied, not changed."""
    steps: int
    epoch_losses: list[float]
    """Mean training loss of each epoch, per scored token or per preference row."""
    precision: str
    checkpoints: list[Path]
    skipped: list[SkippedRow]

    def summary(self) -> dict[str, Any]:
        """Return the contents of results.json."""
        return {name: value for name, value in vars(self).items() if name != "model"}


def finetune(
    model: ModelSource,
    data: DataSource,
    out: str | Path,
    *,
    tokenizer: Any = None,
    task: Task | None = None,
    row_weights: RowWeights | None = None,
    **options: Unpack[FinetuneOptions],
) -> FinetuneResult:
    """Fine-tune `model` on `data`. Repeating the call resumes from the last checkpoint.

    Args:
        model: A Hub name, a directory or a module. See `load_model`, also for `tokenizer`, `task`.
        data: The training rows: a file, a Hub dataset or an iterable.
        out: The output directory, which then loads as a model.
        row_weights: One factor for each row's loss. Zero excludes the row.
        options: The fields of `FinetuneSettings`, which are the command's flags.

    Returns:
        The tuned module, its checkpoints and its training losses.

    Raises:
        LearnscopeError: If an input is invalid, `out` has a different run, or training diverges.
    """
    settings = FinetuneSettings.parse(options)
    check_output_directory(out, "finetune")
    if (Path(out).expanduser() / RUN_FILE).exists():
        stored_mask = FinetuneSettings.from_config(
            read_run_record(Path(out).expanduser())["config"]
        ).loss_mask
        settings = replace(settings, loss_mask=options.get("loss_mask", stored_mask))
    if "chat_template" not in options and settings.loss_mask != "text" and task is None:
        record, data = peek_record(data, settings)
        settings = replace(
            settings,
            chat_template=settings.labels != () or uses_template(settings.objective, record),
        )
    reference = options.get("reference")
    spec = TrainingSpec.from_settings(
        model, data, settings, tokenizer, task, row_weights, reference
    )
    return _run_spec(spec, out)


def replay(run: str | Path, out: str | Path, **overrides: Unpack[ReplayOptions]) -> FinetuneResult:
    """Repeat a fine-tune. Without `overrides`, the result is bit-identical on the same machine.

    Args:
        run: The output directory of `finetune`.
        out: The new output directory.
        overrides: Arguments of `finetune`, such as `row_weights`. If the run used a live model or
            live data, `model` or `data` is required.

    Returns:
        The same as `finetune`.

    Raises:
        LearnscopeError: If the run's model or data is missing or has changed.
    """
    check_output_directory(out, "finetune")
    return _run_spec(TrainingSpec.from_run(run, **overrides), out)


def _run_spec(spec: TrainingSpec, out: str | Path) -> FinetuneResult:
    with open_run(
        out,
        "finetune",
        spec.config,
        {"replay rows": None} | spec.inputs,
        resumes_from=("checkpoints/step-*", "results.json"),
        fixed_settings=spec.settings,
    ) as run:
        write_array(run.path / WEIGHTS_FILE, spec.weights)
        losses, precision = _train_model(spec.build_trainer(spec.initial_model), run.path)
        checkpoints = list_checkpoints(run.path)
        _copy_final_model(checkpoints[-1], run)
        weight_digests = compute_weight_digests(checkpoints[-1])
        run.write_record(spec.config, spec.inputs, weight_digests=weight_digests)
        module, skipped = spec.initial_model.module.eval(), list_skipped_rows(spec.examples)
        epoch_losses = np.reshape(losses, (spec.settings.epochs, -1)).mean(axis=1).tolist()
        result = FinetuneResult(
            run.path, module, len(losses), epoch_losses, precision, checkpoints, skipped
        )
        run.write_results(result.summary())
    return result


def _train_model(trainer: Trainer, run_directory: Path) -> tuple[list[float], str]:
    """Resume from the last checkpoint. Return every step's loss, and the precision's name."""
    schedule, metrics_path = trainer.schedule, run_directory / "metrics.jsonl"
    precision = trainer.choose_precision()  # before restoring, so a resumed run selects the same
    lines, losses, start = list[str](), list[float](), 0
    if checkpoints := list_checkpoints(run_directory):
        start = get_checkpoint_step(checkpoints[-1])
        with suppress(ValueError, KeyError, TypeError):
            lines = metrics_path.read_text().splitlines(keepends=True)[:start]
            losses = [json.loads(line)["loss"] for line in lines]
        if len(losses) < start:
            raise LearnscopeError(f"{metrics_path} is damaged. Train again into another --out.")
        restore_checkpoint(trainer, checkpoints[-1], losses)
        log.info("Resuming from step %d of %d.", start, schedule.step_count)
    write_text(metrics_path, "".join(lines))
    default_interval = schedule.steps_per_epoch * -(-schedule.epochs // _MAX_DEFAULT_CHECKPOINTS)
    interval = trainer.settings.checkpoint_every or default_interval
    steps = show_progress(range(start, schedule.step_count), "Training")
    with metrics_path.open("a", buffering=1) as metrics:
        for step, loss in enumerate(trainer.train(precision, steps), start):
            losses.append(loss)
            entry = {"step": step, "loss": loss, "lr": schedule.get_learning_rate(step)}
            print(to_json(entry), file=metrics)
            if (step + 1) % interval == 0 or step + 1 == schedule.step_count:
                save_checkpoint(trainer, run_directory, losses)
    return losses, precision.name


def _copy_final_model(checkpoint: Path, run: RunDirectory) -> None:
    """Copy the model into `run`, with its config last, so that a partial copy cannot load."""
    config_names = "config.json", "adapter_config.json"
    for path in sorted(checkpoint.iterdir(), key=lambda path: path.name in config_names):
        if path.is_file() and path.name not in (OPTIMIZER_FILE, CHECKSUMS_FILE):
            with run.outputs.open_path(path.name) as temporary_path:
                shutil.copyfile(path, temporary_path)
