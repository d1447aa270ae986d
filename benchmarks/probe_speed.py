"""Zero-shot probing against minicons, and a learning curve against a loop without a cache.

Zero-shot times exclude loading the model, for both tools. minicons gets length-sorted batches
and the batch size that is fastest on a sample. The baseline is timed for a few steps and scaled.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch

from harness import PEER_BIN_DIR, get_data_path, save_results, time_process

MASKED_TASKS = ("age", "size", "antonym", "always-never", "taxonomy", "multi-hop")
MODELS = {"masked": "FacebookAI/roberta-base", "causal": "openai-community/gpt2"}


def run_minicons(kind: str, file: str) -> dict:
    """Answer the items in `file` with minicons. This runs in the peers' environment."""
    from minicons import scorer

    items = json.loads(Path(file).read_text())
    order = sorted(range(len(items)), key=lambda index: len(items[index]["question"]))
    model = (scorer.MaskedLMScorer if kind == "masked" else scorer.IncrementalLMScorer)(
        MODELS[kind]
    )

    def score_masked(batch: list[dict]) -> list[list[float]]:
        # Its fastest method: one pass for each item, reading each choice's first token.
        log_probs = model.cloze_distribution(
            [(i["question"].replace("[MASK]", "zebu"), "zebu") for i in batch]
        )
        first_token_ids = [
            [model.tokenizer.encode(f" {c}")[1] for c in i["choices"]] for i in batch
        ]
        return [
            row[tokens].tolist() for row, tokens in zip(log_probs, first_token_ids, strict=True)
        ]

    def score_causal(batch: list[dict]) -> list[list[float]]:
        texts = [i["question"].replace("[MASK]", c) for i in batch for c in i["choices"]]
        sums = iter(model.sequence_score(texts, lambda x: x.sum(0).item(), bos_token=True))
        return [[next(sums) for _ in item["choices"]] for item in batch]

    def time_scoring(indices: list[int], batch_size: int) -> tuple[float, list]:
        start_time, score = time.perf_counter(), score_masked if kind == "masked" else score_causal
        batches = (
            [items[index] for index in indices[n : n + batch_size]]
            for n in range(0, len(indices), batch_size)
        )
        scores = [row for batch in batches for row in score(batch)]
        return time.perf_counter() - start_time, scores

    batch_size = min((8, 32, 64), key=lambda size: time_scoring(order[1000:1064], size)[0])
    seconds, scores = time_scoring(order, batch_size)
    answers = {index: row.index(max(row)) for index, row in zip(order, scores, strict=True)}
    return {
        "seconds": seconds,
        "batch": batch_size,
        "answers": [answers[index] for index in range(len(items))],
    }


def compare_zero_shot(kind: str) -> dict:
    import learnscope
    from learnscope.probe.items import read_items
    from learnscope.settings.probe import ProbeSettings
    from learnscope.studies.olmpics.tasks import load_task

    files = [load_task(task, str(get_data_path("olmpics")))[1] for task in MASKED_TASKS]
    parsed_items = [
        item for file in files for item in read_items(file, ProbeSettings()) if not item.problem
    ]
    items = [
        {"question": i.question, "choices": i.choices, "answer": i.answer} for i in parsed_items
    ]
    model, start_time = learnscope.load_model(MODELS[kind]), time.perf_counter()
    item_results = learnscope.run_probe(model, items, answer_format="index").items
    seconds = time.perf_counter() - start_time
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        Path(file.name).write_text(json.dumps(items))
        peer = json.loads(time_process([PEER_BIN_DIR / "python", __file__, kind, file.name]).stdout)
    comparable_indices = [
        index
        for index, item in enumerate(parsed_items)
        if kind == "causal"
        or all(len(model.tokenizer.tokenize(f" {c}")) == 1 for c in item.choices)
    ]
    return {
        "items": len(items),
        "learnscope_seconds": seconds,
        "minicons_seconds": peer["seconds"],
        "minicons_batch": peer["batch"],
        "comparable_items": len(comparable_indices),
        "answers_that_differ": sum(
            item_results[index].prediction != peer["answers"][index] for index in comparable_indices
        ),
    }


def compare_learning_curve() -> dict:
    from transformers import AutoModelForMaskedLM

    import learnscope
    from learnscope.probe.items import read_items
    from learnscope.settings.probe import ProbeSettings
    from learnscope.studies.olmpics.tasks import load_task

    train, dev = load_task("age", str(get_data_path("olmpics")))
    model, start_time = learnscope.load_model(MODELS["masked"]), time.perf_counter()
    learnscope.run_probe(model, dev, train, methods=["mlp"])
    seconds, settings = time.perf_counter() - start_time, ProbeSettings()

    baseline, tokenizer = AutoModelForMaskedLM.from_pretrained(MODELS["masked"]), model.tokenizer
    items, choices = (
        read_items(train, settings),
        tokenizer.convert_tokens_to_ids(["Ġolder", "Ġyounger"]),
    )
    optimizer = torch.optim.AdamW(baseline.lm_head.parameters(), fused=True)

    def compute_logits(batch: list) -> torch.Tensor:
        inputs = tokenizer(
            [i.question.replace("[MASK]", "<mask>") for i in batch],
            padding=True,
            return_tensors="pt",
        )
        with torch.no_grad():
            hidden = baseline.roberta(**inputs).last_hidden_state
        return baseline.lm_head(hidden[inputs.input_ids == tokenizer.mask_token_id])[:, choices]

    timed_step_count, step_times = 30, []
    for step in range(timed_step_count + 2):
        start_time, batch = time.perf_counter(), items[16 * step : 16 * step + 16]
        answers = torch.tensor([int(i.choices[i.answer] == "younger") for i in batch])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(compute_logits(batch), answers).backward()
        optimizer.step()
        step_times.append(time.perf_counter() - start_time)
    start_time = time.perf_counter()
    with torch.no_grad():
        compute_logits(items[:100])
    test_seconds = 5 * (time.perf_counter() - start_time)  # the dev set has 500 items
    step_count = sum(-(-size // 16) * settings.epochs for size in settings.sizes)
    seconds_per_seed = (
        step_count * sum(step_times[2:]) / timed_step_count + len(settings.sizes) * test_seconds
    )
    return {"learnscope_seconds": seconds, "plain_seconds": seconds_per_seed * len(settings.seeds)}


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(run_minicons(*sys.argv[1:])))
    else:
        save_results(
            "probe_speed",
            {kind: compare_zero_shot(kind) for kind in MODELS}
            | {"curve": compare_learning_curve()},
        )
