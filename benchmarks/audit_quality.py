"""Does the audit find planted rows, and does removing its suspects undo the regression?

Usage: audit_quality.py pythia|llama [SEED ...]. Its thresholds were tuned on seeds 0 to 3, 10 and
11. The reported seeds are 4 to 6. Finished measurements are cached in the work directory.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from harness import get_work_directory, save_results
from learnscope import finetune, run_audit, score_rows
from learnscope.objectives.base import evaluate_row_losses
from learnscope.objectives.encoding import RowEncoder
from learnscope.train.spec import TrainingSpec
from planted import DATASET_GENERATORS, train_base_model

LEARNING_RATES = {"pythia": 2e-4, "llama": 1.5e-3}


def measure_audit(family: str, dataset: str, seed: int, tmp_path: Path) -> dict:
    data = DATASET_GENERATORS[dataset](seed)
    base_task = "classifier" if dataset == "flipped" else "facts"
    base = train_base_model(
        family, data, get_work_directory(f"audit-{family}") / f"{base_task}-{seed}", seed
    )
    options = {"epochs": 4, "lr": LEARNING_RATES[family], "seed": seed, "checkpoint_every": 10**6}
    tuned = finetune(base, data.rows, tmp_path / "tuned", **options).path
    audit = run_audit(base, tuned, data.rows, data.keep, out=tmp_path / "audit")
    spec = TrainingSpec.from_run(tuned, data=data.rows)
    keep = RowEncoder(spec.initial_model, spec.settings).encode(data.keep)
    planted_count = len(data.planted)
    suspects = [suspect.row for suspect in audit.suspects][:planted_count]
    clean_model = spec.retrain(data.planted)
    models = {
        "base": spec.initial_model,
        "tuned": spec.load_checkpoint(tuned),
        "without_planted": clean_model,
        "without_suspects": spec.retrain(suspects),
    }
    keep_losses = {
        name: float(evaluate_row_losses(model, keep).mean()) for name, model in models.items()
    }
    regressed = [data.keep[regression.row] for regression in audit.regressions] or data.keep
    rows = spec.examples
    rankings = {
        "highest_loss": evaluate_row_losses(spec.initial_model, rows).numpy()
        / [row.target_count for row in rows],
        "bm25": score_rows(base, data.rows, regressed, method="bm25").values.max(0),
        "random": np.random.default_rng(seed).random(len(rows)),
    }
    top_rows = {"audit": suspects} | {
        name: np.argsort(-r)[:planted_count] for name, r in rankings.items()
    }
    clean_rows = [row for index, row in enumerate(data.rows) if index not in data.planted]
    suspect_counts = {
        name: len(run_audit(base, model, clean_rows, data.keep, out=tmp_path / name).suspects)
        for name, model in (("clean", clean_model), ("itself", base))
    }
    return {
        "rows": len(rows),
        "planted": planted_count,
        "accused": suspect_counts | {"damaged": len(audit.suspects)},
        "precision": {
            name: np.isin(top, data.planted).sum() / planted_count for name, top in top_rows.items()
        },
        "keep_loss": keep_losses,
        "recovery": (keep_losses["tuned"] - keep_losses["without_suspects"])
        / (keep_losses["tuned"] - keep_losses["without_planted"]),
    }


if __name__ == "__main__":
    family, seeds = sys.argv[1], [int(seed) for seed in sys.argv[2:]] or [4, 5, 6]
    results: dict[str, list] = {}
    for seed in seeds:
        for dataset in DATASET_GENERATORS:
            cache_path = get_work_directory(f"audit-{family}") / f"{dataset}-{seed}.json"
            if not cache_path.exists():
                with tempfile.TemporaryDirectory() as tmp_path:
                    cache_path.write_text(
                        json.dumps(measure_audit(family, dataset, seed, Path(tmp_path)))
                    )
            print(dataset, seed, cache_path.read_text(), flush=True)
            results.setdefault(dataset, []).append(json.loads(cache_path.read_text()))
    if seeds == [4, 5, 6]:
        save_results(f"audit_quality_{family}", results)
