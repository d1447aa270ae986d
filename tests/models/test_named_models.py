"""Encoder-decoder models and image classifiers, loaded by name."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from torch.nn import functional as F

import tiny
from learnscope import load_model, measure_drift, score_rows
from learnscope.gradients.selection import find_layers
from learnscope.objectives.base import evaluate_row_losses

TEXTS = tiny.generate_sentences(12)
ROWS = [{"prompt": a, "completion": b} for a, b in zip(TEXTS[:6], TEXTS[6:], strict=True)]


def test_t5_has_the_loss_of_transformers_in_every_command(tmp_path, cli):
    module, tokenizer, base = tiny.build_t5(), tiny.build_tokenizer("both"), tmp_path / "base"
    module.save_pretrained(base)
    tokenizer.save_pretrained(base)
    inputs = [
        tokenizer(r["prompt"], text_target=r["completion"], return_tensors="pt") for r in ROWS
    ]
    expected = torch.stack([module(**x).loss * x["labels"].numel() for x in inputs]).detach()
    model = load_model(base)
    tiny.assert_close(evaluate_row_losses(model, tiny.encode(model, ROWS)), expected)

    data, tuned = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "tuned"
    cli("finetune", "--model", base, "--data", data, "--out", tuned, "--lora-rank", 2, "--lr", 1e-2)
    cli("index", "--model", tuned, "--data", data, "--out", tmp_path / "index")
    query = "--text", ROWS[2]["prompt"], "--answer", ROWS[2]["completion"]
    match = cli("search", tmp_path / "index", *query, "--explain", "--json")["queries"][0][
        "matches"
    ][0]
    scores = match["explanation"]["token_scores"]
    assert match["row"] == 2 and sum(scores) == pytest.approx(match["score"], rel=0.02)
    assert all(scores[:-1]) and len(scores) == sum(
        inputs[2][k].numel() for k in ("input_ids", "labels")
    )

    batched, single = (measure_drift(base, tuned, ROWS, batch_tokens=n).data for n in (None, 1))
    assert len(batched.layers) == 4 and batched.loss_change < 0
    assert batched.activation_l2 == pytest.approx(single.activation_l2, rel=1e-3)
    audit = cli(
        "audit", tuned, base, "--data", data, "--keep", data, "--out", tmp_path / "audit", "--json"
    )
    assert audit["regressions"]


def test_image_classifier_reads_a_directory_and_shows_thumbnails(tmp_path, cli):
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = hf.ViTConfig(image_size=8, patch_size=4, id2label={0: "red", 1: "blue"}, **sizes)
    torch.manual_seed(0)
    module, base = hf.ViTForImageClassification(config).eval(), tmp_path / "base"
    processor = hf.ViTImageProcessorPil(size={"height": 8, "width": 8})
    module.save_pretrained(base)
    processor.save_pretrained(base)
    data, rng = tmp_path / "images", np.random.default_rng(0)
    paths = [data / label / f"{index}.PNG" for label in ("Blue", "Red") for index in range(3)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (12, 10, 3), np.uint8)).save(path)
    (data / "Red/.hidden.png").write_text("not an image")
    (data / "Red/damaged.png").write_text("not an image")

    model = load_model(base)
    gradients, layers = [], find_layers(model)
    for path in paths:
        logits = model.module(**processor(Image.open(path), return_tensors="pt")).logits
        loss = F.cross_entropy(logits, torch.tensor([int(path.parent.name == "Blue")]))
        gradients.append(
            torch.cat([tiny.compute_plain_gradient(x, loss).flatten() for x in layers])
        )
    gradients, scores = torch.stack(gradients), score_rows(base, data, data, method="dot")
    tiny.assert_close(scores.values[:6, :6], gradients @ gradients.T)
    assert [row.row for row in scores.skipped] == [6]

    tuned = tmp_path / "tuned"
    cli("finetune", "--model", base, "--data", data, "--out", tuned, "--lr", 1e-3)
    cli("index", "--model", tuned, "--data", data, "--out", tmp_path / "index")
    query = (
        "--text",
        paths[4],
        "--answer",
        "red",
        "--out",
        tmp_path / "search",
        "--top",
        2,
        "--json",
    )
    assert cli("search", tmp_path / "index", *query)["queries"][0]["matches"][0]["text"] == str(
        paths[4]
    )
    assert (tmp_path / "search/report.html").read_text().count("data:image/jpeg") == 2
    cli(
        "score",
        "--model",
        tuned,
        "--data",
        data,
        "--queries",
        paths[0],
        "--out",
        tmp_path / "scores",
    )
    cli("select", tmp_path / "scores", "--top", 2, "--out", tmp_path / "top.jsonl")
    assert measure_drift(base, tuned, tmp_path / "top.jsonl").data.rows == 2
    audit = cli(
        "audit", tuned, base, "--data", data, "--keep", data, "--out", tmp_path / "audit", "--json"
    )
    assert audit["regressions"]
