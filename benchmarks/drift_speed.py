"""Drift of two GPT-2s against a full-logits loop, and CKNNA against the dense formula."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

from harness import get_data_path, save_results, time_learnscope, time_process

BASE_MODEL, ROW_COUNT = "openai-community/gpt2", 120


def compute_baseline_drift(tuned: str, data: str, dtype: str) -> dict[str, float]:
    """Compute drift in length-sorted batches of eight, with all of the logits."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL, pad_token="<|endoftext|>")
    models = [AutoModelForCausalLM.from_pretrained(name) for name in (BASE_MODEL, tuned)]
    texts = sorted((json.loads(line)["text"] for line in Path(data).open()), key=len)  # noqa: SIM115
    sums, token_count = torch.zeros(3, dtype=torch.float64), 0
    for start in range(0, len(texts), 8):
        batch = tokenizer(texts[start : start + 8], padding=True, return_tensors="pt")
        token_mask = batch.attention_mask[:, 1:].bool()
        with torch.no_grad():
            logits = [model(**batch).logits[:, :-1][token_mask] for model in models]
        log_p, log_q = (values.to(getattr(torch, dtype)).log_softmax(1) for values in logits)
        p, q = log_p.exp(), log_q.exp()
        batch_sums = (
            (p * (log_p - log_q)).sum(),
            (q * (log_q - log_p)).sum(),
            (p - q).abs().sum() / 2,
        )
        sums, token_count = sums + torch.stack(batch_sums), token_count + len(p)
    names = ("forward_kl", "reverse_kl", "total_variation")
    return dict(zip(names, (sums / token_count).tolist(), strict=True))


def compare_drift(tmp_path: Path) -> dict:
    lines = get_data_path("wikitext2/paragraphs.jsonl").read_text().splitlines(keepends=True)
    report = {}
    # The second fine-tune barely changes the weights, and is checked against double precision.
    for name, lr, row_count, dtype in (
        ("ordinary", 5e-5, ROW_COUNT, "float32"),
        ("tiny", 5e-7, 8, "float64"),
    ):
        data, tuned = tmp_path / f"{name}.jsonl", tmp_path / name
        data.write_text("".join(lines[:row_count]))
        train_path = tmp_path / "training.txt"
        train_path.write_text("\n".join(json.loads(line)["text"][:300] for line in lines[-24:]))
        # In a separate process, since a child's peak memory starts from its parent's.
        flags = ["--epochs", 1, "--lr", lr, "--batch-size", 4, "--precision", "fp32"]
        time_learnscope(
            "finetune", "--model", BASE_MODEL, "--data", train_path, "--out", tuned, *flags
        )
        timing = time_learnscope(
            "drift", BASE_MODEL, tuned, "--data", data, "--outputs-only", "--json"
        )
        baseline = time_process([sys.executable, __file__, "plain", tuned, data, dtype])
        actual, expected = json.loads(timing.stdout)["data"], json.loads(baseline.stdout)
        report[name] = {
            "tokens": actual["predictions"],
            "forward_kl": actual["forward_kl"],
            "relative_error": max(abs(actual[key] / expected[key] - 1) for key in expected),
            "learnscope": {"seconds": timing.seconds, "peak_mb": timing.peak_mb},
            "plain": {"seconds": baseline.seconds, "peak_mb": baseline.peak_mb},
        }
    return report


def measure_cknna(tool: str) -> dict[str, float]:
    from learnscope.drift import similarity

    torch.manual_seed(0)
    x = torch.randn(10_000, 256)
    y = x + 0.5 * torch.randn_like(x)
    initial_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start_time = time.perf_counter()
    if tool == "dense":
        grams, mask = [(z - z.mean(0)) @ (z - z.mean(0)).T for z in (x.double(), y.double())], False
        for gram in grams:
            is_neighbor = torch.zeros_like(gram, dtype=torch.bool)
            is_neighbor.scatter_(1, gram.fill_diagonal_(-torch.inf).topk(10).indices, True)
            mask = mask | (is_neighbor & is_neighbor.T)
        value = torch.cosine_similarity(grams[0][mask], grams[1][mask], dim=0).item()
    else:
        value = getattr(similarity, f"compute_{tool}")(
            similarity.Representation(x), similarity.Representation(y)
        )
    added_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_rss) / 1024
    return {"value": value, "seconds": time.perf_counter() - start_time, "added_mb": added_mb}


def compare_cknna() -> dict:
    tools = ("cknna", "cknna_huh", "dense")
    results = {
        t: json.loads(time_process([sys.executable, __file__, "cknna", t]).stdout) for t in tools
    }
    return results | {"difference": abs(results["cknna"]["value"] - results["dense"]["value"])}


if __name__ == "__main__":
    if sys.argv[1:]:
        measure = {"plain": compute_baseline_drift, "cknna": measure_cknna}[sys.argv[1]]
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        save_results("cknna", compare_cknna())
        with tempfile.TemporaryDirectory() as directory:
            save_results("drift_speed", compare_drift(Path(directory)))
