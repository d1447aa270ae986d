"""TRAK (Park et al., 2023). An ensemble averages kernels and error probabilities separately."""

from collections.abc import Sequence
from itertools import batched

import torch
from torch import Tensor

from learnscope.data.examples import Example
from learnscope.gradients.covariance import Covariance
from learnscope.gradients.projection import draw_projections
from learnscope.gradients.sketch import Sketcher
from learnscope.influence.context import ScoringContext
from learnscope.models.kernels import linear
from learnscope.models.text import LanguageModel
from learnscope.objectives.base import compute_log_odds_losses
from learnscope.storage.tensors import Tensors


def compute_trak(context: ScoringContext) -> Tensor:
    checkpoints = context.checkpoints
    members = map(context.with_checkpoint, checkpoints) if checkpoints else [context]
    kernel, errors = torch.zeros(()), torch.zeros(())
    for index, member in enumerate(members):
        member_kernel, member_errors = _compute_member(member, context.settings.seed + index)
        kernel, errors = kernel + member_kernel, errors + member_errors
    return kernel * errors / max(1, len(checkpoints)) ** 2


def _compute_member(context: ScoringContext, seed: int) -> tuple[Tensor, Tensor]:
    capture, dim, cache = context.gradients.capture, context.settings.projection_dim, context.cache
    sketcher = Sketcher(capture, draw_projections(capture.layers, dim, seed))
    # The layers' sketches are summed. A narrow one is zero-padded, so each is permuted first.
    generator = torch.Generator().manual_seed(seed)
    permutations = torch.stack(
        [torch.randperm(dim**2, generator=generator) for _ in capture.layers]
    )
    signs = torch.randint(2, permutations.shape, generator=generator) * 2.0 - 1

    def compute_features(examples: Sequence[Example]) -> Tensors:
        features, losses = [], []
        with capture.open_session(context.gradients.precision) as session:
            for chunk in batched(examples, 128):
                sketches = sketcher.sketch(session, chunk, compute_log_odds_losses)
                permuted = sketches.values.gather(2, permutations.expand_as(sketches.values))
                features.append(permuted.mul_(signs).sum(1))
                losses.append(sketches.losses / torch.tensor([row.target_count for row in chunk]))
        errors = -torch.expm1(-torch.cat(losses).abs())  # 1 - p: the loss's slope in the log-odds
        is_log_odds = isinstance(capture.model, LanguageModel)
        divisor = 1 if is_log_odds else errors.clamp(min=1e-6)[:, None]
        return {"features": torch.cat(features) / divisor, "wrong": errors}

    chunks, covariance = context.split_rows(f"trak-{seed}"), Covariance(dim**2, torch.float64)
    cache.compute_units(cache.find_missing(chunks), compute_features, "Features")
    for name in chunks:
        covariance.add(cache[name]["features"])
    diagonal = covariance.matrix.diagonal()
    diagonal.add_(context.damping * diagonal.mean() + 1e-300)
    queries = compute_features(context.queries)["features"].double()
    directions = torch.linalg.solve(covariance.matrix, queries.T).T.float()
    kernel = torch.cat([linear(directions, cache[name]["features"]) for name in chunks], dim=1)
    return kernel, torch.cat([cache[name]["wrong"] for name in chunks])
