"""What a model's directory records about the training that produced it."""

from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import yaml

from learnscope.errors import LearnscopeError
from learnscope.models.adapters import is_adapter
from learnscope.models.base import ModelWrapper
from learnscope.models.load import find_model_file
from learnscope.models.trainer_args import TRAINER_ARGS_FILE, read_trainer_args
from learnscope.storage.relocation import locate_input
from learnscope.storage.run_directory import RUN_FILE, read_run_record


def find_trainer_args(model: ModelWrapper) -> dict[str, Any] | None:
    path = find_model_file(model.source_name, TRAINER_ARGS_FILE) if model.source_name else None
    return read_trainer_args(path) if path else None


def find_finetune_config(model: ModelWrapper) -> dict[str, Any] | None:
    """Return the settings of the `finetune` run that wrote the model or checkpoint."""
    if not model.source_name or not (directory := Path(model.source_name)).is_dir():
        return None
    directory = directory.parents[1] if directory.parent.name == "checkpoints" else directory
    if (directory / RUN_FILE).exists():
        with suppress(LearnscopeError):  # another tool's file of that name
            if (record := read_run_record(directory))["command"] == "finetune":
                return record["config"]
    return None


def find_initial_name(model: ModelWrapper) -> str | None:
    """Return the model that training started from: by the adapter, the run or the model card."""
    if is_adapter(module := cast(Any, model.module)):
        # TRL saves an adapter that it continued to train, as it was, under this name.
        initial = Path(model.source_name or "", "ref")
        return (
            str(initial)
            if model.source_name and initial.is_dir()
            else module.get_base_model().name_or_path or None
        )
    if (config := find_finetune_config(model)) is not None:
        name, anchors = config["model"], [Path(str(model.source_name))]
        return (
            locate_input(name, anchors, lambda path: Path(path).is_dir())
            if name and Path(name).is_absolute()
            else name
        )
    if not model.source_name:
        return None
    card = find_model_file(model.source_name, "README.md")
    if card is None and Path(model.source_name).name.startswith("checkpoint-"):
        card = Path(model.source_name).parent / "README.md"
    with suppress(OSError, ValueError, yaml.YAMLError, StopIteration):
        metadata = next(yaml.safe_load_all(card.read_text(encoding="utf-8"))) if card else None
        if isinstance(metadata, dict) and isinstance(metadata.get("base_model"), str):
            return metadata["base_model"]
    return None
