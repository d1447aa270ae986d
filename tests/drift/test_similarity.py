import pytest
import torch
from torch.nn import functional as F

from learnscope.drift.similarity import (
    Representation,
    compute_cka,
    compute_cknna,
    compute_cknna_huh,
)


def build_neighbor_mask(gram, k):
    top = gram.clone().fill_diagonal_(-torch.inf).topk(k).indices
    return torch.zeros_like(gram).scatter_(1, top, 1)


def compute_centered_gram(points):
    centering = torch.eye(len(points), dtype=torch.float64) - 1 / len(points)
    return centering @ points @ points.T @ centering


def compute_dense_cka(x, y, k):
    return F.cosine_similarity(
        compute_centered_gram(x).flatten(), compute_centered_gram(y).flatten(), dim=0
    )


def compute_dense_cknna(x, y, k):
    grams = [compute_centered_gram(x), compute_centered_gram(y)]
    mask = sum(build_neighbor_mask(gram, k) * build_neighbor_mask(gram, k).T for gram in grams) > 0
    return F.cosine_similarity(grams[0][mask], grams[1][mask], dim=0)


def compute_dense_cknna_huh(x, y, k):
    n, grams = len(x), [F.normalize(points) @ F.normalize(points).T for points in (x, y)]

    def compute_hsic(a, b):
        mask = build_neighbor_mask(a, k) * build_neighbor_mask(b, k)
        a, b = a * mask, b * mask
        terms = (a * b.T).sum() + a.sum() * b.sum() / ((n - 1) * (n - 2))
        return (terms - 2 * (a @ b).sum() / (n - 2)) / (n * (n - 3))

    self_hsic = [compute_hsic(gram, gram) for gram in grams]
    return compute_hsic(*grams) / (self_hsic[0] * self_hsic[1]).sqrt()


def generate_features(n, d):
    torch.manual_seed(n)
    x = torch.randn(n, d, dtype=torch.float64).relu() + 0.1
    return x, (x + 0.3 * torch.randn_like(x))[:, 1:]


@pytest.mark.parametrize(("n", "d", "k"), [(30, 50, 3), (200, 16, 10), (900, 64, 10), (20, 8, 19)])
@pytest.mark.parametrize("scale", [1, 1e-20])
def test_similarity_matches_dense_formula_at_any_scale(n, d, k, scale):
    x, y = generate_features(n, d)
    representations = Representation(x * scale, k), Representation(y, k)
    for compute_sparse, compute_dense in (
        (compute_cka, compute_dense_cka),
        (compute_cknna, compute_dense_cknna),
        (compute_cknna_huh, compute_dense_cknna_huh),
    ):
        assert compute_sparse(*representations) == pytest.approx(
            compute_dense(x, y, k).item(), abs=1e-9
        )


@pytest.mark.parametrize("constant_features", [torch.zeros(30, 4), torch.ones(30, 4) * 0.1])
def test_similarity_is_undefined_for_constant_features(constant_features):
    representations = Representation(constant_features), Representation(generate_features(30, 4)[0])
    for compute_metric in (compute_cka, compute_cknna, compute_cknna_huh):
        assert compute_metric(*representations) is None
