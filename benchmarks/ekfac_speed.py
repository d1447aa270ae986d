"""EK-FAC against kronfluence's and bergson's: 100 paragraphs by 16 queries, whole processes.

On GPT-2 the peers run in bf16, which learnscope selects. On pythia-14m bf16 gradients are
inaccurate, so they run in fp32. Only the peers' finished runs are cached in the work directory.
"""

import json
import sys

import numpy as np

from ekfac_peers import run_ekfac
from harness import get_data_path, get_work_directory, save_results

WORKLOADS = {
    "pythia-14m": ("EleutherAI/pythia-14m", "fp32"),
    "gpt2": ("openai-community/gpt2", "bf16"),
}


def compare_tools(name: str) -> dict:
    model, precision = WORKLOADS[name]
    directory = get_work_directory(f"ekfac-{name}")
    lines = get_data_path("wikitext2/paragraphs.jsonl").read_text().splitlines(keepends=True)
    data, queries = directory / "rows.jsonl", get_data_path("wikitext2/queries.jsonl")
    data.write_text("".join(lines[:100]))
    runs = {}
    for tool in ("kronfluence", "bergson", "learnscope"):
        cache_path = directory / f"{tool}.json"
        if tool == "learnscope" or not cache_path.exists():
            timing, scores = run_ekfac(tool, model, data, queries, precision)
            cost = {"seconds": timing.seconds, "peak_mb": timing.peak_mb}
            cache_path.write_text(json.dumps(cost | {"scores": scores.tolist()}))
        runs[tool] = json.loads(cache_path.read_text())
    learnscope_scores = runs["learnscope"]["scores"]
    for run in runs.values():
        pairs = zip(run.pop("scores"), learnscope_scores, strict=True)
        run["correlation_with_learnscope"] = np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs])
    return runs


if __name__ == "__main__":
    for name in sys.argv[1:] or WORKLOADS:
        save_results(f"ekfac_speed_{name}", compare_tools(name))
