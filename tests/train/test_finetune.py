import copy
from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tiny
from learnscope import LearnscopeError, finetune, load_model, measure_drift, replay
from learnscope.data.batching import Batch
from learnscope.models.session import open_session
from learnscope.settings.train import FinetuneSettings
from learnscope.train.schedule import TrainingSchedule
from learnscope.train.trainer import Trainer

ROWS = [{"text": text, "w": row % 3} for row, text in enumerate(tiny.generate_sentences(10))]
OPTIONS = {"epochs": 2, "batch_size": 4, "lr": 1e-2, "precision": "fp32"}


def have_equal_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def test_finetune_with_row_weights_equals_a_plain_loop(tmp_path):
    module, tokenizer = tiny.build_module("llama"), tiny.build_tokenizer()
    before = tiny.snapshot_module(module)
    options = OPTIONS | {"weight_column": "w", "batch_tokens": 16, "weight_decay": 0.0}
    result = finetune(module, ROWS, tmp_path, tokenizer=tokenizer, **options)
    assert tiny.snapshot_module(module) == before

    plain = load_model(copy.deepcopy(module), tokenizer=tokenizer)
    examples = tiny.encode(plain, ROWS, FinetuneSettings())
    schedule = TrainingSchedule(10, 4, 2, 0, 1e-2, "cosine", 0.05)
    optimizer = torch.optim.AdamW(plain.module.parameters(), weight_decay=0)
    for step in range(schedule.step_count):
        rows = schedule.get_batch(step)
        loss = sum(ROWS[row]["w"] * tiny.compute_plain_loss(plain, examples[row]) for row in rows)
        (loss / sum(examples[row].target_count for row in rows)).backward()
        torch.nn.utils.clip_grad_norm_(plain.module.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = schedule.get_learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
    for pair in zip(result.model.parameters(), plain.module.parameters(), strict=True):
        tiny.assert_close(*pair, 2e-3)
    assert have_equal_weights(load_model(tmp_path).module, result.model)


@pytest.mark.parametrize("overrides", [{"dropout": True, "precision": "auto"}, {"lora_rank": 2}])
def test_resume_and_replay_are_bit_identical(tmp_path, gpt2, monkeypatch, overrides):
    data, options = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS), OPTIONS | overrides
    uninterrupted = finetune(gpt2, data, tmp_path / "uninterrupted", **options)
    train = Trainer.train

    def train_until_interrupted(*args):
        yield from islice(train(*args), 4)
        raise RuntimeError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", train_until_interrupted)
        with pytest.raises(RuntimeError, match="interrupted"):
            finetune(gpt2, data, tmp_path / "resumed", **options)
    (checkpoint,) = (tmp_path / "resumed").glob("checkpoints/step-*")
    modification_time = checkpoint.stat().st_mtime_ns
    with pytest.raises(LearnscopeError, match="unfinished"):
        load_model(tmp_path / "resumed")
    resumed = finetune(gpt2, data, tmp_path / "resumed", **options)
    assert checkpoint.stat().st_mtime_ns == modification_time
    assert resumed.epoch_losses == uninterrupted.epoch_losses
    assert have_equal_weights(resumed.model, uninterrupted.model)
    assert have_equal_weights(load_model(uninterrupted.path).module, uninterrupted.model)
    assert have_equal_weights(
        replay(uninterrupted.path, tmp_path / "again").model, uninterrupted.model
    )
    moments = load_file(uninterrupted.checkpoints[0] / "optimizer.safetensors")
    assert any(name.startswith("exp_avg_sq/") and value.any() for name, value in moments.items())


def test_finetune_and_replay_reject_changed_settings_or_data(tmp_path, gpt2):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    first = finetune(gpt2, data, tmp_path / "run", **OPTIONS)
    reweighted = replay(first.path, tmp_path / "other", row_weights=np.arange(10) > 0)
    assert not have_equal_weights(reweighted.model, first.model)
    with pytest.raises(LearnscopeError, match="made with seed=0, not 1"):
        finetune(gpt2, data, first.path, **OPTIONS, seed=1)
    tiny.write_jsonl(data, ROWS[::-1])
    with pytest.raises(LearnscopeError, match="different data"):
        finetune(gpt2, data, first.path, **OPTIONS)
    with pytest.raises(LearnscopeError, match="changed since"):
        replay(first.path, tmp_path / "again")


@pytest.mark.parametrize("rank", [None, 4])
def test_finetune_with_labels_trains_a_classifier(tmp_path, rank):
    base = tiny.save_model(tmp_path / "base", "bert")
    rows = [{"text": f"the {word}", "label": word} for word in ("cat", "dog", "sky")] * 4
    options = OPTIONS | {"epochs": 15, "labels": ("cat", "dog", "sky"), "lora_rank": rank}
    finetune(base, rows, tmp_path / "run", **options)
    tuned = load_model(tmp_path / "run")
    with open_session(tuned) as session:
        outputs = session.forward(Batch(tiny.encode(tuned, rows[:3])))
    assert outputs.features.argmax(1).tolist() == [0, 1, 2]


def test_replay_requires_live_inputs_and_applies_overrides(tmp_path):
    module, rows = tiny.build_mlp(), tiny.generate_points(8)
    run = finetune(module, rows, tmp_path / "run", **OPTIONS)
    with pytest.raises(LearnscopeError, match="`model=`"):
        replay(run.path, tmp_path / "same", data=rows)
    with pytest.raises(LearnscopeError, match="`data=`"):
        replay(run.path, tmp_path / "same", model=module)
    with pytest.raises(LearnscopeError, match="Unknown option `epoch`"):
        replay(run.path, tmp_path / "same", model=module, data=rows, epoch=3)
    replayed = replay(run.path, tmp_path / "same", model=module, data=rows)
    assert have_equal_weights(replayed.model, run.model)
    assert replay(run.path, tmp_path / "longer", model=module, data=rows, epochs=3).steps == 6


def test_finetune_trains_a_plain_module(tmp_path):
    result = finetune(
        tiny.build_mlp(), tiny.generate_points(30), tmp_path, **OPTIONS | {"epochs": 10}
    )
    assert result.epoch_losses[-1] < result.epoch_losses[0] / 2


def test_kl_penalty_and_replay_rows_reduce_forgetting(tmp_path, gpt2):
    keep = tiny.write_jsonl(tmp_path / "keep.jsonl", ["Zebras graze; 1234!", "QUIET, PLEASE?"])

    def measure_finetune(name, **options):
        tuned = finetune(gpt2, ROWS, tmp_path / name, **OPTIONS | {"epochs": 5} | options)
        return measure_drift(gpt2, tuned.path, ROWS, keep, outputs_only=True)

    baseline, penalized, replayed = (
        measure_finetune("baseline"),
        measure_finetune("penalized", kl_penalty=5),
        measure_finetune("replay", replay=keep),
    )
    assert penalized.data.forward_kl < baseline.data.forward_kl / 3
    assert penalized.data.loss_change < 0
    assert replayed.keep.loss_change < 0 < baseline.keep.loss_change


def test_load_model_rejects_a_modified_checkpoint(gpt2, tmp_path):
    (checkpoint,) = finetune(gpt2, tiny.generate_sentences(4), tmp_path, epochs=1).checkpoints
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(LearnscopeError, match="changed since they were saved"):
        load_model(checkpoint)
