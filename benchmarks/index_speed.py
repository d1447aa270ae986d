"""`learnscope index` against `bergson build`: the same rows, p=16, each a whole process.

The steady rate is the extra tokens of a large run over a small one, divided by the extra time,
so it needs no timer inside either tool.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness import PEER_BIN_DIR, get_data_path, save_results, time_learnscope, time_process

WORKLOADS = {  # the model, the row counts of the small and the large run, and bergson's settings
    "pythia-14m": ("EleutherAI/pythia-14m", (100, 700), ["defaults"]),
    "gpt2": ("openai-community/gpt2", (40, 160), ["defaults", "bf16"]),
}


def compare_tools(
    model: str, row_counts: tuple[int, int], settings: list[str], tmp_path: Path
) -> dict:
    lines = get_data_path("wikitext2/paragraphs.jsonl").read_text().splitlines(keepends=True)
    runs: dict[str, list[dict]] = {}
    for row_count in row_counts:
        data = tmp_path / f"{row_count}.jsonl"
        data.write_text("".join(lines[:row_count]))
        flags = [
            "--model",
            model,
            "--data",
            data,
            "--out",
            tmp_path / f"learnscope-{row_count}",
            "--json",
        ]
        timings = {"learnscope": time_learnscope("index", *flags, "--projection-dim", 16)}
        summary = json.loads(timings["learnscope"].stdout)
        for setting in settings:
            flags = ["--model", model, "--dataset", data, "--projection_dim", 16, "--truncation"]
            flags += ["--precision", setting] if setting != "defaults" else []
            # Its default batch exceeds GPT-2's context, which it refuses.
            flags += ["--token_batch_size", 1024] if "gpt2" in model else []
            command = [
                PEER_BIN_DIR / "bergson",
                "build",
                tmp_path / f"{setting}-{row_count}",
                *flags,
            ]
            timings[f"bergson {setting}"] = time_process(command)
        for tool, timing in timings.items():
            size = {"rows": row_count, "tokens": summary["tokens"]}
            cost = {"seconds": timing.seconds, "peak_mb": timing.peak_mb}
            runs.setdefault(tool, []).append(size | cost)
    report: dict = {"precision": summary["precision"]}
    for tool, (small, large) in runs.items():
        rate = (large["tokens"] - small["tokens"]) / (large["seconds"] - small["seconds"])
        report[tool] = {"steady_tokens_per_second": rate, "small": small, "large": large}
    return report


def time_help_commands() -> dict[str, float]:
    programs = {"learnscope": Path(sys.executable).with_name("learnscope")}
    programs["bergson"] = PEER_BIN_DIR / "bergson"
    return {
        name: statistics.median(time_process([program, "--help"]).seconds for _ in range(3))
        for name, program in programs.items()
    }


if __name__ == "__main__":
    for name in sys.argv[1:] or [*WORKLOADS, "help"]:
        with tempfile.TemporaryDirectory() as directory:
            results = (
                time_help_commands()
                if name == "help"
                else compare_tools(*WORKLOADS[name], Path(directory))
            )
        save_results(f"index_speed_{name}", results)
