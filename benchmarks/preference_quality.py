"""Whether default searches find the rows that taught a preference, in runs of TRL's trainers.

Usage: preference_quality.py (dpo | grpo | cost) SEED. `preference_runs.py` builds the data and
trains the models.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import preference_runs as runs
from harness import get_data_path, get_work_directory, save_results
from learnscope import Index, build_index, stats
from learnscope.data.readers import read_records

TIMED_PAIR_COUNT = 48
SEARCHES = {"default": {}, "no baseline": {"rollout_baseline": False}, "bm25": {"score": "bm25"}}


def measure_precision(index: Index, pairs: list[dict], is_planted: np.ndarray) -> dict:
    """Return the planted fraction of the top k rows, where k is the number planted."""
    count, results = int(is_planted.sum()), {}
    replies = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    for query_name, queries in (("pairs", pairs), ("replies", replies)):
        sketched = index.sketch(queries)
        for score, options in SEARCHES.items():
            scores = index.scores(sketched, **options)
            rankings = np.argsort(-np.vstack([scores, scores.mean(0)]), kind="stable")
            *each, combined = is_planted[rankings[:, :count]].mean(1)
            precision = {"each": stats.estimate_mean(each, (0, 1)), "mean of queries": combined}
            results[f"{query_name}, {score}"] = precision
    return {"rows": len(is_planted), "planted": count, **results}


def measure_pair_cost(model: Path, pairs: list[dict]) -> dict:
    """Time the indexing of pairs, whose reference is cached, and of the same tokens as SFT rows."""
    rows = [
        {"prompt": p["prompt"], "completion": p[name]}
        for p in pairs
        for name in ("chosen", "rejected")
    ]
    sources = {"dpo": (pairs, {}), "sft": (rows, {"objective": "sft", "loss_mask": "completion"})}
    seconds: dict[str, list[float]] = {name: [] for name in sources}
    tokens = {}
    for _ in range(2):
        for name, (data, options) in sources.items():
            with tempfile.TemporaryDirectory() as directory:
                summary = build_index(model, data, directory, **options).summary
            seconds[name].append(summary.seconds)
            tokens[name] = summary.tokens
    return {
        "tokens": tokens,
        "seconds": seconds,
        "ratio": min(seconds["dpo"]) / min(seconds["sft"]),
    }


def run_benchmark(name: str, seed: int) -> dict:
    rows = runs.read_short_rows(get_data_path("dolly/short.jsonl"), seed)
    model = get_work_directory("preferences") / f"{'grpo' if name == 'grpo' else 'dpo'}-{seed}"
    is_trained, (pairs, queries) = (
        (model / "training_args.bin").exists(),
        runs.build_pairs(rows, seed),
    )
    if name == "grpo":
        if not is_trained:
            runs.train_grpo(rows, model, seed)
        is_planted = runs.find_rewarded_shortcuts(list(read_records(model / "completions", ())))
        index = build_index(model, model / "completions", f"{model}-index")
        return measure_precision(index, runs.build_shortcut_queries(rows), np.array(is_planted))
    if not is_trained:
        runs.train_dpo(pairs, model, seed)
    if name == "cost":
        return measure_pair_cost(model, pairs[:TIMED_PAIR_COUNT])
    is_planted = [pair["kind"] == "planted" for pair in pairs]
    return measure_precision(
        build_index(model, pairs, f"{model}-index"), queries, np.array(is_planted)
    )


if __name__ == "__main__":
    save_results(
        f"preference_{sys.argv[1]}_{sys.argv[2]}", run_benchmark(sys.argv[1], int(sys.argv[2]))
    )
