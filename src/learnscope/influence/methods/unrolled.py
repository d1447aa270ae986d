"""Unrolled differentiation through a `finetune` run, a group of queries at a time."""

import torch
from torch import Tensor

from learnscope import distributed
from learnscope.errors import LearnscopeError
from learnscope.influence.context import ScoringContext
from learnscope.train.checkpoints import list_finished_checkpoints
from learnscope.train.spec import TrainingSpec
from learnscope.train.unrolled import COPIES_PER_QUERY, check_smoothness, compute_unrolled_scores

_MAX_QUERIES_PER_REPLAY = 16  # a kill loses at most one replay


def compute_unrolled(context: ScoringContext) -> Tensor:
    if context.training_run is None:
        raise LearnscopeError(
            "`unrolled` requires a `learnscope finetune` directory. Pass it as --model or --run."
        )
    model, cache = context.encoder.model, context.cache
    spec = TrainingSpec.from_run(
        context.training_run,
        model=context.base,
        data=context.records,
        device=context.settings.device,
        tokenizer=model.tokenizer,
        task=model.task,
    )
    list_finished_checkpoints(context.training_run)
    trained_bytes = sum(p.nbytes for p in spec.initial_model.module.parameters() if p.requires_grad)
    # Half of the memory budget is for the replay's states.
    groups = context.split_queries(2 * COPIES_PER_QUERY * trained_bytes, _MAX_QUERIES_PER_REPLAY)
    groups = {f"{spec.digest}-{name}": queries for name, queries in groups.items()}
    if cache.find_missing(groups):
        distributed.run_on_rank_zero(check_smoothness)(spec, model)
    budget = context.memory_budget_bytes // 2
    results = cache.map(
        groups, lambda q: {"scores": compute_unrolled_scores(spec, q, budget)}, "Queries"
    )
    return torch.cat([result["scores"] for result in results])[:, [row.row for row in context.rows]]
