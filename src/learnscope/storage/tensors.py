"""Checksummed safetensors files."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from learnscope.progress import log
from learnscope.storage.atomic import atomic_path, check_format
from learnscope.storage.serialization import to_json

Tensors = dict[str, Tensor]
TENSORS_FORMAT = 1


def compute_array_digest(values: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(values).data)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {"format": TENSORS_FORMAT, "checksum": _compute_checksum(contiguous)}
    with atomic_path(path) as partial:
        save_file(contiguous, partial, {"learnscope": to_json(metadata)})


def read_tensors(path: Path, allow_unchecked: bool = False) -> Tensors | None:
    """Return None if the file is missing or damaged. Index format 1 needs `allow_unchecked`."""
    if not path.exists():
        return None
    with suppress(SafetensorError, KeyError, ValueError):
        with safe_open(path, "pt") as stored:
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
            if allow_unchecked and not stored.metadata():
                return tensors
            metadata = json.loads((stored.metadata() or {})["learnscope"])
        check_format(path, metadata["format"], TENSORS_FORMAT)
        if metadata["checksum"] == _compute_checksum(tensors):
            return tensors
    log.info("%s does not match its checksum, and is ignored.", path)
    return None


def _compute_checksum(tensors: Tensors) -> str:
    hasher = xxhash.xxh3_64()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name}{tensor.dtype}{tuple(tensor.shape)}".encode())
        hasher.update(tensor.flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
