import datasets
import pytest
import trl
from peft import LoraConfig
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

import tiny
from learnscope import DriftCallback, measure_drift

TEXTS = tiny.generate_sentences(16)
TRAINING_OPTIONS = {"max_steps": 6, "learning_rate": 1e-2, "logging_steps": 2, "use_cpu": True}
TRAINING_OPTIONS |= {"report_to": [], "save_strategy": "no"}


def build_trainer(tmp_path):
    tokenizer = tiny.build_tokenizer()
    return Trainer(
        tiny.build_module(),
        TrainingArguments(tmp_path, **TRAINING_OPTIONS),
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        [tokenizer(text) for text in TEXTS],
        processing_class=tokenizer,
    )


def test_callback_matches_measure_drift_without_changing_training(tmp_path):
    control_trainer = build_trainer(tmp_path)
    control_trainer.train()
    trainer = build_trainer(tmp_path)
    callback = DriftCallback(TEXTS, keep=TEXTS[:4], every=4).attach(trainer)
    trainer.train()
    assert tiny.snapshot_module(trainer.model) == tiny.snapshot_module(control_trainer.model)
    expected = measure_drift(
        tiny.build_module(), trainer.model, TEXTS, tokenizer=tiny.build_tokenizer()
    )
    assert [entry["step"] for entry in callback.history] == [4, 6]
    logged = [entry for entry in trainer.state.log_history if "drift/keep/forward_kl" in entry]
    assert logged[-1]["drift/data/forward_kl"] == pytest.approx(expected.data.forward_kl, 1e-4)
    assert sum("loss" in entry for entry in trainer.state.log_history) == 3


def test_callback_stops_training_above_kl_budget(tmp_path):
    trainer = build_trainer(tmp_path)
    trainer.add_callback(DriftCallback(TEXTS, every=1, kl_budget=1e-4))
    assert trainer.train().global_step == 1


@pytest.mark.parametrize("kind", ["sft", "lora", "grpo"])
def test_callback_supports_trl_trainers(tmp_path, gpt2, kind):
    if kind == "grpo":
        config = trl.GRPOConfig(
            tmp_path, max_completion_length=4, num_generations=4, **TRAINING_OPTIONS
        )
        rows = datasets.Dataset.from_dict({"prompt": TEXTS})

        def compute_length_rewards(completions, **_):
            return [float(len(completion)) for completion in completions]

        trainer = trl.GRPOTrainer(str(gpt2), compute_length_rewards, config, rows)
    else:
        adapter = LoraConfig(r=2, fan_in_fan_out=True) if kind == "lora" else None
        rows = datasets.Dataset.from_dict({"text": TEXTS})
        trainer = trl.SFTTrainer(
            str(gpt2),
            trl.SFTConfig(tmp_path, **TRAINING_OPTIONS),
            train_dataset=rows,
            peft_config=adapter,
        )
    callback = DriftCallback(TEXTS, every=3).attach(trainer)
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    expected = measure_drift(gpt2, tmp_path / "tuned", TEXTS, outputs_only=True).data.forward_kl
    assert callback.history[-1]["drift/data/forward_kl"] == pytest.approx(expected, 1e-3)
    assert expected > 0
