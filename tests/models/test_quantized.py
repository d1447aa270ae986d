"""Models with quantized weights.

The layer is a stand-in, because importing bitsandbytes downloads a kernel from the Hub on CPUs
with AVX-512 BF16.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tiny
from learnscope import LearnscopeError, build_index, finetune, load_model, measure_drift, run_audit
from learnscope.models.adapters import clone_merged, has_quantized_weights

ROWS = tiny.generate_sentences(16)


class Int8Linear(nn.Linear):
    """Stores int8 weights. peft dequantizes it through HQQ's interface, `W_q` and `dequantize`."""

    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.register_buffer("scales", layer.weight.detach().abs().amax(1, keepdim=True) / 127)
        codes = (layer.weight / self.scales).round().to(torch.int8)
        self.weight, self.bias = nn.Parameter(codes, requires_grad=False), layer.bias

    @property
    def W_q(self):
        return self.weight

    def dequantize(self):
        return self.weight * self.scales

    def forward(self, inputs):
        return F.linear(inputs, self.dequantize(), self.bias)


@pytest.fixture
def base():
    module = tiny.build_module("llama", attention_bias=True)
    for name, layer in list(module.model.named_modules()):
        if isinstance(layer, nn.Linear):
            module.model.set_submodule(name, Int8Linear(layer).eval())
    return load_model(module, tokenizer=tiny.build_tokenizer())


def test_clone_merged_dequantizes_without_changing_the_logits(base):
    dense, ids = clone_merged(base.module), torch.tensor([[7, 300, 9, 280]])
    assert has_quantized_weights(base.module) and not has_quantized_weights(dense)
    assert torch.equal(dense(input_ids=ids).logits, base.module(input_ids=ids).logits)


def test_build_index_rejects_a_quantized_model_without_an_adapter(base, tmp_path):
    with pytest.raises(LearnscopeError, match="not quantized"):
        build_index(base, ROWS, tmp_path)


def test_adapter_of_a_quantized_base_supports_index_drift_and_audit(base, tmp_path):
    state = tiny.snapshot_module(base.module)
    options = {"lora_rank": 2, "lr": 3e-2, "epochs": 12, "precision": "fp32"}
    run = finetune(base, ROWS, tmp_path / "tuned", **options)
    tuned = load_model(run.model, tokenizer=base.tokenizer)
    assert has_quantized_weights(tuned.module)
    with pytest.raises(LearnscopeError, match="cannot be merged"):
        clone_merged(tuned.module)

    index = build_index(tuned, ROWS, tmp_path / "index", precision="fp32")
    names = [layer.name for layer in index.sketcher.capture.layers]
    assert len(names) == 28 and all("lora_" in name for name in names)
    expected = tiny.compute_plain_sketches(index.sketcher, tiny.encode(tuned, ROWS))
    tiny.assert_close(index.sketches(), expected, 1e-3)

    drift = measure_drift(base, tuned, ROWS)
    assert drift.data.loss_change < 0 < drift.data.forward_kl and drift.weights is None
    keep = ["ZEBRA QUILT JUMPS", "WAX JUG VEXED", "QUICK ZEPHYRS BLOW", "1234567890"]
    assert run_audit(base, tuned, ROWS, keep, out=tmp_path / "audit").regressions
    assert tiny.snapshot_module(base.module) == state
