"""Approximate search: FAISS finds candidates by the sketches' sign bits, for exact scoring."""

import numpy as np
import torch
from torch import Tensor

from learnscope.errors import import_extra
from learnscope.index.scoring import GradientScorer
from learnscope.influence.ranking import Ranking, select_top_rows

_MIN_CANDIDATES, _CANDIDATES_PER_MATCH = 400, 20


def search_approximately(
    scorer: GradientScorer, sketches: Tensor, count: int, largest: bool
) -> Ranking:
    """Rank the rows nearest to `sketches` in Hamming distance, which falls as the cosine rises."""
    faiss = import_extra("faiss", "--approximate", package="faiss-cpu")
    pipeline, reader = scorer.pipeline, scorer.reader
    rows = np.flatnonzero(reader.is_usable)

    def encode_rows() -> dict[str, Tensor]:
        blocks = [_pack_signs(pipeline.transform_rows(b)) for _, b in reader.iter_blocks()]
        return {"signs": torch.from_numpy(np.concatenate(blocks)[rows])}

    row_signs = reader.get_or_fit("signs", pipeline.cache_key, encode_rows)["signs"].numpy()
    query_signs = _pack_signs(pipeline.transform_queries(sketches) * (1 if largest else -1))
    candidate_count = min(len(rows), max(_MIN_CANDIDATES, _CANDIDATES_PER_MATCH * count))
    candidates = np.sort(rows[faiss.knn_hamming(query_signs, row_signs, candidate_count)[1]])
    scores = torch.stack([scorer.score_rows(*pair) for pair in enumerate(candidates)])
    return select_top_rows(scores, torch.from_numpy(candidates), count, largest)


def _pack_signs(sketches: Tensor) -> np.ndarray:
    # A narrow layer's sketch is zero-padded. The threshold ignores the rounding error there.
    values = sketches.flatten(1)
    return np.packbits((values > 1e-3 * values.abs().mean(1, keepdim=True)).numpy(), axis=1)
