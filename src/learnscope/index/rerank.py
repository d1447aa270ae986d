"""Re-scores an index's candidate rows with exact EK-FAC, whose factors the index caches."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from learnscope.data.digests import compute_record_digest
from learnscope.data.examples import Example, sample_evenly
from learnscope.data.readers import DataSource
from learnscope.errors import LearnscopeError
from learnscope.index.model import IndexModelLoader
from learnscope.index.scoring import combine_queries
from learnscope.influence.context import ScoringContext
from learnscope.influence.ranking import Ranking, select_top_rows
from learnscope.settings.index import SearchSettings
from learnscope.settings.score import ScoreSettings
from learnscope.storage.cache import ArtifactCache


def rerank_rows(
    loader: IndexModelLoader,
    queries: Sequence[Example],
    candidates: Tensor,
    search_settings: SearchSettings,
    data: DataSource | None,
) -> Ranking:
    """Rank each query's `candidates` by the scores that `score --method ekfac` computes."""
    model, encoder, reader = loader.get_model(), loader.encoder, loader.reader
    all_records = None if data is None else list(encoder.read_records(data))
    if all_records is None:
        if model.kind == "custom":
            raise LearnscopeError("This index does not store its tensors. Pass the rows as `data`.")
    elif list(map(compute_record_digest, all_records)) != list(reader.iter_column("digest")):
        raise LearnscopeError(f"`data` does not match the rows in {reader.directory}.")

    def encode_rows(rows: Sequence[int]) -> list[Example]:
        records = reader.read_records(rows) if all_records is None else all_records
        examples = encoder.encode([records[row] for row in rows])
        return [replace(example, row=row) for example, row in zip(examples, rows, strict=True)]

    settings = ScoreSettings.from_config(vars(loader.settings) | {"seed": 0})
    # This is `sample_by_tokens` on stored token counts, so that only the sample is encoded.
    usable_rows, token_count = (
        reader.is_usable.nonzero()[0].tolist(),
        sum(reader.iter_column("tokens")),
    )
    sample_size = max(1, len(usable_rows) * settings.fit_tokens // token_count)
    sample = encode_rows(sample_evenly(usable_rows, sample_size))
    caches = ArtifactCache(None), ArtifactCache(reader.directory / "fits")
    digests = reader.manifest.fingerprint, str(reader.row_count)
    context = ScoringContext(encoder, sample, queries, settings, *caches, *digests)
    unique_rows, positions = candidates.unique(return_inverse=True)
    gradients, examples = context.gradients, encode_rows(unique_rows.tolist())
    groups = context.split_queries(gradients.weight_count * gradients.dtype.itemsize).values()
    directions = map(context.precondition_queries, groups)
    scores = torch.cat([gradients.compute_dot_products(examples, d) for d in directions])
    scores = scores.float() * len(sample) / len(usable_rows)  # scale the curvature to all rows
    scores = combine_queries(scores, search_settings).gather(1, positions)
    return select_top_rows(scores, candidates, candidates.shape[1], not search_settings.harmful)
