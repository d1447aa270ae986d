"""Invariants that hold for every objective, layer adapter and weight dtype."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tiny
from contracts.cases import CASES
from learnscope import build_index, finetune, measure_drift, score_rows
from learnscope.gradients.layers.base import LAYER_ADAPTERS
from learnscope.gradients.selection import find_layers
from learnscope.objectives.base import OBJECTIVES
from learnscope.objectives.encoding import RowEncoder
from learnscope.settings.base import ReadSettings
from learnscope.settings.train import FinetuneSettings
from learnscope.train.spec import TrainingSpec


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]()


def compute_dot_products(case, rows=None, **options):
    rows = case.rows if rows is None else rows
    return score_rows(
        case.model, rows, case.rows[:2], method="dot", **case.options, **options
    ).values


def compute_autograd_gradients(case):
    """Return `[rows, weights]` from the case's plain loss on an fp32 copy of the module."""
    model = case.model.with_module(copy.deepcopy(case.model.module).float().requires_grad_())
    layers, gradients = find_layers(model), []
    encoder = RowEncoder(model, ReadSettings.parse(case.options), case.options.get("reference"))
    for example in encoder.encode(case.rows):
        loss = case.compute_plain_loss(model, example)
        gradients.append(
            torch.cat([tiny.compute_plain_gradient(x, loss).flatten() for x in layers])
        )
    return torch.stack(gradients)


def test_cases_cover_every_objective_and_layer_adapter():
    cases = [build_case() for build_case in CASES.values()]
    assert {case.options.get("objective", "sft") for case in cases} == set(OBJECTIVES)
    assert {type(layer) for case in cases for layer in find_layers(case.model)} == set(
        LAYER_ADAPTERS
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradient_equals_autograd(case, dtype):
    case.model.module.to(dtype)
    gradients = compute_autograd_gradients(case)
    tiny.assert_close(compute_dot_products(case), gradients[:2] @ gradients.T, 2e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_keeps_the_gradient_direction(case, precision, tmp_path):
    exact, approximate = (
        build_index(case.model, case.rows, tmp_path / name, precision=name, **case.options)
        for name in ("fp32", precision)
    )
    sketches = exact.sketches().flatten(1), approximate.sketches().flatten(1)
    assert not torch.equal(*sketches) and F.cosine_similarity(*sketches).median() > 0.99
    tiny.assert_close(
        compute_dot_products(case, precision=precision), compute_dot_products(case), 0.1
    )


def test_batching_and_order_change_nothing(case):
    expected = compute_dot_products(case)
    tiny.assert_close(compute_dot_products(case, batch_tokens=1), expected)
    tiny.assert_close(compute_dot_products(case, case.rows[::-1])[:, ::-1].copy(), expected)


def test_weight_zero_equals_removal(case):
    settings = FinetuneSettings.parse(case.options | {"batch_size": 64, "precision": "fp32"})
    live = {"tokenizer": case.model.tokenizer, "task": case.model.task}

    def compute_summed_gradient(rows, weights):
        spec = TrainingSpec.from_settings(case.model, rows, settings, row_weights=weights, **live)
        trainer = spec.build_trainer(spec.initial_model)
        with trainer.open_session(spec.precision) as session:
            gradients = trainer.compute_gradients(session, 0)[1]
        target_count = sum(example.target_count for example in spec.usable_examples)
        return torch.cat([gradient.flatten() for gradient in gradients]) * target_count

    weighted = compute_summed_gradient(case.rows, np.arange(len(case.rows)) != len(case.rows) - 1)
    tiny.assert_close(weighted, compute_summed_gradient(case.rows[:-1], None))


def test_weight_column_scales_scores(case):
    if case.model.kind == "custom":
        pytest.skip("rows of tensors have no columns")
    weights = [1, 2, 0, -0.5, 1]
    rows = [{"text": row} if isinstance(row, str) else row for row in case.rows]
    rows = [row | {"w": weight} for row, weight in zip(rows, weights, strict=True)]
    expected = compute_dot_products(case) * weights
    tiny.assert_close(compute_dot_products(case, rows, weight_column="w"), expected)


def test_callers_module_is_unchanged(case, tmp_path):
    case.model.module.to(torch.bfloat16).train()
    next(case.model.module.parameters()).requires_grad_(False)
    state = tiny.snapshot_module(case.model.module)
    index = build_index(case.model, case.rows, tmp_path / "index", projection_dim=4, **case.options)
    index.search(case.rows[:1], top=1, explain=True)
    score_rows(case.model, case.rows, case.rows[:1], method="ekfac-cg", steps=1, **case.options)
    finetune(case.model, case.rows, tmp_path / "run", epochs=1, **case.options)
    measure_drift(case.model, case.model, case.rows, fisher_rows=1, **case.options)
    assert tiny.snapshot_module(case.model.module) == state


def test_callers_module_is_unchanged_after_an_exception(case):
    def fail_in_backward(module, inputs, output):
        if torch.is_tensor(output) and output.requires_grad:
            output.register_hook(lambda gradient: 1 / 0)

    for module in case.model.module.modules():
        if not list(module.children()) and module is not case.model.get_output_layer():
            module.register_forward_hook(fail_in_backward)
    state = tiny.snapshot_module(case.model.module)
    with pytest.raises(ZeroDivisionError):
        compute_dot_products(case)
    assert tiny.snapshot_module(case.model.module) == state
