"""With default options, a row's tokens, loss and gradient equal those of the trainer's own."""

import numpy as np
import pytest
import torch
from transformers import TrainerCallback

import tiny
import trainers
from learnscope import load_model, score_rows
from learnscope.data.examples import IGNORE_INDEX
from learnscope.objectives.base import evaluate_row_losses
from learnscope.objectives.encoding import RowEncoder
from learnscope.objectives.recorded import resolve_settings
from learnscope.settings.base import ReadSettings

QUERY = {"text": "the red cat sat"}


def encode_rows(directory, rows, **options):
    model = load_model(directory)
    settings, rows = resolve_settings(ReadSettings, options, model, rows)
    return model, RowEncoder(model, settings).read_examples(rows)[0]


def count_targets(example):
    return sum(int((segment.targets != IGNORE_INDEX).sum()) for segment in example.segments)


def compute_gradient(module, loss):
    """Return the gradient of the trained linear layers, which are those that are attributed."""
    parameters = [
        layer.weight
        for name, layer in module.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer.weight.requires_grad and name != "lm_head"
    ]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)])


def assert_equal_to_trainer(trainer, rows, losses, query=QUERY, query_loss=None, **options):
    directory, module = trainer.args.output_dir, trainer.model
    model, examples = encode_rows(directory, rows, **options)
    tiny.assert_close(evaluate_row_losses(model, examples), torch.stack(losses).detach())
    gradients = torch.stack([compute_gradient(module, loss) for loss in losses])
    if query_loss is None:
        ids = torch.tensor([model.tokenizer(query["text"]).input_ids])
        logits = module(input_ids=ids).logits[0, :-1]
        query_loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum")
    scores = score_rows(directory, rows, [query], method="dot", **options).values[0]
    tiny.assert_close(scores, gradients @ compute_gradient(module, query_loss))
    return examples


def collate_rows(trainer):
    trainer.model.eval()
    return [trainer.data_collator([row]) for row in trainer.train_dataset]


def compute_sft_losses(trainer):
    batches = collate_rows(trainer)
    counts = [int((batch["labels"][:, 1:] != IGNORE_INDEX).sum()) for batch in batches]
    losses = [trainer.compute_loss(trainer.model, batch) for batch in batches]
    return counts, [loss * count for loss, count in zip(losses, counts, strict=True)]


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ("text", {}),
        ("custom text", {"dataset_text_field": "body"}),
        ("completion", {"lora": True}),
        ("completion", {"completion_only_loss": False}),
        ("chat completion", {}),
        ("chat completion", {"assistant_only_loss": True}),
        ("messages", {}),
        ("messages", {"max_length": 24}),
        ("messages", {"assistant_only_loss": True}),
        ("template variables", {}),
        ("tools", {}),
        ("tools", {"assistant_only_loss": True}),
        ("only a call", {}),
    ],
)
def test_sft(base, tmp_path, shape, arguments):
    rows = trainers.build_rows(shape)
    trainer = trainers.train("SFT", base, rows, tmp_path, **arguments)
    counts, losses = compute_sft_losses(trainer)
    assert [*map(count_targets, assert_equal_to_trainer(trainer, rows, losses))] == counts


@pytest.mark.parametrize("shape", ["messages", "tools"])
def test_default_mask_equals_assistant_only_loss(base, tmp_path, shape):
    rows = trainers.build_rows(shape)
    trainer = trainers.train("SFT", base, rows, tmp_path, assistant_only_loss=True, max_steps=1)
    (tmp_path / "training_args.bin").unlink()
    assert_equal_to_trainer(trainer, rows, compute_sft_losses(trainer)[1])


