"""Commands take the loss from the model's training run, and can repeat that run."""

import json
import logging
import pathlib
import shutil

import numpy as np
import pytest
import torch
import transformers as hf

import tiny
import trainers
from learnscope import (
    IndexCallback,
    LearnscopeError,
    build_index,
    finetune,
    load_model,
    measure_drift,
    open_index,
    run_audit,
    score_rows,
    validate_scores,
)
from learnscope.audit.results import AttributionResult, Suspect
from learnscope.audit.stages import Stages
from learnscope.models.trainer_args import read_trainer_args
from learnscope.objectives import reference
from learnscope.objectives.base import OBJECTIVES

SHAPES = {"SFT": "messages", "DPO": "chat pair", "KTO": "label", "Reward": "pair", "GRPO": "prompt"}


@pytest.fixture(scope="module")
def get_run(base, tmp_path_factory):
    """Return a function that gets the directory and the rows of a trainer's run."""
    runs = {}

    def train_once(name, lora=False):
        if (name, lora) not in runs:
            directory, rows = tmp_path_factory.mktemp(name), trainers.build_rows(SHAPES[name])
            arguments = {"max_steps": 5, "warmup_steps": 2, "adam_beta2": 0.9, "weight_decay": 0.1}
            trainers.train(name, base, rows, directory, lora, **arguments)
            runs[name, lora] = directory, directory / "completions" if name == "GRPO" else rows
        return runs[name, lora]

    return train_once


def test_pickled_callable_is_not_called(tmp_path):
    class Payload:
        def __reduce__(self):
            return shutil.copyfile, (__file__, str(tmp_path / "copy"))

    args = hf.TrainingArguments(str(tmp_path), use_cpu=True, learning_rate=0.25)
    args.payload = Payload()
    torch.save(args, tmp_path / "args.bin")
    values = read_trainer_args(tmp_path / "args.bin")
    assert values["learning_rate"] == 0.25 and values["lr_scheduler_type"] == "linear"
    torch.save(Payload(), tmp_path / "args.bin")
    with pytest.raises(LearnscopeError, match="holds no TrainingArguments"):
        read_trainer_args(tmp_path / "args.bin")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("name", SHAPES)
def test_every_command_takes_a_trainers_run(base, get_run, tmp_path, name, cli):
    run, data = get_run(name, lora=True)
    if not isinstance(data, pathlib.Path):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", data)
    pairs = trainers.build_rows("pair" if name in ("KTO", "Reward") else "chat pair")
    queries = tiny.write_jsonl(tmp_path / "queries.jsonl", pairs[:3])
    cli("index", "--model", run, "--data", data, "--out", tmp_path / "index")
    assert open_index(tmp_path / "index").settings.objective == name.lower()
    result = cli("search", tmp_path / "index", "--queries", queries, "--explain", "--json")
    match = result["queries"][1]["matches"][0]
    explanation = match["explanation"]
    expected = match["score"] - explanation["baseline"]
    assert sum(explanation["token_scores"]) == pytest.approx(expected, rel=0.02)
    assert match["row"] == 1 or name not in ("DPO", "Reward")

    cli("score", "--model", run, "--data", data, "--queries", queries, "--out", tmp_path / "scores")
    result = cli("search", tmp_path / "index", "--queries", queries, "--rerank", 10, "--json")
    match = result["queries"][1]["matches"][0]
    expected = np.load(tmp_path / "scores/scores.npy")[1, match["row"]]
    assert match["score"] == pytest.approx(expected, rel=1e-2)

    audit = cli(
        "audit", base, run, "--data", data, "--keep", queries, "--out", tmp_path / "audit", "--json"
    )
    assert audit["drift"]["keep"]["objective_change"] != 0
    change = audit["drift"]["data"]["loss_change" if name == "SFT" else "objective_change"]
    assert change < 0 and audit["verdict"][0].startswith("Improvement")
    arguments = "--retrains", 3, "--removal-queries", 0, "--out", tmp_path / "validation", "--json"
    validation = cli("validate", tmp_path / "scores", "--run", run, *arguments)
    assert validation["reproduction"]["relative_error"] is not None


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_retrain_reproduces_a_full_fine_tune(base, get_run, tmp_path, name):
    (run, data), queries = get_run(name), trainers.build_rows("text")
    options = {"reference": base} if name == "DPO" else {}
    score_rows(run, data, queries, method="dot", out=tmp_path / "scores", **options)
    inputs = {"queries": queries, "data": data, "base": base, "retrains": 3, "removal_queries": 0}
    result = validate_scores(tmp_path / "scores", run, tmp_path / "out", **inputs)
    assert result.reproduction.relative_error < 0.01


