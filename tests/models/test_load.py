import json

import pytest
import torch
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import learnscope
import tiny
from learnscope import LearnscopeError, load_model
from learnscope.models.precision import FP32, PRECISIONS, choose_precision


@pytest.mark.parametrize(
    ("family", "head", "kind"),
    [("llama", None, "causal"), ("roberta", None, "masked"), ("bert", "classifier", "classifier")],
)
def test_load_model_gives_saved_and_live_models_one_fingerprint(tmp_path, family, head, kind):
    loaded = load_model(tiny.save_model(tmp_path, family, head=head))
    live = load_model(
        tiny.build_module(family, head=head), tokenizer=tiny.build_family_tokenizer(family)
    )
    assert (loaded.kind, loaded.compute_fingerprint()) == (kind, live.compute_fingerprint())


def test_load_model_loads_an_adapter_with_its_base_and_tokenizer(tmp_path):
    base = load_model(tiny.save_model(tmp_path / "base", "llama"))
    adapted = get_peft_model(base.module, LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    loaded, ids = load_model(tmp_path / "adapter"), torch.tensor([[7, 8, 9]])
    assert torch.equal(loaded.module(input_ids=ids).logits, adapted(input_ids=ids).logits)
    assert loaded.tokenizer.mask_token == "<mask>"


def test_load_model_rejects_pickles_remote_code_and_missing_heads(tmp_path):
    pickled = tiny.save_model(tmp_path / "pickled")
    (pickled / "model.safetensors").unlink()
    torch.save(tiny.build_module().state_dict(), pickled / "pytorch_model.bin")
    with pytest.raises(LearnscopeError, match="safetensors"):
        load_model(pickled)

    remote = tiny.save_model(tmp_path / "remote")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (remote / "config.json").write_text(json.dumps(config))
    (remote / "custom.py").write_text("raise SystemExit('this ran')")
    with pytest.raises(LearnscopeError, match="remote code"):
        load_model(remote)

    tiny.build_module("bert").bert.save_pretrained(tmp_path / "headless")
    with pytest.raises(LearnscopeError, match="would be random"):
        load_model(tmp_path / "headless")


def test_choose_precision_returns_the_first_accurate_candidate(monkeypatch):
    candidates = [PRECISIONS["bf16"], PRECISIONS["fp16"], PRECISIONS["fp32 with a bf16 head"]]
    monkeypatch.setattr("learnscope.models.precision.list_fast_precisions", lambda _: candidates)
    errors = {"bf16": 0.1, "fp16": float("nan"), "fp32 with a bf16 head": 0.01, "fp32": 0}

    def compute_gradients(precision, sample):
        return torch.tensor([[1.0, errors[precision.name]], [0, 0]])

    assert choose_precision("auto", compute_gradients, [], torch.device("cpu")) == candidates[2]
    errors["fp32 with a bf16 head"] = 0.05
    assert choose_precision("auto", compute_gradients, [], torch.device("cpu")) == FP32


def test_device_auto_supports_accelerates_hooks(gpt2, monkeypatch):
    from_pretrained, device_maps = AutoModelForCausalLM.from_pretrained, []

    def load_with_hooks(*args, device_map, **kwargs):
        device_maps.append(device_map)
        module, report = from_pretrained(*args, **kwargs)
        devices = {f"transformer.{name}": "cpu" for name in ("wte", "wpe", "h.0", "h.1", "ln_f")}
        return dispatch_model(module, devices | {"lm_head": "cpu"}, force_hooks=True), report

    rows = tiny.generate_sentences(6)
    expected = learnscope.score_rows(gpt2, rows, rows[:2], method="cosine").values
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(AutoModelForCausalLM, "from_pretrained", load_with_hooks)
        dispatched = load_model(gpt2, device="auto")
    assert device_maps == ["auto"]
    actual = learnscope.score_rows(dispatched, rows, rows[:2], method="cosine").values
    tiny.assert_close(actual, expected, 2e-3)
    assert learnscope.measure_drift(dispatched, gpt2, rows).data.forward_kl < 1e-9
