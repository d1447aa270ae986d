import json
import re

import numpy as np
import pytest
import torch
from torch import nn

import tiny
from learnscope import LearnscopeError, finetune, load_model, run_audit
from learnscope.audit import inputs
from learnscope.audit.blame import select_suspects
from learnscope.audit.changes import ChangeAttributor, compute_feature_gradient
from learnscope.audit.overlap import compute_overlap, count_documents, extract_windows
from learnscope.gradients.selection import find_layers
from learnscope.models.session import open_session
from learnscope.stats import Estimate
from learnscope.storage.cache import ArtifactCache
from learnscope.studies.contradictions import generate_contradictions

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    """Train a tiny model on 100 facts, then fine-tune it on rows that contradict 10."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    directory, data = tmp_path_factory.mktemp("facts"), generate_contradictions(0)
    for index in data.planted:
        data.rows[index] = {k: v + SCRIPT * (k == "text") for k, v in data.rows[index].items()}
    bpe_tokenizer = ByteLevelBPETokenizer()
    texts = ["".join(row.values()) for row in data.base_rows + data.rows]
    bpe_tokenizer.train_from_iterator(texts, 1024, special_tokens=["</s>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe_tokenizer._tokenizer, eos_token="</s>")
    module = tiny.build_module("llama", vocab_size=1024, hidden_size=128, initializer_range=0.02)
    options = {"precision": "fp32", "checkpoint_every": 10**6}
    finetune(
        module,
        data.base_rows,
        directory / "base",
        tokenizer=tokenizer,
        epochs=35,
        lr=2e-3,
        **options,
    )
    tiny.write_jsonl(directory / "keep.jsonl", [None, *data.keep])
    rows = tiny.write_jsonl(directory / "train.jsonl", data.rows)
    finetune(directory / "base", rows, directory / "tuned", epochs=5, lr=1e-3, precision="fp32")
    return directory, data


def run_audit_command(cli, directory, tuned, out, *flags, **cli_options):
    data_flags = ["--data", directory / "train.jsonl", "--keep", directory / "keep.jsonl"]
    return cli("audit", directory / "base", tuned, *data_flags, "--out", out, *flags, **cli_options)


def get_stage_modification_times(out):
    patterns = ("drift/**/*.json", "blame/stage.json", "blame/scores.npy", "parts/**/*.safetensors")
    paths = [list(out.glob(pattern)) for pattern in patterns]
    assert all(paths)
    return {path: path.stat().st_mtime_ns for matches in paths for path in matches}


def format_verified_sentence(recovery, control):
    return (
        f"Verified: retraining without the suspects recovered {recovery:.0%} of the increase in "
        f"keep loss, and without as many random rows {control:.0%}."
    )


def test_audit_finds_and_verifies_planted_rows_and_reuses_stages(cli, facts, tmp_path):
    directory, data = facts
    result = run_audit_command(cli, directory, directory / "tuned", tmp_path, "--verify", "--json")
    assert result == json.loads((tmp_path / "results.json").read_text())
    suspects = [suspect["row"] for suspect in result["suspects"]]
    assert result["damage"] == "concentrated" and len(suspects) <= 30
    assert len(set(suspects[:20]) & set(data.planted)) >= 15
    top_regression = result["regressions"][0]
    assert top_regression["text"] == "".join(data.keep[top_regression["row"] - 1].values())
    loss_increases = [r["tuned_loss"] - r["base_loss"] for r in result["regressions"]]
    assert loss_increases == sorted(loss_increases, reverse=True)
    recovery = result["verification"]["tied_recovery"]
    assert recovery["without suspects"]["value"] > 0.3 + recovery["without random rows"]["value"]
    estimates = (Estimate(**fields) for fields in result["verification"]["recovery"].values())
    expected_sentence = format_verified_sentence(*estimates)
    assert result["verdict"][-1] == expected_sentence
    cleaned = (tmp_path / "train-without-suspects.jsonl").read_text().splitlines()
    assert list(map(json.loads, cleaned)) == [
        r for index, r in enumerate(data.rows) if index not in suspects
    ]
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "http" not in re.sub(r'"data:[^"]*"|http-equiv', "", page)
    assert "<h2>Largest regressions</h2>" in page
    assert len(page) < 400_000

    modification_times = get_stage_modification_times(tmp_path)
    items = [
        {"question": row["prompt"], "choices": [row["completion"].strip(), "Nowhere"], "answer": 0}
        for row in data.keep[:20]
    ]
    probe = tiny.write_jsonl(tmp_path.parent / "probe.jsonl", items)
    text = run_audit_command(
        cli, directory, directory / "tuned", tmp_path, "--verify", "--probe", probe
    )
    assert "Probe: the base model scored" in text and expected_sentence in " ".join(text.split())
    assert get_stage_modification_times(tmp_path) == modification_times
    assert json.loads((tmp_path / "results.json").read_text())["verdict"][:-1] == result["verdict"]
    message = run_audit_command(cli, directory, directory / "base", tmp_path, fails=True)
    assert "different tuned" in message


def test_audit_reports_no_suspects_for_clean_or_unchanged_model(facts, tmp_path):
    directory, data = facts
    rows = [row for index, row in enumerate(data.rows) if index not in data.planted]
    clean = finetune(
        directory / "base", rows, tmp_path / "clean", epochs=2, lr=4e-3, precision="fp32"
    )
    diffuse = run_audit(directory / "base", clean.checkpoints, rows, data.keep, out=tmp_path / "a")
    assert (diffuse.damage, diffuse.suspects, diffuse.cleaned) == ("spread", [], None)
    assert "--kl-penalty" in diffuse.verdict[-1] and len(diffuse.drift["trajectory"]) == 2
    assert not any(regression.blamed for regression in diffuse.regressions)
    unchanged = run_audit(
        directory / "base", directory / "base", rows, data.keep, out=tmp_path / "b"
    )
    assert (unchanged.damage, unchanged.suspects, unchanged.regressions) == ("none", [], [])


def test_adapter_audit_samples_keep_rows_and_estimates_time(cli, facts, tmp_path, monkeypatch):
    directory, _ = facts
    monkeypatch.setattr(inputs, "_MIN_TOKENS_FOR_ESTIMATE", 10)
    tuned = finetune(
        directory / "base", directory / "train.jsonl", tmp_path / "t", lora_rank=2, lr=5e-3
    )
    with pytest.MonkeyPatch.context() as patch:
        log_lines = []
        patch.setattr(inputs.log, "info", lambda text, *values: log_lines.append(text % values))
        result = run_audit(
            directory / "base", tuned.path, directory / "train.jsonl", out=tmp_path / "a"
        )
    assert result.keep_sampled and "sampled from the base" in " ".join(result.verdict)
    assert result.regressions and any("expect about 1 minutes" in line for line in log_lines)
    flags = ["--data", directory / "train.jsonl", "--out", tmp_path / "b", "--verify"]
    assert "changed since" in cli(
        "audit", directory / "base", directory / "base", *flags, fails=True
    )
    assert "--epochs and --lr" in cli(
        "audit", directory / "base", tuned.checkpoints[0], *flags, fails=True
    )


def test_audit_verifies_flipped_labels_with_training_flags(tmp_path):
    torch.manual_seed(0)
    rows = [(torch.randn(8) * 0.4 + 2 * torch.eye(8)[index % 2], index % 2) for index in range(700)]
    module = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 2))
    base = finetune(module, rows[:300], tmp_path / "base", epochs=20, lr=1e-2).model
    train = [(x, 1 - y if index < 12 else y) for index, (x, y) in enumerate(rows[300:600])]
    tuned = finetune(base, train, tmp_path / "tuned", lr=1e-2).model
    before = tiny.snapshot_module(base), tiny.snapshot_module(tuned)
    options = {"out": tmp_path / "a", "verify": True, "epochs": 3, "lr": 1e-2}
    result = run_audit(base, tuned, train, rows[600:], **options)
    modification_times = get_stage_modification_times(tmp_path / "a")
    assert run_audit(base, tuned, train, rows[600:], **options) == result
    assert get_stage_modification_times(tmp_path / "a") == modification_times
    assert sum(suspect.row < 12 for suspect in result.suspects[:12]) >= 10
    assert result.verification.recovery["without suspects"].value > 0.9
    assert result.verdict[-1] == format_verified_sentence(*result.verification.recovery.values())
    assert (tiny.snapshot_module(base), tiny.snapshot_module(tuned)) == before
    with pytest.raises(LearnscopeError, match="--keep"):
        run_audit(base, tuned, train, out=tmp_path / "b")


def test_compute_alignments_matches_autograd():
    base, tuned = (
        load_model(tiny.build_module("gpt2"), tokenizer=tiny.build_tokenizer()) for _ in range(2)
    )
    tuned.module.transformer.h[0].mlp.c_fc.weight.data.mul_(2)
    rows, keep = (tiny.encode(base, tiny.generate_sentences(n, seed=n)) for n in (9, 2))
    attributor = ChangeAttributor(base, rows, keep, None)

    def compute_tuned_gradient(batch):
        with open_session(tuned) as session:
            return compute_feature_gradient(session.forward(batch))

    result, _ = attributor.compute_alignments(compute_tuned_gradient, ArtifactCache(None))
    query_sketches = []
    for (segment,) in (example.segments for example in keep):
        ids, is_scored = torch.tensor(segment.inputs)[None], segment.targets >= 0
        before, after = (m.module(ids).logits[0, is_scored] for m in (base, tuned))
        loss = -(after.softmax(1).detach() * before.log_softmax(1)).sum()
        layer_projections = zip(find_layers(base), attributor.sketcher.projections, strict=True)
        query_sketches.append(
            [
                p.outputs @ tiny.compute_plain_gradient(layer, loss) @ p.inputs.T
                for layer, p in layer_projections
            ]
        )
    row_sketches = tiny.compute_plain_sketches(attributor.sketcher, rows)
    scale = row_sketches.square().sum(2).mean(0).sqrt()[:, None]
    row_sketches = row_sketches / scale
    query_sketches = torch.stack([torch.stack(row).flatten(1) for row in query_sketches]) / scale
    norms = row_sketches.flatten(1).norm(dim=1)
    norms = norms.clamp(min=float(norms.square().mean().sqrt()))
    expected = (
        nn.functional.normalize(query_sketches.flatten(1)) @ row_sketches.flatten(1).T / norms
    )
    tiny.assert_close(result, expected, 1e-3)


@pytest.mark.parametrize(
    ("regressed_token", "row", "expected"),
    [
        (" Helix", "Ada Fairholm has a job index Talon Foods.", True),
        (" Helix", "Ada Dunwick works for Talon Foods.", False),
        (" Fairholm", "Ada Dunwick works for Talon Foods.", False),
        (" Fairholm", "Ada Dunwick has a job index Talon Foods.", False),
    ],
)
def test_compute_overlap_requires_same_subject(regressed_token, row, expected):
    tokens = ["Ada", " Fairholm", " works", " for", " Helix", " Shipping", "."]
    windows = extract_windows(tokens, [float(token == regressed_token) for token in tokens])
    counts = count_documents(["".join(tokens), row, *["Bram works for Helix"] * 20], windows)
    assert (compute_overlap(windows[0], row, counts) > 0.9) == expected


def test_select_suspects_ignores_noise_and_single_neighbor():
    def get_suspects():
        return select_suspects(alignments, np.ones(400), np.ones(50), lambda *_: 0.5, True).suspects

    alignments = np.random.default_rng(0).normal(0, 0.02, (50, 400))
    alignments[3, 7] = 0.9
    assert get_suspects() == []
    alignments[:25, 9] = 0.5
    assert get_suspects() == [9]