def test_audit_verifies_with_the_recorded_settings(base, get_run, tmp_path, monkeypatch):
    result = AttributionResult([], [Suspect(0, 1.0, "outlier", [0], "text")], 1.0)
    monkeypatch.setattr(Stages, "run_attribution", lambda *_: result)
    run, rows = get_run("DPO")
    audit = run_audit(base, run, rows, trainers.build_rows("text"), out=tmp_path, verify=True)
    assert audit.verification.reproduction.relative_error < 0.01
    assert any(sentence.startswith("Reproduction") for sentence in audit.verdict)


def test_flags_override_the_run_and_one_line_lists_it(get_run, tmp_path, cli, caplog):
    run, rows = get_run("SFT")
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    with caplog.at_level(logging.INFO, "learnscope"):
        cli(
            "index",
            "--model",
            run,
            "--data",
            data,
            "--out",
            tmp_path / "a",
            "--loss-mask",
            "assistant",
            "--no-truncate",
        )
    (line,) = (message for message in caplog.messages if "Training settings" in message)
    assert line == "Training settings from the model's SFTConfig: objective=sft, max_length=1024."
    settings = open_index(tmp_path / "a").settings
    assert (settings.loss_mask, settings.truncate) == ("assistant", False)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"loss_type": ["robust"]}, "`robust` is not supported"), ({"ld_alpha": 0.5}, "ld_alpha=0.5")],
)
def test_unsupported_loss_is_refused_by_name(get_run, tmp_path, change, message):
    source, rows = get_run("DPO", lora=True)
    run = shutil.copytree(source, tmp_path / "run")
    args = torch.load(run / "training_args.bin", weights_only=False)
    vars(args).update(change)
    torch.save(args, run / "training_args.bin")
    with pytest.raises(LearnscopeError, match=message):
        score_rows(run, rows, rows, method="dot")
    assert score_rows(run, rows, rows, method="dot", loss_type="sigmoid").values.any()
    texts = trainers.build_rows("text")  # the run's loss does not apply to these
    assert score_rows(run, texts, texts, method="dot").values.any()
    (run / "training_args.bin").write_bytes(b"damaged")
    with pytest.raises(LearnscopeError, match="pass --objective"):
        score_rows(run, rows, rows, method="dot")
    assert score_rows(run, rows, rows, method="dot", objective="dpo").values.any()


def test_reference_is_required_cached_and_verified(base, get_run, tmp_path, monkeypatch):
    run, rows = get_run("DPO")
    with pytest.raises(LearnscopeError, match="Pass that model as --reference"):
        build_index(run, rows, tmp_path / "a")
    expected = build_index(run, rows, tmp_path / "a", reference=base).sketches()
    with pytest.raises(LearnscopeError, match="different reference"):
        build_index(run, rows, tmp_path / "a", reference=run)
    monkeypatch.setattr(reference, "compute_token_log_probs", None)
    assert build_index(run, rows, tmp_path / "b", reference=base).sketches().equal(expected)


@pytest.mark.parametrize("shape", ["chat pair", "label"])
def test_finetune_and_attribution_use_one_loss(base, tmp_path, shape):
    rows = [row | {"w": index % 3} for index, row in enumerate(trainers.build_rows(shape))]
    options = {
        "weight_column": "w",
        "beta": 0.5,
        "adam_eps": 1.0,
        "max_grad_norm": None,
        "precision": "fp32",
    }
    run = finetune(base, rows, tmp_path / "run", lr=1e-3, batch_size=4, **options)
    assert run.epoch_losses[-1] < run.epoch_losses[0]
    index = build_index(run.path, rows, tmp_path / "index")
    assert index.settings.beta == 0.5 and [s.row for s in index.summary.skipped] == [0, 3, 6]
    drift = measure_drift(base, run.path, rows, outputs_only=True).data
    assert drift.base_objective == pytest.approx(np.log(2) if "pair" in shape else 0.5, rel=1e-4)
    assert drift.objective_change < 0 and drift.rows == 5
    assert score_rows(run.path, rows, trainers.build_rows("text"), method="unrolled").values.any()


def test_audit_uses_the_fine_tunes_template_setting(base, tmp_path):
    rows = trainers.build_rows("completion")
    run = finetune(base, rows, tmp_path / "run", chat_template=False, epochs=1)
    audit = run_audit(base, run.path, rows, trainers.build_rows("text"), out=tmp_path / "audit")
    assert audit.drift["data"]["base_loss"] == pytest.approx(run.epoch_losses[0], rel=1e-4)


