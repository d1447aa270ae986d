"""Baselines: the dot product and cosine of plain gradients, and BM25 on the rows' text."""

import torch
from torch import Tensor

from learnscope.bm25 import compute_bm25_scores
from learnscope.influence.context import ScoringContext


def compute_dot(context: ScoringContext) -> Tensor:
    return context.compute_products(context.gradients.compute_gradients)


def compute_cosine(context: ScoringContext) -> Tensor:
    compute_norms, chunks = context.gradients.compute_norms, context.split_rows("lengths")
    results = context.cache.map(chunks, lambda rows: {"lengths": compute_norms(rows)}, "Norms")
    norms = compute_norms(context.queries)[:, None] * torch.cat([r["lengths"] for r in results])
    return (compute_dot(context) / norms).where(norms > 0, 0).clamp(-1, 1)


def compute_bm25(context: ScoringContext) -> Tensor:
    texts = ([example.text for example in examples] for examples in (context.rows, context.queries))
    return torch.from_numpy(compute_bm25_scores(*texts))
