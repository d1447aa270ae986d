"""Helpers for all benchmarks: data paths, process timing and result files."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCHMARK_DIR = Path(__file__).parent
PEER_BIN_DIR = (
    Path(os.environ.get("LEARNSCOPE_PEERS", BENCHMARK_DIR.parent / ".venv-peers")) / "bin"
)


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_mb: float
    stdout: str


def get_data_path(name: str) -> Path:
    if "LEARNSCOPE_DATA" not in os.environ:
        sys.exit("Set LEARNSCOPE_DATA to the directory that benchmarks/README.md describes.")
    return Path(os.environ["LEARNSCOPE_DATA"]) / name


def get_work_directory(name: str) -> Path:
    """Return the cache directory of a long benchmark. Deleting it forces a new measurement."""
    root = os.environ.get("LEARNSCOPE_WORK", BENCHMARK_DIR.parent / "out/benchmarks")
    directory = Path(root) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def time_process(command: Sequence[Any]) -> Timing:
    """Run `command`, and return its wall time, peak resident memory and output."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{stderr.read()[-3000:]}")
        return Timing(seconds, usage.ru_maxrss / 1024, stdout.read())


def time_learnscope(*arguments: Any) -> Timing:
    return time_process([sys.executable, "-m", "learnscope", *arguments])


def save_results(name: str, results: Any) -> None:
    """Print the results, and write them to `results/` with a description of the machine."""
    import torch

    from learnscope.storage.serialization import to_json

    machine = {
        "cpu": torch.cpu.get_capabilities().get("cpu_name", platform.machine()),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": torch.__version__,
    }
    rounded = json.loads(to_json(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps({"machine": machine, "results": rounded}, indent=1)
    (BENCHMARK_DIR / "results" / f"{name}.json").write_text(text + "\n")
    print(json.dumps(rounded))
