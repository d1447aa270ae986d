"""Influence methods, one module each. Each returns `[queries, rows]` scores."""

from collections.abc import Callable

from torch import Tensor

from learnscope.influence.context import ScoringContext
from learnscope.influence.methods.baselines import compute_bm25, compute_cosine, compute_dot
from learnscope.influence.methods.ekfac import compute_ekfac, compute_ekfac_cg
from learnscope.influence.methods.tracin import compute_tracin
from learnscope.influence.methods.trak import compute_trak
from learnscope.influence.methods.unrolled import compute_unrolled
from learnscope.settings.score import Method

METHODS: dict[Method, Callable[[ScoringContext], Tensor]] = {
    "ekfac": compute_ekfac,
    "ekfac-cg": compute_ekfac_cg,
    "unrolled": compute_unrolled,
    "tracin": compute_tracin,
    "trak": compute_trak,
    "dot": compute_dot,
    "cosine": compute_cosine,
    "bm25": compute_bm25,
}
