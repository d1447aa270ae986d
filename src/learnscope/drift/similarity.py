"""Similarity between two representations of the same points: linear CKA and both CKNNAs.

Neighbors are searched in blocks of rows, and kernels are computed only on graph edges, so no n x n
matrix is allocated. A metric is None if there are too few points or a representation is constant.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from learnscope.models.kernels import linear

_BLOCK_VALUES = 1 << 21
_EXTRA_CANDIDATES = 4  # fp32 selects the candidates, and fp64 resolves near-ties


class Representation:
    """`[points, features]`. Caches its neighbor graphs, so a base's are computed once."""

    def __init__(self, features: Tensor | np.ndarray, k: int = 10) -> None:
        values = torch.as_tensor(features).detach().cpu().double()
        self.values = values / values.abs().max().clamp(min=1e-300)
        self.k = min(k, len(values) - 1)

    @cached_property
    def centered(self) -> Tensor:
        return self.values - self.values.mean(0)

    @cached_property
    def is_degenerate(self) -> bool:
        """Whether there are fewer than 4 points, or they differ only by fp32 rounding."""
        return len(self.values) < 4 or not float(self.centered.abs().max()) > 1e-6

    @cached_property
    def mutual_graph(self) -> csr_array:
        """Pairs that are among each other's nearest, by centered inner product."""
        directed = _find_neighbors(self.centered, self.k)
        return directed.multiply(directed.T)

    @cached_property
    def normalized(self) -> Tensor:
        return torch.nn.functional.normalize(self.values, dim=1, eps=1e-300)

    @cached_property
    def directed_graph(self) -> csr_array:
        return _find_neighbors(self.normalized, self.k)


def compute_cka(first: Representation, second: Representation) -> float | None:
    if first.is_degenerate or second.is_degenerate:
        return None
    x, y = first.centered, second.centered
    if len(x) < max(x.shape[1], y.shape[1]):
        x, y = x @ x.T, y @ y.T
        return float((x * y).sum() / (x.norm() * y.norm()))
    return float((x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()))


def compute_cknna(first: Representation, second: Representation) -> float | None:
    """Return the cosine of the centered Gram matrices over mutual neighbors in either input.

    This is the formula of Sakana AI's replication of RL's Razor.
    """
    if first.is_degenerate or second.is_degenerate:
        return None
    edges = first.mutual_graph + second.mutual_graph
    x, y = (_compute_kernel(r.centered, edges).data for r in (first, second))
    return _divide_by_sqrt(x @ y, (x @ x) * (y @ y))


def compute_cknna_huh(first: Representation, second: Representation) -> float | None:
    """Return the unbiased HSIC of cosine kernels over directed neighbors (Huh et al., 2024)."""
    if first.is_degenerate or second.is_degenerate:
        return None
    common_edges = first.directed_graph.multiply(second.directed_graph)
    x, y = (_compute_kernel(r.normalized, r.directed_graph) for r in (first, second))
    cross_hsic = _compute_hsic(x.multiply(common_edges), y.multiply(common_edges))
    return _divide_by_sqrt(cross_hsic, max(_compute_hsic(x, x), 0) * _compute_hsic(y, y))


def _divide_by_sqrt(numerator: float, squared_denominator: float) -> float | None:
    return float(numerator / squared_denominator**0.5) if squared_denominator > 0 else None


def _compute_hsic(x: csr_array, y: csr_array) -> float:
    """Omit the factor 1 / (n (n - 3)), which cancels."""
    n = x.shape[0]
    path_sum = x.sum(axis=0) @ y.sum(axis=1)
    return x.multiply(y.T).sum() + x.sum() * y.sum() / ((n - 1) * (n - 2)) - 2 * path_sum / (n - 2)


def _find_neighbors(points: Tensor, k: int) -> csr_array:
    point_count, fp32_points = len(points), (points / points.abs().max()).float()
    candidate_count = min(point_count - 1, k + _EXTRA_CANDIDATES)
    block_size = max(1, _BLOCK_VALUES // max(point_count, 4 * candidate_count * points.shape[1]))
    neighbors = []
    for start in range(0, point_count, block_size):
        similarities = linear(fp32_points[start : start + block_size], fp32_points)
        similarities.diagonal(start).fill_(-torch.inf)
        candidates = similarities.topk(candidate_count, sorted=False).indices
        exact_scores = (points[candidates] @ points[start : start + block_size, :, None])[:, :, 0]
        neighbors.append(candidates.gather(1, exact_scores.topk(k).indices))
    rows, columns = np.arange(point_count).repeat(k), torch.cat(neighbors).flatten().numpy()
    return csr_array((np.ones(len(rows)), (rows, columns)), shape=(point_count, point_count))


def _compute_kernel(points: Tensor, edges: csr_array) -> csr_array:
    """Return the inner products of `points` on `edges` only."""
    endpoints = torch.from_numpy(np.stack(edges.tocoo().coords, axis=1)).long()
    blocks = endpoints.split(max(1, _BLOCK_VALUES // (16 * points.shape[1])))
    products = [torch.linalg.vecdot(points[e[:, 0]], points[e[:, 1]]) for e in blocks]
    return csr_array((torch.cat(products).numpy(), edges.indices, edges.indptr), edges.shape)
