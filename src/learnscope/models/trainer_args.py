"""Reads a transformers Trainer's `training_args.bin` without running any code from the pickle."""

import pickle
from pathlib import Path
from typing import Any

import torch

from learnscope.errors import LearnscopeError, summarize_error

TRAINER_ARGS_FILE = "training_args.bin"
_MAX_FILE_BYTES = 16 << 20
# TRL configs name their trainer, and so their loss.
CLASS_KEY = "class_name"


class _InertObject:
    """Stands in for every class and function that the pickle names, and only stores arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.constructor_args = args


def read_trainer_args(path: Path) -> dict[str, Any]:
    """Return the arguments as plain values, with their class's qualified name under `CLASS_KEY`."""
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES:,} bytes")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stubs = [(type("Stub", (_InertObject,), {"origin": name}), name) for name in names]
        with torch.serialization.safe_globals(stubs):  # type: ignore[arg-type]
            args = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(args, _InertObject) or "learning_rate" not in vars(args):
            raise ValueError("it holds no TrainingArguments")
    except (
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        TypeError,
        EOFError,
        KeyError,
    ) as error:
        raise LearnscopeError(
            f"Cannot read {path}: {summarize_error(error)[:200]}. Restore it, or pass "
            "--objective and the other training settings as flags."
        ) from error
    values = {name: _to_plain_value(value) for name, value in vars(args).items()}
    process_count = getattr(values.get("distributed_state"), "num_processes", 1)
    return values | {CLASS_KEY: getattr(args, "origin"), "world_size": process_count}  # noqa: B009


def convert_live_args(args: Any) -> dict[str, Any]:
    """Return a running trainer's arguments in the form of `read_trainer_args`."""
    values = {name: getattr(value, "value", value) for name, value in vars(args).items()}
    class_name = f"{type(args).__module__}.{type(args).__name__}"
    return values | {CLASS_KEY: class_name, "world_size": args.world_size}


def _to_plain_value(value: Any) -> Any:
    """An enum member is pickled as a call of its class with its value."""
    arguments: Any = (
        getattr(value, "constructor_args", ()) if isinstance(value, _InertObject) else ()
    )
    return arguments[0] if len(arguments) == 1 else value
