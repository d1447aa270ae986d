"""The random matrices that project a layer's gradient to a p x p sketch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from learnscope.gradients.layers.base import LayerAdapter


@dataclass(frozen=True)
class Projection:
    """A gradient G becomes `outputs @ G @ inputs.T`, preserving expected dot products."""

    outputs: Tensor
    inputs: Tensor

    def to(self, device: torch.device, dtype: torch.dtype) -> "Projection":
        return Projection(self.outputs.to(device, dtype), self.inputs.to(device, dtype))


def draw_projections(layers: Sequence[LayerAdapter], dim: int, seed: int) -> list[Projection]:
    return [
        Projection(
            draw_random_signs(f"{seed}/{layer.name}/outputs", dim, layer.shape[0]),
            draw_random_signs(f"{seed}/{layer.name}/inputs", dim, layer.shape[1]),
        )
        for layer in layers
    ]


def draw_random_signs(key: str, dim: int, width: int) -> Tensor:
    if width <= dim:  # no reduction is needed, as for a LoRA's rank
        return torch.eye(dim, width)
    # A standard hash gives the same bits on every device and in every library version.
    digest = hashlib.shake_128(key.encode()).digest(-(-dim * width // 8))
    bits = np.unpackbits(np.frombuffer(digest, np.uint8), count=dim * width)
    return (torch.from_numpy(bits).view(dim, width).float() * 2 - 1) / dim**0.5
