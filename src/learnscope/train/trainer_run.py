"""Repeats a run of the transformers Trainer, or of TRL, from the settings that it recorded."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from learnscope.data.examples import count_tokens
from learnscope.data.readers import DataSource
from learnscope.data.values import get_column_value
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_with_shared_weights, is_adapter
from learnscope.models.base import ModelWrapper
from learnscope.models.load import ModelSource, find_model_file, load_model
from learnscope.models.origin import find_trainer_args
from learnscope.models.trainer_args import TRAINER_ARGS_FILE
from learnscope.objectives.recorded import resolve_settings
from learnscope.settings.train import FinetuneSettings
from learnscope.storage.atomic import read_json
from learnscope.train.schedule import TrainingSchedule, fork_seeded_rng
from learnscope.train.spec import TrainingSpec

_STATE_FILE = "trainer_state.json"


@dataclass(frozen=True)
class TrainerSchedule(TrainingSchedule):
    """The Trainer's learning rates and, on one device without packing, its batches."""

    learning_rates: tuple[float, ...] = ()
    order: Literal["random", "sequential", "shuffled once"] = "random"

    @property
    def step_count(self) -> int:
        return len(self.learning_rates)

    def get_learning_rate(self, step: int) -> float:
        return self.learning_rates[step]

    def get_epoch_order(self, epoch: int) -> np.ndarray:
        if self.order == "shuffled once":  # by KTOTrainer, with `datasets`
            return np.random.default_rng(self.seed).permutation(self.row_count)
        return self._epoch_orders[epoch] if self.order == "random" else np.arange(self.row_count)

    @cached_property
    def _epoch_orders(self) -> list[np.ndarray]:
        epochs = range(math.ceil(self.step_count / self.steps_per_epoch))
        generators = (torch.Generator().manual_seed(self.seed + epoch) for epoch in epochs)
        return [torch.randperm(self.row_count, generator=g).numpy() for g in generators]


def is_trainer_directory(source: Any) -> bool:
    return isinstance(source, str | Path) and Path(source, TRAINER_ARGS_FILE).expanduser().exists()


def load_trainer_spec(
    tuned: ModelWrapper, base: ModelWrapper, data: DataSource, options: Mapping[str, Any]
) -> TrainingSpec:
    """Return the spec that trains `base` as `tuned` was trained. `options` override its loss."""
    if (args := find_trainer_args(tuned)) is None:
        raise LearnscopeError(f"{tuned.source_name} has no {TRAINER_ARGS_FILE}.")
    if (
        "adamw" not in (optimizer := str(args.get("optim", "adamw")))
        or "schedule_free" in optimizer
    ):
        raise LearnscopeError(f"The run used optim={optimizer}, and only AdamW can be repeated.")
    batch_size = args["per_device_train_batch_size"] * args["gradient_accumulation_steps"]
    training_options = {
        "lr": args["learning_rate"],
        "seed": args["seed"],
        "batch_size": batch_size * args["world_size"],
        "epochs": math.ceil(args["num_train_epochs"]) or 1,
        "weight_decay": args["weight_decay"],
        "adam_eps": args["adam_epsilon"],
        "dropout": not args.get("disable_dropout"),
        "lora_rank": None,
    }
    settings, data = resolve_settings(
        FinetuneSettings, {**options, **training_options}, tuned, data
    )
    settings = replace(settings, max_grad_norm=args["max_grad_norm"] or None)
    initial_model = _build_initial_model(tuned, base, settings.seed)
    reference: ModelSource | None = options.get("reference")
    spec = TrainingSpec.from_settings(initial_model, data, settings, reference=reference)
    schedule = _build_schedule(spec, args, _read_state(tuned))
    epochs = math.ceil(schedule.step_count / schedule.steps_per_epoch)
    settings = replace(settings, epochs=epochs, batch_size=schedule.batch_size)
    return replace(spec, settings=settings, schedule=schedule)


def _build_initial_model(tuned: ModelWrapper, base: ModelWrapper, seed: int) -> ModelWrapper:
    """Return a trainable `base`, with a new adapter like that of `tuned` if it has one."""
    module: Any = clone_with_shared_weights(base.module)
    if not is_adapter(module):
        module.requires_grad_()
        if is_adapter(tuned.module):
            from peft import get_peft_model

            config: Any = copy.deepcopy(tuned.module.active_peft_config)
            config.inference_mode, config.base_model_name_or_path = False, None
            with fork_seeded_rng(seed):
                module = get_peft_model(copy.deepcopy(module), config)
    return load_model(module, tokenizer=base.tokenizer)


def _read_state(tuned: ModelWrapper) -> dict[str, Any]:
    path = find_model_file(str(tuned.source_name), _STATE_FILE)
    return read_json(path) if path else {}


def _build_schedule(
    spec: TrainingSpec, args: Mapping[str, Any], state: Mapping[str, Any]
) -> TrainerSchedule:
    from transformers import get_scheduler

    rows, batch_size = spec.usable_examples, spec.settings.batch_size
    if args.get("packing") and args.get("max_length"):  # a step had this many packs, and not rows
        batch_size = max(
            batch_size, round(batch_size * args["max_length"] * len(rows) / count_tokens(rows))
        )
    total_steps = math.ceil(args["num_train_epochs"] * math.ceil(len(rows) / batch_size))
    total_steps = state.get("max_steps") or max(args["max_steps"], 0) or total_steps
    step_count = state.get("global_step") or total_steps
    if is_log := spec.settings.objective == "grpo":  # its rows are in the order of their steps
        logged_steps = {get_column_value(row.record, "step") for row in rows} - {None}
        batch_size = math.ceil(len(rows) / len(logged_steps)) if logged_steps else batch_size
        step_count = math.ceil(len(rows) / batch_size)
        total_steps = max(step_count, state.get("max_steps", 0), args["max_steps"])
    warmup = args.get("warmup_steps") or args.get("warmup_ratio") or 0
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=args["learning_rate"])
    if (name := args["lr_scheduler_type"]) in ("reduce_lr_on_plateau", "greedy"):
        raise LearnscopeError(
            f"The {name} scheduler depends on evaluations, and cannot be repeated."
        )
    warmup_steps = int(warmup) if warmup >= 1 else math.ceil(warmup * total_steps)
    scheduler = get_scheduler(
        name, optimizer, warmup_steps, total_steps, args.get("lr_scheduler_kwargs")
    )
    order: Any = (
        "sequential" if is_log or args.get("train_sampling_strategy") == "sequential" else "random"
    )
    return replace(
        TrainerSchedule(**vars(TrainingSchedule.from_settings(spec.settings, len(rows)))),
        batch_size=batch_size,
        seed=args["seed"] if args.get("data_seed") is None else args["data_seed"],
        betas=(args["adam_beta1"], args["adam_beta2"]),
        learning_rates=tuple(
            args["learning_rate"] * scheduler.lr_lambdas[0](step) for step in range(step_count)
        ),
        order="shuffled once" if spec.settings.objective == "kto" else order,
    )
