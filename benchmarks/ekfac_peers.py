"""Runs each tool's EK-FAC as a whole process, and reads its scores as queries by rows."""

import json
import tempfile
from pathlib import Path

import numpy as np

from harness import BENCHMARK_DIR, PEER_BIN_DIR, Timing, time_learnscope, time_process


def run_ekfac(
    tool: str, model: str | Path, data: Path, queries: Path, precision: str = "fp32"
) -> tuple[Timing, np.ndarray]:
    """Run `tool`. `precision` applies to the peers only, since learnscope selects its own."""
    with tempfile.TemporaryDirectory() as directory:
        out = Path(directory) / "out"
        if tool == "learnscope":
            flags = ["--model", model, "--data", data, "--queries", queries, "--out", out]
            timing = time_learnscope("score", *flags, "--method", "ekfac")
            return timing, np.load(out / "scores.npy")
        if tool == "kronfluence":
            script = BENCHMARK_DIR / "peer_kronfluence.py"
            timing = time_process(
                [PEER_BIN_DIR / "python", script, model, data, queries, out, precision]
            )
            return timing, np.load(f"{out}.npy")
        flags = ["--model", model, "--data.dataset", data, "--query.dataset", queries]
        flags += ["--method", "kfac", "--hessian_cfg.ev_correction", "true"]
        flags += ["--projection_dim", 0, "--include_bias", "true", "--token_batch_size", 1024]
        flags += ["--data.truncation", "true", "--query.truncation", "true"]
        flags += ["--index_cfg.precision", precision, "--score_cfg.precision", precision]
        timing = time_process([PEER_BIN_DIR / "bergson", "ekfac", out, *flags])
        return timing, _read_bergson_scores(out / "scores")


def _read_bergson_scores(directory: Path) -> np.ndarray:
    script = (
        "import json, sys, pathlib, numpy; from bergson.data import load_scores; "
        "scores = numpy.asarray(load_scores(pathlib.Path(sys.argv[1]))[:], dtype='float32'); "
        "print(json.dumps(scores.T.tolist()))"
    )
    return np.array(
        json.loads(time_process([PEER_BIN_DIR / "python", "-c", script, directory]).stdout)
    )
