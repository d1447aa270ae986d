"""A rerun after any change to the model's function is rejected."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import tiny
from learnscope import LearnscopeError, build_index, load_model, open_index, score_rows

ROWS = tiny.generate_sentences(6)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def remove_merges(directory):
    model = json.loads((directory / "base/tokenizer.json").read_text())["model"]
    edit_json(directory / "base/tokenizer.json", model=model | {"merges": model["merges"][:-1]})


EDITS = {
    "lora_alpha": lambda d: edit_json(d / "adapter/adapter_config.json", lora_alpha=32),
    "use_rslora": lambda d: edit_json(d / "adapter/adapter_config.json", use_rslora=True),
    "activation": lambda d: edit_json(d / "base/config.json", hidden_act="relu"),
    "rope": lambda d: edit_json(
        d / "base/config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0}
    ),
    "bos": lambda d: tiny.build_tokenizer("bos").save_pretrained(d / "base"),
    "eos": lambda d: edit_json(d / "base/tokenizer_config.json", eos_token="<|end|>"),
    "normalizer": lambda d: edit_json(d / "base/tokenizer.json", normalizer={"type": "NFKC"}),
    "merges": remove_merges,
}


def save_adapter(directory):
    base = load_model(tiny.save_model(directory / "base", "llama"))
    adapter = get_peft_model(base.module, LoraConfig(r=2, init_lora_weights=False))
    adapter.save_pretrained(directory / "adapter")
    return adapter


@pytest.mark.parametrize("edit", EDITS)
def test_rerun_after_an_edit_is_rejected(tmp_path, edit):
    save_adapter(tmp_path)
    adapter, index, scores = (tmp_path / name for name in ("adapter", "index", "scores"))
    build_index(adapter, ROWS, index, projection_dim=4)
    score_rows(adapter, ROWS, ROWS[:1], out=scores)
    EDITS[edit](tmp_path)
    for rerun in (
        lambda: build_index(adapter, ROWS, index, projection_dim=4),
        lambda: open_index(index).search("the cat"),
        lambda: score_rows(adapter, ROWS, ROWS[:1], out=scores),
    ):
        with pytest.raises(LearnscopeError, match="adapter config, tokenizer"):
            rerun()
    with pytest.raises(LearnscopeError, match="no EK-FAC factors"):
        score_rows(adapter, ROWS, ROWS[:1], factors=scores)


def test_fingerprint_ignores_provenance_and_covers_live_adapter_state(tmp_path):
    live = load_model(save_adapter(tmp_path))
    expected = live.compute_fingerprint()
    edit_json(tmp_path / "base/config.json", transformers_version="9.0.0", use_cache=False)
    live.tokenizer(ROWS, padding=True, truncation=True, max_length=4)
    assert load_model(tmp_path / "adapter").compute_fingerprint() == expected
    assert live.compute_fingerprint() == expected
    with live.module.disable_adapter():
        assert live.compute_fingerprint() != expected
    live.module.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(2)
    assert live.compute_fingerprint() != expected


def test_fingerprint_covers_a_custom_models_layers_and_task():
    class SmoothedTask:
        def __init__(self, smoothing):
            self.smoothing = smoothing

        def logits(self, model, batch):
            return model(batch[0])

        def loss(self, logits, batch):
            return torch.nn.functional.cross_entropy(
                logits, batch[1], reduction="none", label_smoothing=self.smoothing
            )

    tanh_mlp = tiny.build_mlp()
    tanh_mlp[1] = nn.Tanh()
    models = [
        load_model(tiny.build_mlp(), task=task) for task in (None, *map(SmoothedTask, (0.0, 0.1)))
    ]
    assert len({model.compute_fingerprint() for model in [*models, load_model(tanh_mlp)]}) == 4
