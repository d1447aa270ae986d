"""A layer's gradient equals autograd's, or the layer is reported as not covered."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiny
from learnscope import build_index, load_model, open_index, score_rows
from learnscope.gradients.layers.autograd import AutogradAdapter


class FunctionalNetwork(nn.Module):
    """Reads `hidden.weight` without calling the module."""

    def __init__(self, width):
        super().__init__()
        self.first, self.hidden = nn.Linear(20, 30), nn.Linear(30, width)
        self.last = nn.Linear(width, 3)

    def forward(self, inputs):
        hidden = F.linear(self.first(inputs).tanh(), self.hidden.weight, self.hidden.bias)
        return self.last(hidden.tanh())


def assert_index_equals_autograd(index, rows, tolerance=2e-3):
    index.sketch(rows[:1])
    expected = tiny.compute_plain_sketches(index.sketcher, tiny.encode(index.model, rows))
    tiny.assert_close(index.sketches(), expected, tolerance)


def test_large_functional_layer_falls_back_to_autograd(tmp_path):
    torch.manual_seed(0)
    network, rows = FunctionalNetwork(30), tiny.generate_points(9)
    state = tiny.snapshot_module(network)
    assert not build_index(network, rows, tmp_path).summary.uncovered
    assert tiny.snapshot_module(network) == state
    assert_index_equals_autograd(open_index(tmp_path, network), rows)
    hooked = nn.Sequential(network.first, nn.Tanh(), network.hidden, nn.Tanh(), network.last)
    for options in ({"method": "cosine"}, {"method": "ekfac-cg", "steps": 40, "damping": 1.0}):
        actual, expected = (score_rows(m, rows, rows[:2], **options) for m in (network, hooked))
        tiny.assert_close(actual.values, expected.values, 2e-2)


def test_small_functional_layer_is_reported_unless_it_is_selected(tmp_path):
    network, rows = FunctionalNetwork(1), tiny.generate_points(5)
    index = build_index(network, rows, tmp_path / "all")
    assert index.summary.uncovered == ["hidden.weight", "hidden.bias"]
    assert_index_equals_autograd(index, rows)
    assert_index_equals_autograd(build_index(network, rows, tmp_path / "one", modules="hid"), rows)


def test_transposed_convolutions_equal_autograd(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.ConvTranspose2d(2, 12, 3, stride=2, padding=1, output_padding=1),
        nn.Tanh(),
        nn.ConvTranspose2d(12, 9, 2, groups=3, dilation=2, bias=False),
        nn.Flatten(),
        nn.Linear(9 * 8 * 8, 3),
    )
    rows = tiny.generate_points(4, (2, 3, 3))
    index = build_index(network, rows, tmp_path, projection_dim=4)
    assert_index_equals_autograd(index, rows)
    assert not index.summary.uncovered
    assert not any(isinstance(layer, AutogradAdapter) for layer in index.sketcher.capture.layers)


def test_weight_norm_is_covered_and_lstm_is_reported(tmp_path):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.utils.parametrizations.weight_norm(nn.Linear(10, 10))
            self.lstm, self.last = nn.LSTM(10, 6, batch_first=True), nn.Linear(6, 3)

        def forward(self, inputs):
            return self.last(self.lstm(self.first(inputs))[0][:, -1])

    index = build_index(Network(), tiny.generate_points(4, (5, 10)), tmp_path)
    assert index.sketches().any(dim=2).all() and index.summary.layers == 2
    assert all(name.startswith("lstm") for name in index.summary.uncovered)


def test_model_compiled_in_place_equals_eager(tmp_path):
    network, rows = tiny.build_mlp(), tiny.generate_points(5)
    expected = build_index(network, rows, tmp_path / "eager").sketches()
    network.compile(backend="eager")
    for count in (1, 3, 5):
        network(torch.zeros(count, 20))
    assert torch.equal(build_index(network, rows, tmp_path / "compiled").sketches(), expected)


def test_trainers_autocast_wrapper_is_bypassed(tmp_path):
    module, rows = tiny.build_module("llama"), tiny.generate_sentences(3)
    tokenizer = tiny.build_tokenizer()
    expected = build_index(module, rows, tmp_path / "a", tokenizer=tokenizer).sketches()
    module.forward = wrapper = torch.autocast("cpu", torch.bfloat16)(module.forward)
    index = build_index(module, rows, tmp_path / "b", tokenizer=tokenizer)
    assert torch.equal(index.sketches(), expected) and module.forward is wrapper


def test_ekfac_covers_a_saved_head_with_a_large_vocabulary():
    config = LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False)
    module = get_peft_model(tiny.build_module("llama", vocab_size=40000), config)
    rows = tiny.generate_sentences(4)
    scores = score_rows(module, rows, rows, tokenizer=tiny.build_tokenizer())
    assert not scores.uncovered and scores.values.argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("uses_task", [False, True])
def test_fused_attention_equals_float64_on_pythias_large_logits(tmp_path, uses_task):
    class NextToken:
        def logits(self, model, batch):
            return model(input_ids=batch[:, :-1]).logits

        def loss(self, logits, batch):
            return F.cross_entropy(logits.mT, batch[:, 1:], reduction="none").sum(1)

    model = load_model("EleutherAI/pythia-14m")
    text = " ".join(tiny.generate_sentences(30 if uses_task else 220))
    token_ids, ids = torch.tensor(model.tokenizer(text).input_ids).unique(return_inverse=True)
    # Only the attention is tested, so the vocabulary is reduced to the tokens of `text`.
    module = model.module
    for layer in (module.get_input_embeddings(), module.get_output_embeddings()):
        layer.weight.data[: len(token_ids)] = layer.weight.data[token_ids]
    module.resize_token_embeddings(len(token_ids))
    source = {"model": module, "data": [{"input_ids": ids.tolist()}]}
    if uses_task:
        source = {"model": module, "data": [ids], "task": NextToken()}
    index = build_index(**source, out=tmp_path, modules="layers", batch_tokens=8192)
    index.sketch(source["data"])
    exact = copy.deepcopy(module).double()
    with sdpa_kernel(SDPBackend.MATH):
        NextToken().loss(NextToken().logits(exact, ids[None]), ids[None]).backward()
    expected, sketcher = [], index.sketcher
    for layer, projection in zip(sketcher.capture.layers, sketcher.projections, strict=True):
        gradients = (exact.get_parameter(name).grad.float() for name in layer.parameter_names)
        matrix = layer.join_parameters(*gradients)
        expected.append(projection.outputs @ matrix @ projection.inputs.T)
    assert len(expected) == 24
    cosine = F.cosine_similarity(index.sketches().flatten(), torch.stack(expected).flatten(), dim=0)
    assert cosine > 0.999
