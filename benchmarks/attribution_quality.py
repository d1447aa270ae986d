"""The LDS and time of every scoring method, and of the peers' EK-FAC, on the same retrains.

Usage: attribution_quality.py mnist|language [SEED]. Settings were tuned on seed 0, which has
other rows and queries than the reported seed 1. Finished steps are cached in the work directory.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from ekfac_peers import run_ekfac
from harness import get_data_path, get_work_directory, save_results
from learnscope import build_index, finetune, measure_drift, score_rows, stats, validate_scores
from learnscope.storage.atomic import write_json_lines
from learnscope.studies.razor.mnist import load_images
from small_models import build_mnist_mlp, read_wikitext_chunks, train_small_language_model

QUERY_COUNT, RETRAIN_COUNT = 24, 80


@dataclass
class Workload:
    base: Any
    rows: Any
    queries: Any
    held_out: Any
    train_options: dict
    peers: dict[str, tuple] = field(default_factory=dict)


def build_mnist_workload(directory: Path, seed: int) -> Workload:
    def save_subset(train: bool, size: int, name: str) -> list:
        images, labels = (x[seed * size :][:size].clone() for x in load_images("mnist", train))
        save_file({"images": images, "labels": labels}, directory / f"{name}.safetensors")
        return list(zip(images, labels, strict=True))

    torch.manual_seed(seed)
    rows, queries = save_subset(True, 5000, "rows"), save_subset(False, QUERY_COUNT, "queries")
    held_out = list(zip(*load_images("mnist", False), strict=True))
    options = {"epochs": 6, "batch_size": 125, "lr": 1e-2, "adam_eps": 3e-2, "warmup": 0.25}
    files = [directory / f"{name}.safetensors" for name in ("run/model", "rows", "queries")]
    return Workload(
        build_mnist_mlp(), rows, queries, held_out, options, {"kronfluence": tuple(files)}
    )


def build_language_workload(directory: Path, seed: int) -> Workload:
    chunks = read_wikitext_chunks(get_data_path("wikitext2/test.txt"))
    passages = np.random.default_rng(0).permutation(chunks)[seed * 1000 :][:1000]
    files = {
        "rows": passages[:768],
        "queries": passages[768 : 768 + QUERY_COUNT],
        "held_out": passages[768:],
    }
    for name, texts in files.items():
        write_json_lines(directory / f"{name}.jsonl", ({"text": str(text)} for text in texts))
    rows, queries, held_out = (directory / f"{name}.jsonl" for name in files)
    options = {"epochs": 2, "batch_size": 32, "lr": 5e-3, "adam_eps": 1e-3, "warmup": 0.25}
    peers = dict.fromkeys(("kronfluence", "bergson"), (directory / "run", rows, queries))
    return Workload(train_small_language_model(), rows, queries, held_out, options, peers)


def build_scorers(
    workload: Workload, directory: Path, model: Any
) -> dict[str, Callable[[], np.ndarray]]:
    def build_scorer(method: str, **options: Any) -> Callable[[], np.ndarray]:
        inputs = model, workload.rows, workload.queries
        return lambda: score_rows(*inputs, method=method, **options).values

    def train_member(seed: int) -> Any:
        out = directory / f"member-{seed}"
        return finetune(
            workload.base, workload.rows, out, **workload.train_options, seed=seed
        ).model

    def score_with_ensemble() -> np.ndarray:
        members = [model, *map(train_member, range(1, 4))]
        return build_scorer("trak", checkpoints=members)()

    def score_with_index() -> np.ndarray:
        index = build_index(model, workload.rows, directory / "index")
        return index.scores(workload.queries, score="dot")

    run = {"run": directory / "run"}
    scorers = {
        "unrolled": build_scorer("unrolled", base=workload.base, **run),
        "ekfac-cg": build_scorer("ekfac-cg"),
        "ekfac": build_scorer("ekfac"),
        "index": score_with_index,
        "trak": build_scorer("trak"),
        "trak, 4 models": score_with_ensemble,
        "tracin": build_scorer("tracin", **run),
        "dot": build_scorer("dot"),
        "cosine": build_scorer("cosine"),
    }
    if isinstance(workload.rows, Path):
        scorers["bm25"] = build_scorer("bm25")
    return scorers | {
        peer: lambda peer=peer, files=files: run_ekfac(peer, *files)[1]
        for peer, files in workload.peers.items()
    }


def measure_quality(name: str, seed: int) -> dict:
    directory = get_work_directory(f"quality-{name}-{seed}")
    build_workload = {"mnist": build_mnist_workload, "language": build_language_workload}[name]
    workload = build_workload(directory, seed)
    workload.train_options["precision"] = "fp32"
    run = finetune(workload.base, workload.rows, directory / "run", **workload.train_options)
    model = run.model if name == "mnist" else run.path
    drift = measure_drift(workload.base, model, workload.held_out, outputs_only=True).data
    scores, seconds = {}, {}
    for method, compute in build_scorers(workload, directory, model).items():
        cache_path = directory / f"{method}.json"
        if not cache_path.exists():
            start_time = time.perf_counter()
            values = compute().tolist()
            cache_path.write_text(json.dumps([time.perf_counter() - start_time, values]))
        seconds[method], values = json.loads(cache_path.read_text())
        scores[method] = np.array(values)
    inputs = {"base": workload.base, "data": workload.rows, "queries": workload.queries}
    options = {"retrains": RETRAIN_COUNT, "leave_out": 0.05, "removal_queries": 0}
    validation = validate_scores(scores, run.path, directory / "check", **inputs, **options)
    ekfac_lds = np.array(next(m for m in validation.methods if m.name == "ekfac").query_lds)
    return {
        "threads": torch.get_num_threads(),
        "recipe": workload.train_options,
        "held_out": {"loss_change": drift.loss_change, "accuracy": drift.tuned_accuracy},
        "methods": {
            method.name: {
                "lds": method.lds,
                "lds_minus_ekfac": stats.estimate_mean(method.query_lds - ekfac_lds),
                "seconds": seconds[method.name],
            }
            for method in validation.methods
        },
    }


if __name__ == "__main__":
    task, seed = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1
    results = measure_quality(task, seed)
    if seed == 1:
        save_results(f"attribution_quality_{task}", results)
    else:
        print(results)
