"""BM25, the text-search baseline."""

from collections.abc import Iterable

import numpy as np

from learnscope.errors import LearnscopeError


def compute_bm25_scores(row_texts: Iterable[str], query_texts: Iterable[str]) -> np.ndarray:
    """Return `[queries, rows]` scores."""
    import bm25s

    rows = bm25s.tokenize(list(row_texts), stopwords=None, show_progress=False)
    if not any(rows.ids):
        raise LearnscopeError("BM25 needs text, and these rows have none.")
    retriever = bm25s.BM25()
    retriever.index(rows, show_progress=False)
    queries = bm25s.tokenize(
        list(query_texts), stopwords=None, return_ids=False, show_progress=False
    )
    return np.stack([retriever.get_scores_from_ids(retriever.get_tokens_ids(q)) for q in queries])
