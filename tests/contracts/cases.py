"""A model, rows and a plain loss for each objective and each layer adapter."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from peft import get_peft_model
from torch import nn
from torch.nn import functional as F

import architectures
import tiny
from learnscope import load_model

TEXTS = tiny.generate_sentences(5, max_words=20)


@dataclass(frozen=True)
class ContractCase:
    model: Any
    rows: list
    options: dict = field(default_factory=dict)
    compute_plain_loss: Callable = tiny.compute_plain_loss


def build_text_case(module, rows=TEXTS, family="gpt2"):
    return ContractCase(load_model(module, tokenizer=tiny.build_family_tokenizer(family)), rows)


def build_convolution_case():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 3, groups=2), nn.Tanh(), nn.ConvTranspose1d(4, 2, 2), nn.Flatten()
    module = nn.Sequential(*layers, nn.Linear(10, 3))
    return ContractCase(load_model(module), tiny.generate_points(5, (2, 6)))


def build_expert_lora_case():
    config = architectures.build_lora_config(target_modules=[], target_parameters=["down_proj"])
    module = get_peft_model(architectures.build_module("qwen3_moe"), config)
    return build_text_case(architectures.perturb(module))


def compute_log_probs(model, example):
    """Return each sequence's log-probability, with one forward pass for each segment."""
    totals = [0] * (example.segments[-1].sequence_index + 1)
    for segment in example.segments:
        term = replace(example, segments=[segment])
        totals[segment.sequence_index] -= tiny.compute_plain_loss(model, term)
    return totals


def compute_dpo_loss(model, example):
    (chosen, rejected), inputs = compute_log_probs(model, example), example.loss_inputs
    margin = chosen - inputs["ref_chosen_logps"] - rejected + inputs["ref_rejected_logps"]
    return -F.logsigmoid(0.1 * margin)


def compute_kto_loss(model, example):
    inputs = example.loss_inputs
    reward = 0.1 * (compute_log_probs(model, example)[0] - inputs["ref_logps"] - inputs["kl"])
    return 1 - torch.sigmoid(reward if inputs["label"] else -reward)


def compute_reward_loss(model, example):
    chosen, rejected = (model.module(torch.tensor(s.inputs)[None]).logits for s in example.segments)
    return -F.logsigmoid(chosen - rejected).sum()


def compute_grpo_loss(model, example):
    return -example.record["advantage"] * compute_log_probs(model, example)[0]


def build_objective_case(objective, compute_plain_loss):
    is_reward, texts = objective == "reward", tiny.generate_sentences(10, seed=1)
    head = {"head": "classifier", "num_labels": 1} if is_reward else {"max_position_embeddings": 12}
    rows = []
    for index, (chosen, rejected) in enumerate(zip(texts[:5], texts[5:], strict=True)):
        columns = {
            "kto": {"completion": chosen, "label": index % 2 == 0},
            "grpo": {"completion": chosen, "advantage": index - 1.5},
        }.get(objective, {"chosen": chosen, "rejected": rejected})
        rows.append({"prompt": f"{texts[index][:7]}\n", **columns})
    options = {"objective": objective}
    if objective in ("dpo", "kto"):
        options["reference"] = tiny.build_module("llama", seed=1, initializer_range=0.09)
    if objective == "kto":
        options["loss_options"] = "kl=0.5"
    case = build_text_case(tiny.build_module("llama", **head), rows)
    return replace(case, options=options, compute_plain_loss=compute_plain_loss)


CASES = {
    "dpo": lambda: build_objective_case("dpo", compute_dpo_loss),
    "kto": lambda: build_objective_case("kto", compute_kto_loss),
    "reward": lambda: build_objective_case("reward", compute_reward_loss),
    "grpo": lambda: build_objective_case("grpo", compute_grpo_loss),
    "windows": lambda: build_text_case(tiny.build_module("gpt2", max_position_embeddings=16)),
    "masked": lambda: build_text_case(tiny.build_module("bert"), family="bert"),
    "classifier": lambda: build_text_case(
        tiny.build_module("bert", head="classifier"),
        [{"text": text, "label": index % 2} for index, text in enumerate(TEXTS)],
        "bert",
    ),
    "seq2seq": lambda: build_text_case(
        tiny.build_t5(),
        [{"prompt": a, "completion": b} for a, b in zip(TEXTS, TEXTS[::-1], strict=True)],
        "bert",
    ),
    "convolution": build_convolution_case,
    "experts": lambda: build_text_case(architectures.build_module("qwen3_moe")),
    "autograd": build_expert_lora_case,
}