@pytest.mark.parametrize("adds_token", [False, True])
def test_drift_uses_a_template_that_only_the_tuned_model_has(tmp_path, adds_token):
    base, tokenizer = tiny.save_model(tmp_path / "base", "llama"), trainers.build_tokenizer()
    module = tiny.build_module("llama")
    if adds_token:
        tokenizer.chat_template = tokenizer.chat_template.replace("<|start|>", "<|turn|>")
        tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
        module.resize_token_embeddings(len(tokenizer))
    tuned, rows = load_model(module, tokenizer=tokenizer), trainers.build_rows("messages")
    expected = measure_drift(tuned, tuned, rows, outputs_only=True).data
    drift = measure_drift(base, tuned, rows).data
    assert drift.tuned_loss == pytest.approx(expected.tuned_loss) and drift.forward_kl < 1e-5


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward"])
def test_callback_indexes_the_trainers_own_rows(base, tmp_path, name):
    rows, callback = trainers.build_rows(SHAPES[name]), IndexCallback(tmp_path / "indexes")
    trainers.train(name, base, rows, tmp_path / "run", True, [callback])
    expected = build_index(tmp_path / "run", rows, tmp_path / "expected").sketches()
    tiny.assert_close(open_index(callback.indexes[0]).sketches(), expected, 2e-3)
    assert (
        json.loads((tmp_path / "indexes/run.json").read_text())["config"]["objective"]
        == name.lower()
    )


def test_row_order_of_a_mixed_file_does_not_change_the_loss(get_run):
    (run, pairs), texts = get_run("DPO", lora=True), trainers.build_rows("text")
    first, last = (
        score_rows(run, rows, texts, method="dot").values for rows in (pairs + texts, texts + pairs)
    )
    tiny.assert_close(last[:, len(texts) :], first[:, : len(pairs)])
    assert not last[:, : len(texts)].any()


def test_unregistered_objective_and_prompts_without_rollouts_are_refused(base, get_run, tmp_path):
    rows = trainers.build_rows("text")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(OBJECTIVES, "custom", OBJECTIVES["sft"])
        run = finetune(base, rows, tmp_path / "run", objective="custom", epochs=1)
    with pytest.raises(LearnscopeError, match="Unknown objective `custom`"):
        score_rows(run.path, rows, rows)
    with pytest.raises(LearnscopeError, match="`completions` directory"):
        score_rows(get_run("GRPO")[0], trainers.build_rows("prompt"), rows)


def test_search_and_validate_work_after_the_base_has_moved(base, tmp_path, caplog):
    original, rows = shutil.copytree(base, tmp_path / "base"), trainers.build_rows("pair")
    trainers.train("DPO", original, rows, tmp_path / "run", save_strategy="steps", save_steps=2)
    build_index(tmp_path / "run", rows, tmp_path / "index", reference=original)
    score_rows(
        tmp_path / "run", rows, rows, method="dot", out=tmp_path / "scores", reference=original
    )
    moved = original.rename(tmp_path / "moved")
    assert open_index(tmp_path / "index").search(rows[3], top=1).queries[0].matches[0].row == 3
    inputs = {"queries": rows, "data": rows, "base": moved, "retrains": 3, "removal_queries": 0}
    result = validate_scores(
        tmp_path / "scores", tmp_path / "run/checkpoint-2", tmp_path / "out", **inputs
    )
    assert result.reproduction.relative_error < 0.01 and "was not scored with" in caplog.text


def test_rollouts_are_scored_relative_to_their_group(base, tmp_path):
    advantages, replies = [1.5, -1, -0.5, 2, -2, 0.7], trainers.CHOSEN[:6]
    rows = [
        {"prompt": prompt, "completion": f" {reply}", "advantage": advantage}
        for prompt, reply, advantage in zip("aaabbe", replies, advantages, strict=True)
    ]
    index, queries = build_index(base, rows, tmp_path), trainers.build_rows("pair")
    raw = index.scores(queries, score="dot", rollout_baseline=False)
    centered, per_unit = index.scores(queries, score="dot"), raw / advantages
    for group in (slice(0, 3), slice(3, 5)):
        expected = (per_unit[:, group] - per_unit[:, group].mean(1, keepdims=True)) * advantages[
            group
        ]
        tiny.assert_close(centered[:, group], expected)
        tiny.assert_close(centered[:, group].sum(1), raw[:, group].sum(1))
    tiny.assert_close(centered[:, 5], raw[:, 5])  # its group is incomplete
