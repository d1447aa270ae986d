"""Every long-running command, on tiny inputs that are split into many small units.

Usage as a script: commands.py INPUT_DIRECTORY OUTPUT_DIRECTORY NAME...
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import tiny
from learnscope import finetune, open_index
from learnscope.cli import main
from learnscope.data import batching
from learnscope.index import build

ROW_COUNT = 32
RAZOR_FLAGS = (
    "--pretraining-epochs 1 --lr-count 2 --epochs 1 --schedules constant --methods sft1 grpo "
    "--train-images 256 --test-images 64 --probe-images 64 --only finetune --workers 1"
)


def write_inputs(directory):
    base = tiny.save_model(directory / "base", num_hidden_layers=1)
    texts = tiny.generate_sentences(60)
    rows = tiny.write_jsonl(directory / "rows.jsonl", [{"text": t} for t in texts[:ROW_COUNT]])
    queries = [{"text": text} for text in tiny.generate_sentences(3, seed=1)]
    tiny.write_jsonl(directory / "queries.jsonl", queries)
    # Fine-tuning on `texts` raises the loss on digits, so an audit reaches its attribution stage.
    keep_rows = [{"text": str(7**exponent)} for exponent in range(10, 22)]
    tiny.write_jsonl(directory / "keep.jsonl", keep_rows)
    items = [
        {"question": f"{text} [MASK]", "choices": ["cat", "dog"], "answer": index % 2}
        for index, text in enumerate(texts)
    ]
    tiny.write_jsonl(directory / "train-items.jsonl", items[:40])
    tiny.write_jsonl(directory / "items.jsonl", items[40:])
    finetune(base, rows, directory / "tuned", epochs=1, lr=2e-3, adam_eps=1e-2, precision="fp32")
    np.save(directory / "scores.npy", np.random.default_rng(0).normal(size=(3, ROW_COUNT)))
    return directory


def build_arguments(name, inputs, output_directory):
    base, tuned = inputs / "base", inputs / "tuned"
    data, queries = f"--data {inputs}/rows.jsonl", f"--queries {inputs}/queries.jsonl"
    small_batches = "--batch-tokens 32"
    score = f"score --model {tuned} {data} {queries} {small_batches} --precision fp32 --method"
    command_lines = {
        "index": f"index --model {tuned} {data} --projection-dim 4 --precision fp32",
        "ekfac": f"{score} ekfac",
        "cg": f"{score} ekfac-cg --steps 2",
        "unrolled": f"{score} unrolled --memory 0.002",
        "validate": f"validate {inputs}/scores.npy --run {tuned} {queries} --retrains 5 "
        "--removal-queries 0",
        "drift": f"drift {base} {tuned} {data} {small_batches} --fisher-rows 2",
        "probe": f"probe --model {base} --data {inputs}/items.jsonl "
        f"--train {inputs}/train-items.jsonl --sizes 8 16 32 --seeds 0 1 --methods linear",
        "finetune": f"finetune --model {base} {data} --epochs 1 --batch-size 4 "
        "--checkpoint-every 2 --precision fp32",
        "audit": f"audit {base} {tuned} {data} --keep {inputs}/keep.jsonl {small_batches}",
        "razor": f"study razor {RAZOR_FLAGS}",
    }
    return [*command_lines[name].split(), "--out", str(output_directory / name), "--json"]


def run_command(name, inputs, output_directory):
    with (
        mock.patch.object(build, "_SHARD_ROWS", 4),
        mock.patch.object(batching, "_BATCHES_PER_CHUNK", 2),
    ):
        return main(build_arguments(name, inputs, output_directory))


def read_results(name, output_directory):
    """Return the floats that the command computed, as one array."""
    directory = output_directory / name
    if name == "index":
        index = open_index(directory)
        text_lengths = [len(text) for text in index.reader.iter_column("text")]
        return np.concatenate([index.scores("the cat sat")[0], text_lengths])
    if (directory / "scores.npy").exists():
        return np.load(directory / "scores.npy").flatten()
    literals = []
    json.loads((directory / "results.json").read_text(), parse_float=literals.append)
    return np.array(literals, float)


if __name__ == "__main__":
    inputs, output_directory = map(Path, sys.argv[1:3])
    sys.exit(any(run_command(name, inputs, output_directory) for name in sys.argv[3:]))
