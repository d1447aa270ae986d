"""Estimates nuisance directions of sketch space, such as style, and projects them out."""

from collections.abc import Callable

import torch
from torch import Tensor

from learnscope.index.reader import IndexReader


def compute_mean_differences(reader: IndexReader, groups: Tensor) -> Tensor:
    """Return each group's mean sketch minus that of group 0. Rows in group -1 are excluded."""
    counts = torch.bincount(groups[groups >= 0])
    sums = torch.zeros(len(counts), len(reader.manifest.layers), reader.dim**2)
    for start, block in reader.iter_blocks():
        labels = groups[start : start + len(block)].long()
        sums.index_add_(0, labels[labels >= 0], block[labels >= 0])
    means = sums / counts[:, None, None]
    return means[1:] - means[0]


def compute_principal_directions(vectors: Tensor) -> Tensor:
    """Return each layer's orthonormal directions of `[n, layers, p * p]` vectors, largest first.

    `vectors` are not centered: the mean difference between two styles must be removed too.
    Directions outside their span are zero.
    """
    bases = []
    for layer_vectors in vectors.unbind(1):
        _, singular_values, directions = torch.linalg.svd(layer_vectors, full_matrices=False)
        bases.append(directions * (singular_values > 1e-5 * singular_values[0])[:, None])
    return torch.stack(bases, dim=1)


def build_complement_projection(vectors: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the projection of each layer's sketch onto the orthogonal complement of `vectors`."""
    basis = compute_principal_directions(vectors).transpose(0, 1).contiguous()
    return lambda sketches: sketches - (sketches.transpose(0, 1) @ basis.mT @ basis).transpose(0, 1)