def test_packed_rows_are_their_examples(base, tmp_path):
    rows = trainers.build_rows("completion")
    trainer = trainers.train("SFT", base, rows, tmp_path, packing=True, max_length=40)
    counts, losses = compute_sft_losses(trainer)
    assert len(losses) < len(rows)
    total = float(sum(losses).detach())
    examples = assert_equal_to_trainer(trainer, list(trainer.train_dataset), losses)
    assert [*map(count_targets, examples)] == counts
    assert float(evaluate_row_losses(*encode_rows(tmp_path, rows)).sum()) == pytest.approx(total)


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ("pair", {"lora": True}),
        ("implicit pair", {"loss_type": "ipo", "beta": 0.3}),
        ("chat pair", {"loss_type": "hinge", "beta": 0.01}),
        ("chat pair", {"max_length": 28}),
        ("implicit chat pair", {"lora": True}),
    ],
)
def test_dpo(base, tmp_path, shape, arguments):
    rows = trainers.build_rows(shape)
    trainer = trainers.train("DPO", base, rows, tmp_path, **arguments)
    batches = collate_rows(trainer)
    losses = [trainer.compute_loss(trainer.model, batch) for batch in batches]
    options = {} if "lora" in arguments else {"reference": base}
    examples = assert_equal_to_trainer(trainer, rows, losses, **options)
    assert [*map(count_targets, examples)] == [int(b["completion_mask"].sum()) for b in batches]


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [("label", {"desirable_weight": 1.5}), ("chat label", {"loss_type": "apo_zero_unpaired"})],
)
def test_kto(base, tmp_path, shape, arguments):
    rows = trainers.build_rows(shape)
    arguments |= {"per_device_train_batch_size": len(rows), "lora": True}
    trainer = trainers.train("KTO", base, rows, tmp_path, **arguments)
    trainer.model.eval()
    rows = [{name: row[name] for name in rows[0]} for row in trainer.train_dataset]  # shuffled
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    model, examples = encode_rows(tmp_path, rows)  # the KL baseline is that of the whole batch
    tiny.assert_close(evaluate_row_losses(model, examples).mean(), loss.detach())
    batches = collate_rows(trainer)
    for batch, example in zip(batches, examples, strict=True):
        assert count_targets(example) == batch["completion_mask"].sum()
    gradient = compute_gradient(trainer.model, loss)
    scores = score_rows(tmp_path, rows, rows, method="dot").values
    tiny.assert_close(scores.mean(dtype=np.float64), gradient @ gradient)


@pytest.mark.parametrize(
    ("shape", "arguments"),
    [
        ("pair", {"lora": True}),
        ("implicit pair", {}),
        ("margin", {"center_rewards_coefficient": 0.1}),
    ],
)
def test_reward(base, tmp_path, shape, arguments):
    rows = trainers.build_rows(shape)
    trainer = trainers.train("Reward", base, rows, tmp_path, **arguments)
    batches = collate_rows(trainer)
    losses = [trainer.compute_loss(trainer.model, batch) for batch in [batches[0], *batches]]
    examples = assert_equal_to_trainer(trainer, rows, losses[1:], rows[0], losses[0])
    assert [e.size for e in examples] == [int(b["attention_mask"].sum()) for b in batches]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"loss_type": "grpo", "beta": 0.5, "lora": True},
        {"loss_type": "bnpo", "temperature": 0.7, "max_completion_length": 5},
    ],
)
def test_grpo(base, tmp_path, arguments):
    """The last step has learning rate 0, so its gradient is that of the saved model."""
    gradients = []

    class GradientRecorder(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, optimizer, **kwargs):
            linear_layers = (m for n, m in model.named_modules() if n != "lm_head")
            weights = [m.weight for m in linear_layers if isinstance(m, torch.nn.Linear)]
            gradients.append(torch.cat([w.grad.flatten() for w in weights if w.requires_grad]))
            for group in optimizer.param_groups if state.global_step == 2 else ():
                group["lr"] = 0.0

    rows, callbacks = trainers.build_rows("prompt"), [GradientRecorder()]
    arguments |= {"per_device_train_batch_size": 8, "max_grad_norm": 1e9}
    trainers.train("GRPO", base, rows, tmp_path, callbacks=callbacks, **arguments)
    examples = encode_rows(tmp_path, tmp_path / "completions")[1]
    assert [example.record["step"] for example in examples] == [1] * 8 + [2] * 8 + [3] * 8
    last_rows = [example.record for example in examples[-8:]]
    divisor = sum(example.target_count for example in examples[-8:])
    scores = score_rows(tmp_path, last_rows, last_rows, method="dot").values
    tiny.assert_close(scores.sum(dtype=np.float64) / divisor**2, gradients[-1] @ gradients[-1])

    rewards = [{**row, "advantage": None, "reward": row["score_length"]} for row in last_rows]
    advantages = [e.loss_inputs["advantage"] for e in encode_rows(tmp_path, rewards)[1]]
    tiny.assert_close(advantages, [row["advantage"] for row in last_rows])
