"""A run's checkpoints: loadable models, with AdamW's moments and checksums."""

from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file, save_file

from learnscope.errors import LearnscopeError
from learnscope.models.checksums import OPTIMIZER_FILE, OPTIMIZER_METADATA, write_checksums
from learnscope.models.save import restore_weights, save_model
from learnscope.storage.atomic import atomic_path, read_json
from learnscope.train.trainer import Trainer


def save_checkpoint(trainer: Trainer, run_directory: Path, losses: Sequence[float]) -> None:
    """Save the state after the steps that had `losses`."""
    with atomic_path(run_directory / "checkpoints" / f"step-{len(losses):08d}") as directory:
        save_model(trainer.model, directory)
        save_file(trainer.export_optimizer_state(), directory / OPTIMIZER_FILE, OPTIMIZER_METADATA)
        write_checksums(directory, losses)


def restore_checkpoint(trainer: Trainer, checkpoint: Path, losses: Sequence[float]) -> None:
    restore_weights(trainer.model, checkpoint, losses)
    trainer.load_state(load_file(checkpoint / OPTIMIZER_FILE))


def list_checkpoints(run_directory: Path) -> list[Path]:
    return sorted(run_directory.glob("checkpoints/step-*"))


def get_checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_finished_checkpoints(run: str | Path) -> list[Path]:
    directory = Path(run).expanduser()
    results_path, checkpoints = directory / "results.json", list_checkpoints(directory)
    step_count = read_json(results_path).get("steps") if results_path.exists() else None
    if not checkpoints or get_checkpoint_step(checkpoints[-1]) != step_count:
        raise LearnscopeError(
            f"{directory} is unfinished or has lost its checkpoints. Repeat its `finetune` command."
        )
    return checkpoints
