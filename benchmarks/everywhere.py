"""Every command on models and rows that nothing was tuned on, at two sizes, against its limit.

The limit is the time that the command's matrix products alone would take, at the rate that this
machine reaches on one large product. The models have random weights and real shapes. Calls are
made in one process, and the command line adds its start-up, which is timed separately.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import learnscope
from harness import get_data_path, save_results, time_learnscope
from learnscope.models.kernels import linear
from learnscope.objectives.encoding import RowEncoder
from learnscope.settings.base import ReadSettings
from learnscope.storage.atomic import write_json_lines
from small_models import read_wikitext_chunks

MODEL_SIZES = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
MODEL_SIZES |= {"intermediate_size": 1024, "max_position_embeddings": 512}
# The model, the words per row, and the small run's row count. The large run has ten times as many.
WORKLOADS = {
    "llama, short chat rows": ("llama", 8, 40),
    "llama, rows at full context": ("llama", 400, 4),
    "LoRA of llama": ("lora", 60, 24),
    "encoder classifier": ("bert", 60, 24),
}
FP32 = {"precision": "fp32"}


def measure_matmul_rate() -> float:
    matrix, times = torch.randn(2048, 2048), []
    for _ in range(5):
        start_time = time.perf_counter()
        linear(matrix, matrix)
        times.append(time.perf_counter() - start_time)
    return 2 * 2048**3 / min(times)


def save_random_model(kind: str, directory: Path) -> Path:
    torch.manual_seed(0)
    name = (
        "google-bert/bert-base-uncased" if kind == "bert" else "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    config = (hf.BertConfig if kind == "bert" else hf.LlamaConfig)(
        vocab_size=len(tokenizer), **MODEL_SIZES
    )
    (hf.BertForSequenceClassification if kind == "bert" else hf.LlamaForCausalLM)(
        config
    ).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def build_rows(kind: str, word_count: int, row_count: int) -> list[dict]:
    texts = read_wikitext_chunks(get_data_path("wikitext2/valid.txt"), word_count)
    if kind == "bert":
        return [{"text": text, "label": i % 2} for i, text in enumerate(texts[:row_count])]
    if word_count > 8:
        return [{"text": text} for text in texts[:row_count]]
    return [{"prompt": texts[2 * i], "completion": texts[2 * i + 1]} for i in range(row_count)]


def count_forward_flops(base: Path, rows: list[dict]) -> tuple[int, float, float, float]:
    """Return the token count, and the forward FLOPs of the layers, attention and the head."""
    model = learnscope.load_model(base)
    examples = RowEncoder(model, ReadSettings()).encode(rows)
    segments = [segment for row in examples for segment in row.segments]
    head, token_count = model.get_output_layer(), sum(segment.size for segment in segments)
    linears = [
        m for m in model.module.modules() if isinstance(m, torch.nn.Linear) and m is not head
    ]
    attention = sum(4 * segment.size**2 * 256 * 4 for segment in segments)
    target_count = sum(segment.target_count for segment in segments)
    return (
        token_count,
        2.0 * token_count * sum(m.weight.numel() for m in linears),
        attention,
        2.0 * target_count * head.weight.numel() if head else 0,
    )


def time_commands(kind: str, word_count: int, row_count: int, directory: Path, rate: float) -> dict:
    base = save_random_model(kind, directory / "base")
    rows = build_rows(kind, word_count, row_count + 4)
    rows, queries, tuned = rows[:row_count], rows[row_count:], directory / "tuned"
    token_count, layers, attention, head = count_forward_flops(base, rows)
    forward, backward = layers + attention + head, layers + 2 * attention + head
    weights = 0 if kind == "lora" else layers + head
    options = {"epochs": 1, "lr": 1e-3, "lora_rank": 8 if kind == "lora" else None}
    index = directory / "index"
    commands: dict[str, tuple[Callable[[], Any], float | None]] = {
        "finetune": (
            lambda: learnscope.finetune(base, rows, tuned, **options, **FP32),
            forward + backward + weights,
        ),
        "index": (lambda: learnscope.build_index(tuned, rows, index, **FP32), forward + backward),
        "search": (lambda: learnscope.open_index(index).search(queries), None),
        # Three passes. Two sample instead of the head's backward pass, and multiply by the bases.
        "score": (
            lambda: learnscope.score_rows(tuned, rows, queries, **FP32),
            3 * (forward + backward)
            - 2 * head
            + (0 if kind == "lora" else 2 * 3.6 * layers + 2 * layers),
        ),
        "drift": (
            lambda: learnscope.measure_drift(base, tuned, rows, outputs_only=True),
            2 * forward,
        ),
        "audit": (
            lambda: learnscope.run_audit(base, tuned, rows, queries, out=directory / "audit"),
            None,
        ),
    }
    results: dict[str, Any] = {"rows": row_count, "tokens": token_count}
    for name, (command, flops) in commands.items():
        start_time = time.perf_counter()
        command()
        results[name] = {
            "seconds": time.perf_counter() - start_time,
            "limit": flops and flops / rate,
        }
    return results


def time_startup(directory: Path) -> float:
    base, data = save_random_model("llama", directory / "base"), directory / "one.jsonl"
    write_json_lines(data, [{"text": "One short row."}])
    return time_learnscope(
        "index", "--model", base, "--data", data, "--out", directory / "i"
    ).seconds


if __name__ == "__main__":
    rate = measure_matmul_rate()
    with tempfile.TemporaryDirectory() as tmp_path:
        results: dict[str, Any] = {
            "gflops": rate / 1e9,
            "start_up_seconds": time_startup(Path(tmp_path)),
        }
        time_commands("lora", 8, 4, Path(tmp_path) / "imports", rate)
    for name, (kind, word_count, row_count) in WORKLOADS.items():
        for size in (row_count, 10 * row_count):
            with tempfile.TemporaryDirectory() as tmp_path:
                results.setdefault(name, []).append(
                    time_commands(kind, word_count, size, Path(tmp_path), rate)
                )
            print(name, results[name][-1], file=sys.stderr, flush=True)
    save_results("everywhere", results)
