"""The inputs that determine a fine-tune, loaded once so it can be rerun with other row weights."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from torch import nn

from learnscope.data.digests import locate_rows
from learnscope.data.examples import Example, filter_usable_rows
from learnscope.data.readers import IN_MEMORY_SOURCE, DataSource, get_source_name, is_hub_dataset
from learnscope.data.values import get_column_value
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_with_shared_weights, is_adapter
from learnscope.models.base import ModelWrapper
from learnscope.models.load import ModelSource, load_model
from learnscope.models.precision import Precision
from learnscope.models.save import restore_weights
from learnscope.models.task import Task
from learnscope.models.text import LanguageModel, TextModel
from learnscope.objectives.encoding import REFERENCE_INPUT, RowEncoder, read_row_weight
from learnscope.progress import log, show_progress
from learnscope.settings.train import FinetuneSettings
from learnscope.storage.keys import build_settings_key
from learnscope.storage.migrations import describe_difference, strip_configuration
from learnscope.storage.relocation import locate_input
from learnscope.storage.run_directory import RUN_FILE, read_run_record
from learnscope.storage.serialization import compute_json_digest
from learnscope.storage.tensors import compute_array_digest
from learnscope.train.schedule import TrainingSchedule, fork_seeded_rng
from learnscope.train.trainer import Trainer

RowWeights = Sequence[float] | np.ndarray
WEIGHTS_FILE = "row_weights.npy"
_EPSILON_WEIGHT = 1e-20
_INPUT_ROLES = {
    "model weights": "model",
    "data": "data",
    "replay rows": "replay",
    REFERENCE_INPUT: "reference",
}


@dataclass(frozen=True)
class TrainingSpec:
    initial_model: ModelWrapper
    """A private copy of the model before training."""
    examples: list[Example]
    weights: np.ndarray
    """One for each of `examples`."""
    replay_examples: list[Example]
    settings: FinetuneSettings
    config: dict[str, Any]
    inputs: dict[str, str]
    """Digests of the model, the rows and the row weights."""
    schedule: TrainingSchedule | None = None
    """That of another trainer, which replaces the one that `settings` define."""

    @staticmethod
    def from_settings(
        model: ModelSource,
        data: DataSource,
        settings: FinetuneSettings,
        tokenizer: Any = None,
        task: Task | None = None,
        row_weights: RowWeights | None = None,
        reference: ModelSource | None = None,
    ) -> "TrainingSpec":
        with fork_seeded_rng(settings.seed):
            base = _load_base(model, settings, tokenizer, task)
            inputs = {"model weights": base.compute_fingerprint()}
            initial_model = _make_trainable(base, settings)
        # Row weights are applied by the trainer, where a zero preserves the data order.
        encoder = RowEncoder(
            initial_model, replace(settings, weight_column=None), reference or initial_model
        )
        examples, inputs["data"] = encoder.read_examples(data)
        weights = _resolve_row_weights(examples, settings.weight_column, row_weights)
        inputs["row weights"] = compute_array_digest(weights)
        first = filter_usable_rows(examples, get_source_name(data))[0]
        if settings.reference or reference:
            inputs |= encoder.get_reference_inputs()
        is_ignored = (
            isinstance(base, LanguageModel) and getattr(first.objective, "name", "") == "sft"
        )
        if is_ignored and get_column_value(first.record, "label") is not None:
            log.warning("A language model ignores `label`. To train a classifier, add --labels.")
        replay_examples: list[Example] = []
        if settings.replay:
            replay_examples, inputs["replay rows"] = encoder.read_examples(settings.replay, False)
            replay_examples = filter_usable_rows(replay_examples, settings.replay)
        config = {"model": base.source_name, "data": get_source_name(data), **asdict(settings)}
        if settings.replay and (replay_path := Path(settings.replay).expanduser()).exists():
            config["replay"] = str(replay_path.absolute())
        return TrainingSpec(
            initial_model, examples, weights, replay_examples, settings, config, inputs
        )

    @staticmethod
    def from_run(
        run: str | Path,
        replay_path: str | Path | None = None,
        /,
        model: ModelSource | None = None,
        data: DataSource | None = None,
        tokenizer: Any = None,
        task: Task | None = None,
        row_weights: RowWeights | None = None,
        **overrides: Any,
    ) -> "TrainingSpec":
        """Load the spec of a `finetune` run, whose replay rows may have moved to `replay_path`."""
        directory = Path(run).expanduser()
        if not is_finetune_directory(directory):
            raise LearnscopeError(f"{directory} is not the output of `learnscope finetune`.")
        record = read_run_record(directory)
        options, digests = dict(record["config"]), record["inputs"]
        model_name, data_name = options.pop("model"), options.pop("data")
        if model is None and model_name is None:
            raise LearnscopeError(
                f"{directory} was trained from a live model. Pass it again, as `model=` to "
                "`replay` and as `base=` to other functions."
            )
        if data is None and data_name == IN_MEMORY_SOURCE:
            raise LearnscopeError(f"{directory} was trained on live rows. Pass them as `data=`.")
        settings = FinetuneSettings.parse({"loss_mask": "text"} | options | overrides)

        def is_base_model(path: str) -> bool:
            with fork_seeded_rng(settings.seed):
                fingerprint = _load_base(path, settings, tokenizer, task).compute_fingerprint()
            return not describe_difference("model", digests["model weights"], fingerprint)

        if model is None and Path(model_name).is_absolute():
            model_path = locate_input(model_name, [directory], is_base_model)
            model = _require_input(model_path, directory, "base")
        if data is None and Path(data_name).is_absolute():
            data_path = locate_rows(data_name, [directory], digests["data"], settings)
            data = _require_input(data_path, directory, "data")
        if replay_path is None and settings.replay and "replay" not in overrides:
            # Version 0.1 stored a path relative to a working directory that it did not record.
            anchors = [directory, Path(data_name).parent]
            replay_path = locate_rows(settings.replay, anchors, digests["replay rows"], settings)
            replay_path = _require_input(replay_path, directory, "replay")
        if replay_path is not None:
            settings = replace(settings, replay=str(replay_path))
        model = model_name if model is None else model
        data = data_name if data is None else data
        spec = TrainingSpec.from_settings(
            model, data, settings, tokenizer, task, None, overrides.get("reference")
        )
        for name, role in _INPUT_ROLES.items():
            difference = describe_difference(name, digests.get(name), spec.inputs.get(name))
            if difference and not (role in ("replay", "reference") and role in overrides):
                raise LearnscopeError(
                    f"The {difference} of {directory} changed since that run: "
                    f"{spec.config[role] or 'the live model'} has a different hash."
                )
        if row_weights is None:
            row_weights = _read_stored_weights(directory, digests["row weights"])
        weights = _resolve_row_weights(spec.examples, None, row_weights)
        inputs = spec.inputs | {"row weights": compute_array_digest(weights)}
        return replace(spec, weights=weights, inputs=inputs)

    @property
    def digest(self) -> str:
        """A hash that is equal for specs that train the same model, on any device."""
        settings_key = build_settings_key(FinetuneSettings, self.settings)
        settings_key |= dict.fromkeys(("device", "batch_tokens", "replay"))
        # Every directory that this digest names also records the model's full fingerprint.
        digests = {name: strip_configuration(digest) for name, digest in self.inputs.items()}
        return compute_json_digest([settings_key, digests, *filter(None, [self.schedule])])

    @cached_property
    def usable_examples(self) -> list[Example]:
        return [example for example in self.examples if example.segments]

    @property
    def trained_rows(self) -> list[int]:
        return [example.row for example in self.usable_examples if self.weights[example.row]]

    @cached_property
    def precision(self) -> Precision:
        return self.build_trainer(self.initial_model).choose_precision()

    def copy_initial_model(self) -> ModelWrapper:
        """Return a copy of `initial_model` that shares the storage of its frozen parameters."""
        original = self.initial_model.module
        module = clone_with_shared_weights(original, copy_trainable=True)
        for copied, parameter in zip(module.parameters(), original.parameters(), strict=True):
            copied.requires_grad_(parameter.requires_grad)
        return self.initial_model.with_module(module)

    def load_checkpoint(self, checkpoint: Path) -> ModelWrapper:
        model = self.copy_initial_model()
        restore_weights(model, checkpoint)
        return model

    def build_trainer(self, model: ModelWrapper, weights: np.ndarray | None = None) -> Trainer:
        examples, weights = self.usable_examples, self.weights if weights is None else weights
        usable_weights = weights[[example.row for example in examples]]
        return Trainer(
            model, examples, usable_weights, self.settings, self.replay_examples, self.schedule
        )

    def retrain(
        self, rows: Sequence[int], fraction: float = 1.0, precision: Precision | None = None
    ) -> ModelWrapper:
        """Train in memory, in the same order, with the weights of `rows` reduced by `fraction`."""
        weights = self.weights.copy()
        # With dropout, removing a row from its batch would shift the other rows' masks.
        weights[list(rows)] *= (1 - fraction) or (_EPSILON_WEIGHT if self.settings.dropout else 0)
        trainer = self.build_trainer(self.copy_initial_model(), weights)
        steps = show_progress(range(trainer.schedule.step_count), "Retraining", delay=1)
        list(trainer.train(precision or self.precision, steps))
        return trainer.model


def is_finetune_directory(source: Any) -> bool:
    if not isinstance(source, str | Path) or not (Path(source).expanduser() / RUN_FILE).exists():
        return False
    return read_run_record(Path(source).expanduser())["command"] == "finetune"


def _read_stored_weights(directory: Path, digest: str) -> np.ndarray:
    with suppress(ValueError, EOFError, SyntaxError, TokenError):
        if compute_array_digest(weights := np.load(directory / WEIGHTS_FILE)) == digest:
            return weights
    raise LearnscopeError(f"{directory / WEIGHTS_FILE} is damaged. Repeat the `finetune` command.")


def _require_input(name: str, run_directory: Path, flag: str) -> str:
    if not Path(name).exists() and not is_hub_dataset(name):
        raise LearnscopeError(
            f"Cannot find {name}, an input of {run_directory}. Move it into that directory or "
            f"one of its parents, or pass its new path to `validate` as --{flag}."
        )
    return name


def _load_base(
    model: ModelSource, settings: FinetuneSettings, tokenizer: Any, task: Task | None
) -> ModelWrapper:
    """Load a model that training can modify. A live model is copied."""
    if isinstance(model, ModelWrapper | nn.Module):
        model = copy.deepcopy(model)
    if isinstance(model, nn.Module) and any(p.element_size() < 4 for p in model.parameters()):
        model.float()
    device, labels = settings.device, settings.labels
    return load_model(model, tokenizer=tokenizer, task=task, device=device, labels=labels)


def _make_trainable(base: ModelWrapper, settings: FinetuneSettings) -> ModelWrapper:
    module: Any = base.module
    if is_adapter(module):
        if settings.lora_rank:
            raise LearnscopeError("The model is already an adapter. Omit --lora-rank to train it.")
        module.set_adapter(module.active_adapter)  # marks its parameters as trainable
        return base
    if not settings.lora_rank:
        return base
    if not isinstance(base, TextModel):
        raise LearnscopeError("`lora_rank` needs a Hugging Face text model. Wrap others with peft.")
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank,
        target_modules="all-linear",
        task_type={"causal": "CAUSAL_LM", "classifier": "SEQ_CLS", "seq2seq": "SEQ_2_SEQ_LM"}.get(
            base.kind
        ),
        fan_in_fan_out=any(type(layer).__name__ == "Conv1D" for layer in module.modules()),
    )
    if any(".pooler." in name for name in base.initialized_parameters):
        config.modules_to_save = ["pooler"]  # it is random, so the adapter must store it
    if base.source_name and not Path(base.source_name).is_dir():
        config.revision = base.source_name.partition("@")[2] or None
    return load_model(get_peft_model(module, config), tokenizer=base.tokenizer)


def _resolve_row_weights(
    examples: list[Example], column: str | None, row_weights: RowWeights | None
) -> np.ndarray:
    if row_weights is None:
        row_weights = [
            read_row_weight(e.record, e.row, None if e.problem else column) for e in examples
        ]
    weights = np.array(row_weights, dtype=np.float64)
    if weights.shape != (len(examples),) or not np.isfinite(weights).all():
        raise LearnscopeError(f"Row weights must be {len(examples)} finite numbers, one per row.")
    return weights
