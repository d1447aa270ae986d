"""Table 1 and the other summary statistics of a sweep."""

from typing import Any

import numpy as np

from learnscope import stats
from learnscope.studies.razor.measure import PROBES

TABLE_1 = {  # metric name: (label, the paper's R squared)
    "forward_kl_new": ("Forward KL", 0.96),
    "reverse_kl_new": ("Reverse KL", 0.93),
    "total_variation_new": ("Total variation", 0.80),
    "distribution_l2_new": ("Distribution L2", 0.56),
    "activation_l1_new": ("Activation L1", 0.52),
    "activation_l2_new": ("Activation L2", 0.55),
    "spectral": ("Spectral norm", 0.58),
    "weight_l1": ("Weight L1", 0.34),
    "fisher_l2_old": ("Fisher L2 (old task)", 0.58),
}
TARGET_ACCURACY = 0.95


def list_checkpoints(runs: list[dict], last_only: bool = False) -> list[dict[str, Any]]:
    """Return one row per checkpoint, with its run's settings and index."""
    return [
        {name: run[name] for name in run if name != "checkpoints"} | {"run": run_index} | checkpoint
        for run_index, run in enumerate(runs)
        for checkpoint in run["checkpoints"][-1 if last_only else 0 :]
    ]


def get_column(rows: list[dict[str, Any]], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], dtype=float)


def summarize_runs(runs: list[dict]) -> dict[str, Any]:
    rows, fits = list_checkpoints(runs), {}
    forgetting, run_indices = get_column(rows, "forgetting"), get_column(rows, "run")
    old_task_names = [name.replace("_new", "_old") for name in TABLE_1 if name.endswith("_new")]
    for name in (*TABLE_1, *old_task_names, "fisher_l2_new"):
        values = get_column(rows, name)
        fits[name] = {
            "r_squared": stats.estimate_quadratic_r_squared(values, forgetting, run_indices),
            "spearman": stats.compute_spearman(values, forgetting),
        }
    best_old_accuracy = dict.fromkeys(run["method"] for run in runs)
    for row in rows:
        if row["accuracy_new"] >= TARGET_ACCURACY:
            previous_best = best_old_accuracy[row["method"]] or 0.0
            best_old_accuracy[row["method"]] = max(previous_best, row["accuracy_old"])
    return {
        "runs": len(runs),
        "checkpoints": len(rows),
        "base": {task: rows[0][f"base_accuracy_{task}"] for task in ("new", "old")},
        "predictors": fits,
        "best_old_accuracy_once_learned": best_old_accuracy,
    }


def build_trajectories(runs: list[dict]) -> list[dict[str, Any]]:
    keys = ("step", "epoch", "forgetting", *(f"cknna_{probe}" for probe in PROBES))
    return [
        {name: run[name] for name in run if name != "checkpoints"}
        | {key: [checkpoint[key] for checkpoint in run["checkpoints"]] for key in keys}
        for run in runs
    ]
