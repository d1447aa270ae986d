"""Accumulates activation differences over batches, and reduces them to metrics for each layer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.drift.activations import Activations
from learnscope.drift.results import LayerDrift
from learnscope.drift.similarity import (
    Representation,
    compute_cka,
    compute_cknna,
    compute_cknna_huh,
)
from learnscope.settings.drift import DriftSettings
from learnscope.storage.tensors import Tensors


class ActivationAccumulator:
    def __init__(self, is_sampled: Tensor) -> None:
        """`is_sampled` is true for each row that CKA and CKNNA use as a point."""
        self.point_count = int(is_sampled.sum())
        self.point_indices = (is_sampled.cumsum(0) - 1).where(is_sampled, -1)
        self.differences: Tensors = {}
        """`[rows, 3]`: the sums of absolute and of squared differences, and the value count."""
        self.points: Tensors = {}
        """`[models, points, features + 1]`: the sum over positions, then the position count."""
        self.is_comparable = True

    def add_batch(self, batch: Batch, base: Activations, tuned: Activations) -> None:
        shapes = [[(name, v.shape) for name, v in layers.items()] for layers in (base, tuned)]
        self.is_comparable &= shapes[0] == shapes[1]
        row_indices = torch.tensor(batch.example_indices)
        masks = [
            m
            for m in (batch.layout.get_token_mask(), batch.layout.get_source_mask())
            if m is not None
        ]
        for name, values in base.items() if self.is_comparable else ():
            # A pooler's input, for example, has no token axis and so no padding.
            if (mask := next((m for m in masks if m.shape == values.shape[:2]), None)) is not None:
                is_padding = ~mask.to(values.device)[:, :, None]
            else:
                is_padding = torch.zeros_like(values[:, :, :1], dtype=torch.bool)
            self._add_layer(name, row_indices, values, tuned[name].to(values), is_padding)

    def to_tensors(self) -> Tensors:
        tensors = {"comparable": torch.tensor(self.is_comparable)}
        for index, name in enumerate(self.differences):  # safetensors sorts its keys
            tensors[f"differences/{index:06d}/{name}"] = self.differences[name]
            tensors[f"points/{index:06d}/{name}"] = self.points[name]
        return tensors

    def _add_layer(
        self, name: str, row_indices: Tensor, base: Tensor, tuned: Tensor, is_padding: Tensor
    ) -> None:
        if name not in self.differences:
            self.differences[name] = torch.zeros(len(self.point_indices), 3)
            self.points[name] = torch.zeros(2, self.point_count, base.shape[2] + 1)
        delta, lengths = (tuned - base).masked_fill_(is_padding, 0), (~is_padding).sum(1)
        squares = torch.linalg.vector_norm(delta, dim=(1, 2)).square()
        sums = torch.stack([delta.abs_().sum((1, 2)), squares, lengths[:, 0] * base.shape[2]], 1)
        self.differences[name].index_add_(0, row_indices, sums.float().cpu())
        indices = self.point_indices[row_indices]
        if (is_sampled := indices >= 0).any():
            for points, values in zip(self.points[name], (base, tuned), strict=True):
                pooled = torch.cat([values.masked_fill(is_padding, 0).sum(1), lengths], 1)
                points.index_add_(0, indices[is_sampled], pooled.float().cpu()[is_sampled])


def compute_layer_drifts(
    chunks: Sequence[Tensors], settings: DriftSettings, base_cache: dict[str, Representation]
) -> Iterator[LayerDrift]:
    """Reduce the accumulators of `chunks`. `base_cache` stores the base's neighbor graphs."""
    common_keys, k = sorted(set.intersection(*map(set, chunks))), settings.neighbours
    for key in (key.removeprefix("points/") for key in common_keys if key.startswith("points/")):
        name = key.partition("/")[2]
        sums = torch.cat([chunk[f"differences/{key}"] for chunk in chunks])
        absolute, squared, counts = sums[sums[:, 2] > 0].unbind(1)
        l1, l2 = float((absolute / counts).mean()), float((squared / counts).sqrt().mean())
        if not settings.similarity:
            yield LayerDrift(name, l1, l2)
            continue
        points = torch.cat([chunk[f"points/{key}"] for chunk in chunks], dim=1)
        base, tuned = (Representation(means, k) for means in points[..., :-1] / points[..., -1:])
        base = base_cache.setdefault(name, base)
        # Huh's unbiased estimator can far exceed 1 when most points are neighbors.
        huh = compute_cknna_huh(base, tuned) if points.shape[1] >= 3 * k else None
        yield LayerDrift(name, l1, l2, compute_cka(base, tuned), compute_cknna(base, tuned), huh)
