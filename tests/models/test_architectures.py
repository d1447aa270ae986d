"""`index`, `score` and `drift` equal plain autograd on the module that was saved.

A sample runs by default. LEARNSCOPE_SWEEP=1 runs every architecture and LoRA variant.
"""

import copy
import os

import pytest
import torch
from peft import get_peft_model
from torch.nn import functional as F

import architectures
import tiny
from architectures import build_lora_config, build_module, perturb
from learnscope import build_index, load_model, measure_drift, score_rows
from learnscope.models.adapters import is_adapter

ROWS = [f"{text} <|start|> the end" for text in tiny.generate_sentences(5)]
SAMPLE = {"qwen3_5", "qwen3_moe", "mamba", "mistral3", "dora", "pissa", "all_biases", "alora"}
SAMPLE |= {"saved_head", "trainable_tokens"}


def select_names(names):
    return [name for name in names if os.environ.get("LEARNSCOPE_SWEEP") or name in SAMPLE]


def compute_logits(module, text):
    ids = torch.tensor([tiny.build_tokenizer()(text).input_ids])
    return module(input_ids=ids[:, :-1], use_cache=False).logits[0], ids[0, 1:]


def compute_gradients(module, layers):
    """Return each row's gradient for each layer, by autograd on the parameters of `module`."""
    # A multimodal checkpoint can load as its text-only class.
    parameters = {
        name.replace(".language_model.", "."): parameter.requires_grad_()
        for name, parameter in module.named_parameters(remove_duplicate=False)
    }
    rows = []
    for text in ROWS:
        module.zero_grad()
        F.cross_entropy(*compute_logits(module, text), reduction="sum").backward()
        gradients = []
        for layer in layers:
            names = (name.replace(".language_model.", ".") for name in layer.parameter_names)
            tensors = (parameters[name] for name in names)
            gradients.append(
                layer.join_parameters(*(0 * p if p.grad is None else p.grad for p in tensors))
            )
        rows.append(gradients)
    return rows


def assert_equals_autograd(directory, base, tuned, tuned_source):
    index = build_index(tuned_source, ROWS, directory / "index", projection_dim=8, precision="fp32")
    gradients = compute_gradients(tuned, index.sketcher.capture.layers)
    sketches = index.sketches()
    for layer_index, projection in enumerate(index.sketcher.projections):
        expected = [
            projection.outputs @ row[layer_index] @ projection.inputs.T for row in gradients
        ]
        tiny.assert_close(sketches[:, layer_index], torch.stack(expected).flatten(1), 5e-3)

    flat = torch.stack([torch.cat([matrix.flatten() for matrix in row]) for row in gradients])
    scores = score_rows(tuned_source, ROWS, ROWS[:2], method="dot")
    tiny.assert_close(scores.values, flat[:2] @ flat.T, 1e-3)
    assert scores.uncovered == index.summary.uncovered
    assert score_rows(tuned_source, ROWS, ROWS[:1]).values[0].argmax() == 0

    with torch.no_grad():
        before, after = (
            torch.cat([compute_logits(module, text)[0] for text in ROWS]).log_softmax(1)
            for module in (base, tuned)
        )
    drift = measure_drift(directory / "base", tuned_source, ROWS, fisher_rows=1)
    tiny.assert_close(drift.data.forward_kl, (before.exp() * (before - after)).sum(1).mean(), 1e-3)
    return index, drift


def save_base(directory, module):
    module.save_pretrained(directory / "base")
    tiny.build_tokenizer().save_pretrained(directory / "base")
    return type(module).from_pretrained(directory / "base")


@pytest.mark.parametrize("name", select_names(architectures.ARCHITECTURES))
def test_full_model_equals_autograd(tmp_path, name):
    base = save_base(tmp_path, build_module(name))
    tuned = perturb(copy.deepcopy(base))
    tuned.save_pretrained(tmp_path / "tuned")
    tiny.build_tokenizer().save_pretrained(tmp_path / "tuned")
    index, drift = assert_equals_autograd(tmp_path, base, tuned, tmp_path / "tuned")
    assert drift.weights.l1 == pytest.approx(0.04, rel=0.05) and drift.data.layers
    live = build_index(tuned, ROWS, tmp_path / "live", tokenizer=tiny.build_tokenizer())
    assert len(live.sketcher.capture.layers) == len(index.sketcher.capture.layers)


@pytest.mark.parametrize("name", select_names(architectures.ARCHITECTURES))
def test_all_linear_lora_equals_autograd(tmp_path, name):
    base = save_base(tmp_path, build_module(name))
    options = {}
    if any(pattern in name for pattern in ("mamba", "falcon_h1", "bamba", "jamba", "hybrid")):
        options["target_modules"] = ["in_proj"]  # peft rejects their out_proj
    if name in ("phimoe", "llama4_text"):
        options["target_modules"] = ["q_proj", "o_proj"]  # peft cannot wrap their routers
    tuned = perturb(get_peft_model(copy.deepcopy(base), build_lora_config(**options)))
    tuned.save_pretrained(tmp_path / "tuned")
    index, drift = assert_equals_autograd(tmp_path, base, tuned, tmp_path / "tuned")
    assert not index.summary.uncovered
    assert drift.weights.l1 > 0 and drift.data.layers
    live = load_model(tuned, tokenizer=index.model.tokenizer)
    assert live.compute_fingerprint() == index.model.compute_fingerprint()


@pytest.mark.parametrize("name", select_names(architectures.get_lora_variants()))
def test_lora_variant_equals_autograd(tmp_path, name):
    base = save_base(tmp_path, build_module("llama", tie_word_embeddings=True, attention_bias=True))
    injected = copy.deepcopy(base)
    config = build_lora_config(**architectures.get_lora_variants()[name])
    tuned = perturb(get_peft_model(injected, config))
    tuned.save_pretrained(tmp_path / "tuned")
    live = measure_drift(injected, tuned, ROWS, fisher_rows=1)
    index, drift = assert_equals_autograd(tmp_path, base, tuned, tmp_path / "tuned")
    assert is_adapter(index.model.module)
    assert live.data.forward_kl == pytest.approx(drift.data.forward_kl, rel=1e-3)
    if name not in ("alora", "replication"):  # these have no merged form with the base's shapes
        assert live.weights.l1 == pytest.approx(drift.weights.l1, rel=1e-3)
        assert live.data.fisher_l2 == pytest.approx(drift.data.fisher_l2, rel=1e-3)
