"""Checksums of saved models, so that a damaged or replaced file is never loaded."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from learnscope.errors import LearnscopeError
from learnscope.storage.atomic import read_json, write_json
from learnscope.storage.outputs import compute_path_digest
from learnscope.storage.run_directory import RUN_FILE, read_run_record
from learnscope.storage.serialization import compute_json_digest
from learnscope.storage.stages import compute_files_digest

CHECKSUMS_FILE = "learnscope-checksums.json"
OPTIMIZER_FILE = "optimizer.safetensors"
OPTIMIZER_METADATA = {"learnscope_checksums": CHECKSUMS_FILE}
"""Marks a checkpoint that was saved with checksums."""


def write_checksums(directory: Path, losses: Sequence[float]) -> None:
    """Hash a checkpoint's files, and the `losses` of the steps that led to it."""
    write_json(directory / CHECKSUMS_FILE, _compute_checksums(directory, losses))


def verify_checksums(directory: Path, losses: Sequence[float] | None = None) -> None:
    """Verify a checkpoint or a `finetune` output directory. Any other directory passes."""
    _verify_final_model(directory)
    remedy = (
        "Delete that directory and repeat its `finetune` command or, to use it as an ordinary "
        f"model, delete {CHECKSUMS_FILE} and {OPTIMIZER_FILE}."
    )
    path, optimizer_path = directory / CHECKSUMS_FILE, directory / OPTIMIZER_FILE
    if not path.exists():
        with suppress(OSError, SafetensorError), safe_open(optimizer_path, "pt") as moments:
            if moments.metadata() == OPTIMIZER_METADATA:
                raise LearnscopeError(f"{path} is missing. {remedy}")
        return
    stored_digests = read_json(path)
    for name, digest in _compute_checksums(directory, losses).items():
        if not isinstance(stored_digests, dict) or name not in stored_digests:
            raise LearnscopeError(f"{path} has no `{name}` checksum. {remedy}")
        if stored_digests[name] != digest:
            raise LearnscopeError(
                f"The {name} of {directory} changed since they were saved. {remedy}"
            )


def compute_weight_digests(directory: Path) -> dict[str, str]:
    paths = [*directory.glob("model*.safetensors"), *directory.glob("adapter_model.safetensors")]
    return {path.name: compute_path_digest(path) for path in sorted(paths)}


def _verify_final_model(directory: Path) -> None:
    run_file = directory / RUN_FILE
    if not run_file.is_file() or b'"learnscope_format"' not in run_file.read_bytes():
        return
    record = read_run_record(directory)
    if record["command"] != "finetune":
        return
    expected_digests = record.get("weight_digests") or _read_last_checkpoint_digests(directory)
    digests = compute_weight_digests(directory) if expected_digests else {}
    if mismatches := digests.items() ^ expected_digests.items():
        raise LearnscopeError(
            f"{directory / min(mismatches)[0]} does not match the weights that `finetune` saved: "
            "it is missing, damaged or replaced. Repeat the `finetune` command to restore it, or "
            f"copy the model to a directory without {RUN_FILE}."
        )


def _read_last_checkpoint_digests(directory: Path) -> dict[str, str]:
    """Version 0.1 recorded no digests, but its final model is a copy of the last checkpoint."""
    with suppress(LearnscopeError, KeyError, TypeError, ValueError):
        step_count = read_json(directory / "results.json")["steps"]
        checkpoint = directory / "checkpoints" / f"step-{step_count:08d}"
        verify_checksums(checkpoint)
        return compute_weight_digests(checkpoint)
    return {}


def _compute_checksums(directory: Path, losses: Sequence[float] | None) -> dict[str, str]:
    patterns = {"weights": "*.safetensors", "settings": "*config.json", "tokens": "tokenizer.json"}
    digests = {name: compute_files_digest(directory, glob) for name, glob in patterns.items()}
    return digests if losses is None else digests | {"losses": compute_json_digest(losses)}
