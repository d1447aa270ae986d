"""Writes a model as safetensors in the layout that its library loads, and reads it back."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch

from learnscope.models.adapters import is_adapter
from learnscope.models.base import ModelWrapper
from learnscope.models.checksums import verify_checksums
from learnscope.models.saved_adapter import LABELS_FILE
from learnscope.models.text import Classifier
from learnscope.storage.atomic import write_json


def save_model(model: ModelWrapper, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    module: Any = model.module
    if model.kind == "custom":
        safetensors.torch.save_model(module, str(directory / "model.safetensors"))
        return
    if is_adapter(module):
        saves_embeddings = getattr(module, "has_saved_embeddings", False)
        module.save_pretrained(directory, save_embedding_layers=saves_embeddings or "auto")
        if isinstance(model, Classifier):
            write_json(directory / LABELS_FILE, model.label_space.names)
    else:
        module.save_pretrained(directory)
    if (preprocessor := getattr(model, "processor", model.tokenizer)) is not None:
        preprocessor.save_pretrained(directory)


def restore_weights(
    model: ModelWrapper, directory: Path, losses: Sequence[float] | None = None
) -> None:
    """Verify the checksums in `directory`, and load into `model` what `save_model` wrote there."""
    verify_checksums(directory, losses)
    module: Any = model.module
    if model.kind == "custom":
        safetensors.torch.load_model(module, directory / "model.safetensors")
    elif is_adapter(module):
        from peft import set_peft_model_state_dict

        weights = safetensors.torch.load_file(directory / "adapter_model.safetensors")
        set_peft_model_state_dict(module, weights)
    else:
        saved = type(module).from_pretrained(
            directory, dtype=module.dtype, use_safetensors=True, use_kernels=False
        )
        module.load_state_dict(saved.state_dict())
