"""Search over a million rows: exact search against read throughput, FAISS, and the 8-bit store.

The rows are MNIST digits, each shifted by up to two pixels, under a trained MLP at P = 16.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from harness import get_work_directory, save_results, time_process
from learnscope import build_index, finetune, open_index
from learnscope.studies.razor.mnist import load_images
from small_models import build_mnist_mlp

ROW_COUNT, QUERY_COUNT = 1_000_000, 50
WORK_DIRECTORY = get_work_directory("large-index")


def generate_shifted_digits() -> Iterator[tuple]:
    images, labels = load_images("mnist", True)
    for shift_index, start in enumerate(range(0, ROW_COUNT, len(images))):
        shift = shift_index // 5 - 2, shift_index % 5 - 2
        shifted = images.view(-1, 28, 28).roll(shift, (1, 2)).flatten(1)
        yield from zip(shifted[: ROW_COUNT - start], labels.tolist(), strict=False)


def build_indexes() -> None:
    torch.manual_seed(0)
    rows = list(zip(*(tensor[:20000] for tensor in load_images("mnist", True)), strict=True))
    model = finetune(
        build_mnist_mlp(), rows, WORK_DIRECTORY / "run", lr=2e-3, batch_size=128, epochs=2
    ).model
    for bits in (16, 8):
        if not (WORK_DIRECTORY / str(bits) / "results.json").exists():
            build_index(
                model,
                generate_shifted_digits(),
                WORK_DIRECTORY / str(bits),
                projection_dim=16,
                bits=bits,
            )


def load_index_and_queries(bits: int) -> tuple[Any, list]:
    model = build_mnist_mlp()
    model.load_state_dict(load_file(WORK_DIRECTORY / "run/model.safetensors"))
    queries = list(zip(*load_images("mnist", False), strict=True))[:QUERY_COUNT]
    return open_index(WORK_DIRECTORY / str(bits), model), queries


def time_function(function: Callable[[], Any], evicted: list[Path]) -> float:
    """Return the median of five runs, each after evicting `evicted` from the page cache."""
    times = []
    for _ in range(5):
        for path in evicted:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start_time = time.perf_counter()
        function()
        times.append(time.perf_counter() - start_time)
    return statistics.median(times)


def search_top_rows(index: Any, queries: list, **options: Any) -> list[list[int]]:
    return [[m.row for m in query.matches] for query in index.search(queries, **options).queries]


def compute_overlap(first: list[list[int]], second: list[list[int]]) -> float:
    return float(np.mean([len({*a} & {*b}) / len(a) for a, b in zip(first, second, strict=True)]))


def measure_search() -> dict:
    (index, queries), (index_8_bit, _) = load_index_and_queries(16), load_index_and_queries(8)
    files, buffer = [shard.path for shard in index.reader.shards], bytearray(1 << 20)

    def read_shards() -> None:
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    exact = search_top_rows(index, queries)
    results: dict[str, Any] = {
        "bytes": [
            sum(s.path.stat().st_size for s in i.reader.shards) for i in (index, index_8_bit)
        ],
        "8_bit_top_ten_shared": compute_overlap(exact, search_top_rows(index_8_bit, queries)),
    }
    for cache, evicted in (("cached", []), ("from_disk", files)):
        results[f"seconds_{cache}"] = {
            "read": time_function(read_shards, evicted),
            "exact": time_function(lambda: search_top_rows(index, queries[:1]), evicted),
        }
    results["faiss_recall_at_10"] = compute_overlap(
        exact, search_top_rows(index, queries, approximate=True)
    )
    # Its pages stay mapped, so it cannot be timed from disk. Each run takes a new query instead.
    unseen_queries = iter(
        zip(*(tensor[-5:] for tensor in load_images("mnist", False)), strict=True)
    )
    results["seconds_faiss"] = time_function(
        lambda: search_top_rows(index, [next(unseen_queries)], approximate=True), []
    )
    return results


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["build"]:
            build_indexes()
        case ["search"]:
            index, queries = load_index_and_queries(16)
            search_top_rows(index, queries[:1])
        case ["load"]:
            load_index_and_queries(16)
        case _:
            time_process([sys.executable, __file__, "build"])
            peaks = {
                step: time_process([sys.executable, __file__, step]).peak_mb
                for step in ("load", "search")
            }
            save_results("large_index", measure_search() | {"peak_mb": peaks})
