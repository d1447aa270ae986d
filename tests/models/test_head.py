"""The chunked head and the matrix product equal torch's dense computations."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tiny
from learnscope import load_model
from learnscope.models.kernels import linear
from learnscope.models.lm_head import ChunkedLMHead
from learnscope.objectives.base import evaluate_row_losses

VOCABULARY_SIZE = 5000


def build_inputs(token_count=1100, scale=1.0, bias=True):
    torch.manual_seed(0)
    layer, hidden = nn.Linear(24, VOCABULARY_SIZE, bias=bias), torch.randn(token_count, 24) * scale
    return layer, hidden.requires_grad_(), torch.randint(VOCABULARY_SIZE, (token_count,))


def assert_equals_cross_entropy(layer, hidden, targets, cotangents):
    """Compare the losses, and the gradients under each of `cotangents` from one forward pass."""
    actual = ChunkedLMHead(layer, torch.float32).compute_losses(hidden, targets)
    expected = F.cross_entropy(layer(hidden), targets, reduction="none")
    tiny.assert_close(actual, expected)
    inputs = [tensor for tensor in (hidden, *layer.parameters()) if tensor.requires_grad]
    for cotangent in cotangents:
        gradients = (torch.autograd.grad(x, inputs, cotangent, True) for x in (actual, expected))
        for actual_gradient, expected_gradient in zip(*gradients, strict=True):
            tiny.assert_close(actual_gradient, expected_gradient, 5e-4)


@pytest.mark.parametrize(("scale", "bias"), [(1, True), (1, False), (300, True)])
def test_head_equals_cross_entropy_over_several_chunks(scale, bias):
    layer, hidden, targets = build_inputs(2100, scale, bias)
    head = ChunkedLMHead(layer, torch.float32)
    assert len(hidden) > 2 * head.chunk_size and layer.out_features > 2 * head.block_size
    mixed_signs = torch.randn(len(hidden)) * (torch.rand(len(hidden)) > 0.2)
    assert_equals_cross_entropy(layer, hidden, targets, [mixed_signs, -torch.rand(len(hidden))])


@pytest.mark.parametrize("token_count", [1, 1024, 1025])
def test_head_equals_cross_entropy_at_chunk_boundaries(token_count):
    layer, hidden, targets = build_inputs(token_count)
    targets[::2] = VOCABULARY_SIZE - 1  # a repeated target, in the partial last block
    assert_equals_cross_entropy(layer, hidden, targets, [torch.randn(token_count)])


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
def test_head_differentiates_each_input_when_the_others_are_frozen(trained):
    layer, hidden, targets = build_inputs()
    for name, tensor in (("hidden", hidden), *layer.named_parameters()):
        tensor.requires_grad_(name == trained)
    assert_equals_cross_entropy(layer, hidden, targets, [torch.randn(len(hidden))])


def test_bf16_head_preserves_small_gradients_under_a_large_common_offset():
    layer, _, targets = build_inputs(bias=False)
    hidden = (F.normalize(layer.weight[targets].detach()) * 80).requires_grad_()
    layer.requires_grad_(False).weight += 5
    losses = ChunkedLMHead(layer, torch.bfloat16).compute_losses(hidden, targets)
    exact = F.cross_entropy(hidden.double() @ layer.weight.double().T, targets, reduction="sum")
    actual, expected = (torch.autograd.grad(loss, hidden)[0] for loss in (losses.sum(), exact))
    assert losses.median() < 1e-4
    assert F.cosine_similarity(actual.double(), expected.double(), eps=1e-200).mean() > 0.999


@pytest.mark.parametrize("family", [*tiny.CAUSAL, "bert", "roberta", "distilbert"])
def test_row_losses_equal_the_loss_of_the_modules_logits(family):
    model = load_model(tiny.build_module(family), tokenizer=tiny.build_family_tokenizer(family))
    assert (model.linear_head is None) == (family in ("gemma2", "cohere", "granite"))
    examples = tiny.encode(model, [*tiny.generate_sentences(3), " cat" * 150])
    expected = [tiny.compute_plain_loss(model, example).item() for example in examples]
    tiny.assert_close(evaluate_row_losses(model, examples), expected)


def test_linear_equals_torch_to_second_order():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 100, 200), (150, 200), 150)]

    def compute_derivatives(function):
        loss = function(*inputs).relu_().square().sum()
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        return [*gradients, *torch.autograd.grad(sum(g.square().sum() for g in gradients), inputs)]

    for actual, expected in zip(*map(compute_derivatives, (linear, F.linear)), strict=True):
        tiny.assert_close(actual, expected)
