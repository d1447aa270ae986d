"""The recall of exact EK-FAC's top five rows by a search, with and without --rerank.

pythia-14m, 1,500 WikiText passages of 24 words, and 32 other passages as queries.
"""

import numpy as np

from harness import get_data_path, get_work_directory, save_results
from learnscope import build_index, score_rows, stats
from small_models import read_wikitext_chunks

MODEL, ROW_COUNT, QUERY_COUNT = "EleutherAI/pythia-14m", 1500, 32

if __name__ == "__main__":
    chunks = read_wikitext_chunks(get_data_path("wikitext2/test.txt"))
    texts = np.random.default_rng(0).permutation(chunks).tolist()
    rows, queries, directory = (
        texts[:ROW_COUNT],
        texts[ROW_COUNT : ROW_COUNT + QUERY_COUNT],
        get_work_directory("rerank"),
    )
    exact_top_rows = np.argsort(-score_rows(MODEL, rows, queries, out=directory / "exact").values)[
        :, :5
    ]
    index, results = build_index(MODEL, rows, directory / "index"), {}
    for depth in (None, ROW_COUNT // 30, ROW_COUNT // 10):
        query_results = index.search(queries, top=5, score="dot", rerank=depth).queries
        hits = [
            np.isin(expected, [m.row for m in q.matches])
            for expected, q in zip(exact_top_rows, query_results, strict=True)
        ]
        results[f"rerank {depth or 0}"] = stats.estimate_mean(np.mean(hits, axis=1), (0, 1))
    save_results("rerank_recall", results)
