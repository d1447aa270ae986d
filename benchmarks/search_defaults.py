"""Which settings of `index` and `search` retrieve best. The defaults come from this table.

pythia-14m learns synthetic facts, three templates each. A match is correct when it states the fact
of the query, which is either a fourth template or a question with its answer scored.
"""

import random
import tempfile
from collections import defaultdict
from pathlib import Path

import learnscope
from harness import save_results
from learnscope import stats
from learnscope.studies.facts import generate_facts

SEEDS = (100, 101, 102)  # the studies use 0, 1 and 2
SETTINGS = {
    "dot": {"score": "dot", "precondition": "none"},
    "cosine": {"precondition": "none"},
    "dot, preconditioned": {"score": "dot"},
    "cosine, query preconditioned": {"sides": "query"},
    "cosine, both sides": {},
}


def measure_recall(seed: int, directory: Path) -> dict[str, float]:
    rng, facts = random.Random(seed), generate_facts(80, seed)
    rows, queries = [], []
    for fact in facts:
        query_template, *train_templates = rng.sample(range(8), 4)
        rows += [{"text": fact.format_sentence(i), "key": fact.key} for i in train_templates]
        queries.append({"text": fact.format_sentence(query_template), "key": fact.key})
        queries.append({"prompt": fact.question, "completion": f" {fact.value}", "key": fact.key})
    train_options = {
        "epochs": 4,
        "lr": 3e-4,
        "batch_size": 32,
        "seed": seed,
        "checkpoint_every": 999,
    }
    tuned = learnscope.finetune("EleutherAI/pythia-14m", rows, directory / "model", **train_options)
    recalls = {}
    for dim in (16, 32):
        index = learnscope.build_index(tuned.path, rows, directory / str(dim), projection_dim=dim)
        query_sketches = index.sketch(queries)
        for name, options in SETTINGS.items():
            metrics = index.search(query_sketches, top=1, key_column="key", **options).metrics
            recalls[f"p={dim}, {name}"] = metrics["recall@1"].value
    return recalls


if __name__ == "__main__":
    recalls = defaultdict(list)
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as tmp_path:
            for name, recall in measure_recall(seed, Path(tmp_path)).items():
                recalls[name].append(recall)
    save_results(
        "search_defaults",
        {name: stats.estimate_mean(values, (0, 1)) for name, values in recalls.items()},
    )
