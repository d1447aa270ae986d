"""A loaded model is the model that was saved, or loading fails and names the cause."""

import copy
import json
import shutil

import pytest
import torch
import transformers as hf
from peft import get_peft_model
from safetensors.torch import load_file, save_file

import tiny
from architectures import build_lora_config, build_module, perturb
from learnscope import LearnscopeError, build_index, finetune, load_model, measure_drift, run_probe
from learnscope.gradients.layers.autograd import AutogradAdapter

ROWS = tiny.generate_sentences(6)
IDS = torch.tensor([[7, 300, 9, 280]])


def save_module(module, directory):
    module.save_pretrained(directory)
    tiny.build_tokenizer().save_pretrained(directory)
    return directory


def load_saved_base(directory, name="llama", **overrides):
    module = build_module(name, **overrides)
    return type(module).from_pretrained(save_module(module, directory / "base"))


def add_lora(module, **options):
    return perturb(get_peft_model(module, build_lora_config(**options)))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(source, module, **options):
    loaded = load_model(source, **options).module
    tiny.assert_close(loaded(input_ids=IDS).logits, module(input_ids=IDS).logits, 1e-5)


@pytest.mark.parametrize("change", ["missing", "unused", "renamed", "shape", "bias"])
def test_adapter_with_mismatched_tensors_is_rejected(tmp_path, change):
    base = load_saved_base(tmp_path, attention_bias=True)
    path = save_module(add_lora(base, bias="all"), tmp_path / "tuned") / "adapter_model.safetensors"
    tensors = load_file(path)
    name = next(name for name in tensors if ("bias" if change == "bias" else "lora_A") in name)
    if change in ("missing", "bias"):
        del tensors[name]
    elif change == "unused":
        tensors[name.replace("layers.0", "layers.7")] = tensors[name].clone()
    elif change == "renamed":
        tensors = {key.replace("layers", "blocks"): value for key, value in tensors.items()}
    else:
        tensors[name] = tensors[name][:1].clone()
    save_file(tensors, path)
    with pytest.raises(LearnscopeError, match="does not match its base"):
        load_model(tmp_path / "tuned")


@pytest.mark.parametrize(
    "edit", [{"num_hidden_layers": 1}, {"attention_bias": False}, {"intermediate_size": 8}]
)
def test_checkpoint_that_contradicts_its_config_is_rejected(tmp_path, edit):
    load_saved_base(tmp_path, attention_bias=True)
    edit_json(tmp_path / "base/config.json", **edit)
    with pytest.raises(LearnscopeError, match=r"config\.json"):
        load_model(tmp_path / "base")


def test_adapter_of_a_wrappers_text_only_class(tmp_path):
    save_module(build_module("qwen3_5"), tmp_path / "base")
    tuned = add_lora(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    assert_same_logits(save_module(tuned, tmp_path / "tuned"), tuned)
    assert measure_drift(tmp_path / "base", tmp_path / "tuned", ROWS).weights.l1 > 0


def test_processor_is_accepted_as_the_tokenizer():
    class Processor:
        tokenizer, chat_template = tiny.build_tokenizer(), tiny.CHAT

    model = load_model(build_module("mistral3"), tokenizer=Processor())
    (example,) = tiny.encode(model, [{"prompt": "the sky", "completion": "blue"}])
    assert model.kind == "causal" and 4 in example.token_ids
    assert Processor.tokenizer.chat_template is None


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [300, 321]}],
)
def test_adapter_with_added_tokens_loads_and_trains_further(tmp_path, is_tied, options):
    base = load_saved_base(tmp_path, tie_word_embeddings=is_tied)
    base.resize_token_embeddings(324)
    tuned = add_lora(base, **options)
    loaded_base = load_model(tmp_path / "base")
    fingerprint = loaded_base.compute_fingerprint()
    assert_same_logits(save_module(tuned, tmp_path / "tuned"), tuned, base=loaded_base)
    assert loaded_base.compute_fingerprint() == fingerprint
    assert measure_drift(tmp_path / "base", tmp_path / "tuned", ROWS).data.forward_kl > 0
    run = finetune(tmp_path / "tuned", ROWS, tmp_path / "further", epochs=1, lr=1e-2)
    assert_same_logits(run.path, run.model)


def test_native_adapter_equals_a_peft_model(tmp_path):
    base = load_saved_base(tmp_path)
    native = copy.deepcopy(base)
    native.add_adapter(build_lora_config(target_modules=["q_proj", "up_proj"]))
    assert_same_logits(save_module(perturb(native), tmp_path / "tuned"), native)
    live, saved = (measure_drift(base, tuned, ROWS) for tuned in (native, tmp_path / "tuned"))
    assert live.weights.l1 == pytest.approx(saved.weights.l1) and live.weights.l1 > 0
    assert live.data.fisher_l2 == pytest.approx(saved.data.fisher_l2)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [280, 300]}]
)
def test_weight_drift_equals_the_merged_models(tmp_path, options):
    tuned = add_lora(load_saved_base(tmp_path, tie_word_embeddings=True), **options)
    drift = measure_drift(tmp_path / "base", save_module(tuned, tmp_path / "tuned"), ROWS)
    merged = dict(tuned.merge_and_unload().named_parameters())
    base = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    changes = [(value - base.get_parameter(name)).flatten() for name, value in merged.items()]
    assert drift.weights.l1 == pytest.approx(torch.cat(changes).abs().mean().item(), rel=1e-4)


