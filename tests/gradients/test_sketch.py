import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tiny
from learnscope import LearnscopeError, build_index, load_model
from learnscope.gradients.capture import GradientCapture
from learnscope.gradients.projection import draw_projections, draw_random_signs
from learnscope.gradients.selection import find_layers
from learnscope.gradients.sketch import Sketcher
from learnscope.gradients.verification import report_uncovered, verify_layers


def build_sketcher(module, family=None, seed=0, dim=8):
    model = load_model(module, tokenizer=family and tiny.build_family_tokenizer(family))
    layers = find_layers(model)
    capture = GradientCapture(model, layers, model.build_batcher())
    return Sketcher(capture, draw_projections(layers, dim, seed))


def compute_sketches(sketcher, records):
    examples = tiny.encode(sketcher.capture.model, records)
    capture = verify_layers(sketcher.capture.model, sketcher.capture.layers, examples)
    assert capture.layers == sketcher.capture.layers
    with capture.open_session() as session:
        return Sketcher(capture, sketcher.projections).sketch(session, examples).values


def assert_matches_autograd(sketcher, records):
    examples = tiny.encode(sketcher.capture.model, records)
    tiny.assert_close(
        compute_sketches(sketcher, records), tiny.compute_plain_sketches(sketcher, examples)
    )


ROWS = [*tiny.generate_sentences(4), " cat" * 100, {"prompt": "the sky is", "completion": " blue"}]


@pytest.mark.parametrize("family", [*tiny.CAUSAL, "bert", "roberta"])
def test_language_model_sketches_equal_autograd(family):
    sketcher = build_sketcher(tiny.build_module(family), family)
    assert_matches_autograd(sketcher, ROWS)
    model, layers = sketcher.capture.model, sketcher.capture.layers
    assert verify_layers(model, layers, tiny.encode(model, ROWS)).batcher.max_rows is None


@pytest.mark.parametrize(("family", "pad_token_id"), [("bert", 1), ("gpt2", 1), ("gpt2", None)])
def test_classifier_sketches_equal_autograd(family, pad_token_id):
    module = tiny.build_module(family, head="classifier", pad_token_id=pad_token_id)
    rows = [{"text": text, "text_pair": "a dog", "label": 1} for text in ROWS[:5]]
    assert_matches_autograd(build_sketcher(module, family), rows)


def test_adapter_sketches_cover_only_adapter_layers():
    module = get_peft_model(tiny.build_module("llama"), LoraConfig(r=2, init_lora_weights=False))
    sketcher = build_sketcher(module, "llama")
    assert all("lora_" in layer.name for layer in sketcher.capture.layers)
    assert_matches_autograd(sketcher, ROWS)


def test_convolution_sketches_equal_autograd():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(2, 12, 3, stride=2, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(12),
        nn.ReLU(inplace=True),
        nn.Conv2d(12, 18, 2, groups=3, dilation=2, bias=False),
        nn.Flatten(2),
        nn.Conv1d(18, 10, 3, padding="same"),
        nn.Flatten(),
        nn.Linear(40, 3),
    )
    assert_matches_autograd(build_sketcher(network.eval()), tiny.generate_points(5, (2, 8, 8)))


class IrregularNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.repeated, self.tied = nn.Linear(20, 20), nn.Linear(20, 20)
        self.tied.weight, self.tied.bias = self.repeated.weight, self.repeated.bias
        self.unused, self.last = nn.Linear(20, 20), nn.Linear(20, 3, bias=False)

    def forward(self, inputs):
        return self.last(self.tied(self.repeated(self.repeated(input=inputs).tanh()).tanh()))


def test_repeated_tied_and_unused_layers_equal_autograd():
    sketcher = build_sketcher(IrregularNetwork())
    assert [layer.name for layer in sketcher.capture.layers] == ["repeated", "unused", "last"]
    assert not report_uncovered(sketcher.capture.model, sketcher.capture.layers)
    assert_matches_autograd(sketcher, tiny.generate_points(5))


class SequenceFirstNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.last = nn.Linear(10, 10), nn.Linear(10, 3)

    def forward(self, inputs):
        return self.last(self.mix(inputs.transpose(0, 1)).tanh().mean(0))


@pytest.mark.parametrize("sequence_length", [3, 4])
def test_sequence_first_model_equals_autograd(sequence_length):
    assert_matches_autograd(
        build_sketcher(SequenceFirstNetwork()), tiny.generate_points(3, (sequence_length, 10))
    )


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_sketch_is_independent_of_padding(family):
    sketcher = build_sketcher(tiny.build_module(family), family)
    batched = compute_sketches(sketcher, ["the cat sat on", " dog" * 40])
    tiny.assert_close(batched[0], compute_sketches(sketcher, ["the cat sat on"])[0])


def test_projections_depend_only_on_the_seed():
    first, repeated, reseeded = (
        compute_sketches(build_sketcher(tiny.build_mlp(), seed=seed), tiny.generate_points(2))
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, repeated)
    assert not torch.allclose(first, reseeded)
    # The first byte of SHAKE-128 of the empty string is 0x7f, on any device and in any version.
    assert draw_random_signs("", 1, 8).tolist() == [[-1, 1, 1, 1, 1, 1, 1, 1]]


def test_find_layers_applies_include_and_exclude_patterns():
    model = load_model(tiny.build_module(), tokenizer=tiny.build_tokenizer())
    names = [layer.name for layer in find_layers(model, ["h.1.*"], ["attn"])]
    assert names == ["transformer.h.1.mlp.c_fc", "transformer.h.1.mlp.c_proj"]
    with pytest.raises(LearnscopeError, match="No module matches 'ffn'"):
        find_layers(model, ["ffn"])


def test_pythia_sketches_are_independent_of_batching_despite_large_attention_logits():
    sketcher = build_sketcher(load_model("EleutherAI/pythia-14m"))
    examples = tiny.encode(sketcher.capture.model, tiny.generate_sentences(20))
    with sketcher.capture.open_session() as session:
        batched = sketcher.sketch(session, examples).values
        unbatched = torch.cat([sketcher.sketch(session, [e]).values for e in examples])
    assert F.cosine_similarity(batched.flatten(1), unbatched.flatten(1)).min() > 0.999


@pytest.mark.parametrize(
    "name",
    ["EleutherAI/pythia-14m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def test_pretrained_models_equal_autograd_at_auto_precision(tmp_path, get_external_data_path, name):
    lines = get_external_data_path("wikitext2/paragraphs.jsonl").read_text().splitlines()
    # Fewer rows would skip the precision check, and always use fp32.
    rows = [json.loads(line)["text"][:50] for line in lines[:40]]
    index = build_index(name, rows, tmp_path, projection_dim=16)
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel's fp32 gradients are wrong on Pythia
        expected = tiny.compute_plain_sketches(index.sketcher, tiny.encode(index.model, rows[1:3]))
    cosines = F.cosine_similarity(index.sketches()[1:3].flatten(1), expected.flatten(1))
    assert cosines.min() > 0.998
    assert index.search(rows[7], top=1).queries[0].matches[0].row == 7