def test_base_argument_replaces_a_recorded_base_that_moved(tmp_path):
    save_module(add_lora(load_saved_base(tmp_path)), tmp_path / "tuned")
    expected = measure_drift(tmp_path / "base", tmp_path / "tuned", ROWS).data.forward_kl
    moved = shutil.move(tmp_path / "base", tmp_path / "moved")
    assert measure_drift(moved, tmp_path / "tuned", ROWS).data.forward_kl == expected
    with pytest.raises(LearnscopeError, match="base_model_name_or_path"):
        load_model(tmp_path / "tuned")


def test_lora_run_finds_its_base_after_the_project_moved(tmp_path):
    load_saved_base(tmp_path / "old")
    run = finetune(tmp_path / "old/base", ROWS, tmp_path / "old/out/tuned", lora_rank=2, lr=1e-2)
    project = shutil.move(tmp_path / "old", tmp_path / "new")
    assert_same_logits(project / "out/tuned", run.model)
    save_module(build_module("llama", seed=1), project / "base")
    with pytest.raises(LearnscopeError, match="base_model_name_or_path"):
        load_model(project / "out/tuned")


def test_overwritten_live_base_without_files_is_rejected():
    base = build_module("llama")
    tuned = add_lora(base, init_lora_weights="pissa")
    with pytest.raises(LearnscopeError, match="overwritten"):
        measure_drift(base, tuned, ROWS, tokenizer=tiny.build_tokenizer())


def test_probe_separates_a_live_base_from_its_adapter():
    base = build_module("llama")
    items = [{"question": text, "choices": ["cat", "dog"], "answer": 0} for text in ROWS]
    expected = run_probe(base, items, tokenizer=tiny.build_tokenizer()).models[0].items
    result = run_probe([base, add_lora(base)], items, tokenizer=tiny.build_tokenizer())
    assert result.models[0].items == expected != result.models[1].items


@pytest.mark.parametrize("init", ["lora_ga", "pissa_niter_4", "corda"])
def test_adapter_whose_base_cannot_be_reproduced_is_rejected(tmp_path, init):
    save_module(add_lora(load_saved_base(tmp_path)), tmp_path / "tuned")
    edit_json(tmp_path / "tuned/adapter_config.json", init_lora_weights=init)
    with pytest.raises(LearnscopeError, match="changed the base weights"):
        load_model(tmp_path / "tuned")


def test_classifier_lora_saves_a_pooler_that_its_base_lacks(tmp_path):
    rows = [{"text": text, "label": "a"} for text in ROWS]
    base = tiny.save_model(tmp_path / "base", "bert")
    run = finetune(base, rows, tmp_path / "tuned", labels=["a", "b"], lora_rank=2, lr=1e-2)
    assert_same_logits(run.path, run.model)


def test_lora_on_fused_experts_equals_autograd(tmp_path):
    base = save_module(build_module("qwen3_moe"), tmp_path / "base")
    tuned = finetune(base, ROWS, tmp_path / "tuned", lora_rank=2, lr=1e-2).path
    index = build_index(tuned, ROWS, tmp_path / "index", projection_dim=8)
    layers = index.sketcher.capture.layers
    assert any(isinstance(layer, AutogradAdapter) and "experts" in layer.name for layer in layers)
    assert not index.summary.uncovered
    expected = tiny.compute_plain_sketches(index.sketcher, tiny.encode(index.model, ROWS))
    tiny.assert_close(index.sketches(), expected, 2e-3)
    match = index.search(ROWS[2], explain=True).queries[0].matches[0]
    assert match.row == 2
    assert sum(match.explanation.token_scores) == pytest.approx(match.score, rel=1e-2)


@pytest.fixture
def forbid_hub_kernels(monkeypatch):
    def reject_request(*args, **kwargs):
        pytest.fail("A Hub kernel was requested.")

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", reject_request)


@pytest.mark.usefixtures("forbid_hub_kernels")
@pytest.mark.parametrize(
    "edit",
    [
        {"attn_implementation": "kernels-community/flash-attn2"},
        {"_attn_implementation": "kernels-community/flash-attn2"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_kernels_named_in_a_config_are_not_fetched(tmp_path, edit):
    base = load_saved_base(tmp_path, "qwen3_moe")
    edit_json(tmp_path / "base/config.json", **edit)
    assert_same_logits(tmp_path / "base", base)


@pytest.mark.usefixtures("forbid_hub_kernels")
def test_fp8_checkpoint_is_dequantized_with_its_scales(tmp_path):
    base = load_saved_base(tmp_path, intermediate_size=48)
    tensors = load_file(tmp_path / "base/model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([size // 8 for size in tensors[name].shape], 0.25)
        base.get_parameter(name).data = tensors[name].float() / 4
    save_file(tensors, tmp_path / "base/model.safetensors")
    quantization = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    edit_json(tmp_path / "base/config.json", quantization_config=quantization)
    assert_same_logits(tmp_path / "base", base)
    assert build_index(tmp_path / "base", ROWS, tmp_path / "index").summary.layers == 14
    with pytest.raises(LearnscopeError, match="float8"):
        load_model(base.to(torch.float8_e4m3fn))
    edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "eetq"})
    with pytest.raises(LearnscopeError, match="kernels from the Hub"):
        load_model(tmp_path / "base")


@pytest.mark.usefixtures("forbid_hub_kernels")
def test_mxfp4_checkpoint_is_dequantized(tmp_path):
    base = load_saved_base(tmp_path, "gpt_oss", hidden_size=32, intermediate_size=32)
    tensors = load_file(tmp_path / "base/model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        expert_count, _, output_count = tensors.pop(name).shape
        shape = expert_count, output_count, 1
        tensors[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)  # each is 1.0
        tensors[f"{name}_scales"] = torch.full(shape, 127 - 4, dtype=torch.uint8)
        base.get_parameter(name).data.fill_(2**-4)
    save_file(tensors, tmp_path / "base/model.safetensors")
    edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same_logits(tmp_path / "base", base)
