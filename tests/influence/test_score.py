"""Exact scores against dense linear algebra, leave-one-out and finite differences."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import tiny
from learnscope import LearnscopeError, build_index, finetune, load_model, score_rows
from learnscope.gradients.conjugate import compute_hvp
from learnscope.gradients.ekfac import fit_ekfac
from learnscope.gradients.exact import ExactGradients
from learnscope.gradients.selection import find_layers
from learnscope.gradients.verification import verify_layers
from learnscope.models.lm_head import ChunkedLMHead
from learnscope.objectives.base import evaluate_row_losses
from learnscope.train.spec import TrainingSpec


class SharedLayerModel(nn.Module):
    """A grouped convolution, a layer called twice, and one never called."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv1d(2, 4, 3, groups=2)
        self.twice, self.unused, self.last = nn.Linear(8, 8), nn.Linear(2, 2), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.twice(self.twice(self.conv(x).flatten(1)).tanh()).relu_())


def build_inputs(name):
    """Return a model, rows and queries. Some text rows are longer than the context."""
    if name in ("mlp", "shared"):
        module, shape = (tiny.build_mlp(), (20,)) if name == "mlp" else (SharedLayerModel(), (2, 4))
        rows, queries = tiny.generate_points(30, shape), tiny.generate_points(3, shape, seed=1)
        return load_model(module), rows, queries
    family, _, head = name.partition("-")
    module = tiny.build_module(family, head=head or None, max_position_embeddings=16)
    texts = tiny.generate_sentences(9, max_words=22)
    rows = [{"text": text} | ({"label": i % 2} if head else {}) for i, text in enumerate(texts)]
    return load_model(module, tokenizer=tiny.build_family_tokenizer(family)), rows[:7], rows[7:]


def compute_dense_gradients(model, records):
    """Return each layer's `[rows, outputs, inputs]` gradients, computed by autograd."""
    layers = find_layers(model)
    losses = [tiny.compute_plain_loss(model, example) for example in tiny.encode(model, records)]
    return [
        torch.stack([tiny.compute_plain_gradient(layer, loss) for loss in losses])
        for layer in layers
    ]


def flatten_layers(matrices):
    return torch.cat([matrix.flatten(1) for matrix in matrices], dim=1).double()


def compute_dense_curvature(model, records):
    """Return the Gauss-Newton matrix of a classifier, from the gradient of each logit."""
    layers, total = find_layers(model), 0
    for inputs, _ in records:
        logits = model.module(inputs[None])[0]
        jacobian = flatten_layers(
            [torch.stack([tiny.compute_plain_gradient(x, z) for z in logits]) for x in layers]
        )
        p = logits.detach().softmax(0).double()
        total = total + jacobian.T @ (p.diag() - p.outer(p)) @ jacobian
    return total


def build_exact_gradients(model, records):
    examples = tiny.encode(model, records)
    return ExactGradients(verify_layers(model, find_layers(model), examples)), examples


MODEL_NAMES = ["mlp", "shared", "gpt2", "llama", "gemma2", "bert", "bert-classifier"]


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_dot_and_cosine_equal_autograd(name):
    model, rows, queries = build_inputs(name)
    before = tiny.snapshot_module(model.module)
    actual = {m: score_rows(model, rows, queries, method=m).values for m in ("dot", "cosine")}
    assert tiny.snapshot_module(model.module) == before
    rows, queries = (
        flatten_layers(compute_dense_gradients(model, rows)),
        flatten_layers(compute_dense_gradients(model, queries)),
    )
    tiny.assert_close(actual["dot"], queries @ rows.T)
    tiny.assert_close(actual["cosine"], F.normalize(queries) @ F.normalize(rows).T)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_ekfac_equals_dense_solve_with_same_factors(name):
    model, rows, queries = build_inputs(name)
    factors = fit_ekfac(*build_exact_gradients(model, rows), max_tokens=10**6, seed=0)
    expected = 0
    sides = compute_dense_gradients(model, rows), compute_dense_gradients(model, queries)
    layers = zip(*vars(factors).values(), factors.compute_ridges(0.1), *sides, strict=True)
    for left, right, variances, ridge, row_gradients, query_gradients in layers:
        if variances.any():
            basis = torch.kron(left, right).double()
            damped = (variances + ridge).flatten().double()
            expected = (
                expected
                + flatten_layers([query_gradients])
                @ basis.T
                / damped
                @ basis
                @ flatten_layers([row_gradients]).T
            )
    tiny.assert_close(score_rows(model, rows, queries).values, expected, 1e-3)


def test_ekfac_factors_converge_to_dense_fisher():
    model, rows, _ = build_inputs("mlp")
    copies = 600  # labels are sampled independently for each copy
    factors = fit_ekfac(*build_exact_gradients(model, rows * copies), max_tokens=10**9, seed=0)
    curvature = compute_dense_curvature(model, rows)[: 24 * 21, : 24 * 21]
    basis = torch.kron(factors.output_bases[0], factors.input_bases[0]).double()
    tiny.assert_close(
        factors.variances[0].flatten() / copies, (basis @ curvature @ basis.T).diag(), 0.04
    )
    inputs = F.pad(torch.stack([row[0] for row in rows]), (0, 1), value=1.0)
    moment = factors.input_bases[0] @ inputs.T @ inputs @ factors.input_bases[0].T
    tiny.assert_close(moment, moment.diag().diag(), 1e-3)
    outputs = curvature.view(24, 21, 24, 21)[:, -1, :, -1].float()  # the bias's block
    moment = factors.output_bases[0] @ outputs @ factors.output_bases[0].T
    tiny.assert_close(moment, moment.diag().diag(), 0.04)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_sampled_language_model_fisher_equals_exact_curvature(family):
    model, rows, _ = build_inputs(family)
    gradients, examples = build_exact_gradients(model, rows[:2] * 300)
    factors = fit_ekfac(gradients, examples, max_tokens=10**9, seed=0)
    directions = gradients.create_zeros(1)
    directions[0][0] = factors.output_bases[0][-1].outer(factors.input_bases[0][-1])
    hvp = compute_hvp(gradients.capture, examples[:2], directions)
    expected = float((hvp[0] * directions[0]).sum())
    assert float(factors.variances[0][-1, -1]) / 300 == pytest.approx(expected, rel=0.2)


def test_lm_head_samples_match_softmax():
    torch.manual_seed(0)
    layer, hidden, uniform_samples = nn.Linear(8, 5000), 3 * torch.randn(300, 8), torch.rand(300, 2)
    expected = torch.searchsorted(
        layer(hidden).double().softmax(1).cumsum(1), uniform_samples.double()
    )
    assert (
        ChunkedLMHead(layer, torch.float32).sample_tokens(hidden, uniform_samples) == expected
    ).float().mean() > 0.98


@pytest.mark.parametrize("name", ["mlp", "shared"])
def test_conjugate_gradients_reach_dense_solution(name):
    model, rows, queries = build_inputs(name)
    factors = fit_ekfac(*build_exact_gradients(model, rows), max_tokens=10**6, seed=0)
    ridge = torch.tensor(
        np.repeat(factors.compute_ridges(0.1), [v.numel() for v in factors.variances])
    )
    inverse = torch.linalg.pinv(compute_dense_curvature(model, rows) + ridge.diag(), hermitian=True)
    expected = (
        flatten_layers(compute_dense_gradients(model, queries))
        @ inverse
        @ flatten_layers(compute_dense_gradients(model, rows)).T
    )
    actual = score_rows(model, rows, queries, method="ekfac-cg", steps=300, damping=0.1).values
    tiny.assert_close(actual, expected, 2e-3)


class SquaredError:
    def logits(self, model, batch):
        return model(batch[0])

    def loss(self, logits, batch):
        return (logits[:, 0] - batch[1]) ** 2


@pytest.mark.parametrize("regression", [False, True])
def test_influence_equals_leave_one_out_on_convex_model(regression):
    torch.manual_seed(0)
    x = torch.randn(404, 4, dtype=torch.float64)
    y = x[:, 0] + torch.randn(404) if regression else (x[:, :3] + torch.randn(404, 3)).argmax(1)
    module = nn.Linear(4, 1 if regression else 3).double()

    def compute_losses(indices):
        if regression:
            return (module(x[indices])[:, 0] - y[indices]) ** 2
        return F.cross_entropy(module(x[indices]), y[indices], reduction="none")

    def retrain_model(excluded_row=None):
        indices = [row for row in range(400) if row != excluded_row]
        solver = torch.optim.LBFGS(
            module.parameters(), max_iter=60, tolerance_change=0, line_search_fn="strong_wolfe"
        )
        solver.step(
            lambda: (solver.zero_grad(), (s := compute_losses(indices).sum()).backward(), s)[2]
        )
        return compute_losses(slice(400, None)).detach()

    removed = torch.stack([retrain_model(row) for row in range(25)], dim=1)
    expected = (removed - retrain_model()[:, None]).flatten().numpy()
    rows, task = list(zip(x, y, strict=True)), SquaredError() if regression else None
    for method, min_correlation in (("ekfac-cg", 0.999), ("ekfac", 0.95)):
        scores = score_rows(module, rows[:400], rows[400:], task=task, method=method, damping=1e-4)
        actual = scores.values[:, :25].flatten()
        assert np.corrcoef(actual, expected)[0, 1] > min_correlation
        assert actual @ expected / (expected @ expected) == pytest.approx(1, abs=0.1)


def test_ekfac_rejects_loss_with_unknown_fisher():
    class Coupled(SquaredError):
        def loss(self, logits, batch):
            return logits.sum(1) ** 2

    with pytest.raises(LearnscopeError, match="trak"):
        score_rows(
            tiny.build_mlp(), tiny.generate_points(9), tiny.generate_points(1), task=Coupled()
        )


def test_scores_are_independent_of_batching_and_memory_budget():
    model, rows, queries = build_inputs("llama")
    small = score_rows(model, rows, queries, batch_tokens=1, memory=1e-9)
    tiny.assert_close(small.values, score_rows(model, rows, queries).values, 2e-3)


def test_unusable_rows_and_queries_preserve_indices():
    model, rows, queries = build_inputs("gpt2")
    actual = score_rows(model, [None, *rows], [queries[0], "", queries[1]], method="dot")
    assert not actual.values[:, 0].any() and not actual.values[1].any()
    assert actual.skipped[0].row == 0 and actual.best.queries[1].problem
    expected = score_rows(model, rows, queries, method="dot").values
    tiny.assert_close(actual.values[[0, 2], 1:], expected)


def test_score_rows_reuses_factors_and_recomputes_damaged_chunks(tmp_path):
    model, rows, queries = build_inputs("mlp")
    first = score_rows(model, rows, queries, out=tmp_path / "a").values
    (factors_path,) = (tmp_path / "a/fits").iterdir()
    fit_time = factors_path.stat().st_mtime_ns
    (chunk_path,) = (tmp_path / "a/parts").iterdir()
    chunk_path.write_bytes(chunk_path.read_bytes()[:-4] + b"\x00\x00\x80\x3f")
    assert (score_rows(model, rows, queries, out=tmp_path / "a").values == first).all()
    other = score_rows(model, rows, queries[:1], out=tmp_path / "b", factors=tmp_path / "a")
    tiny.assert_close(other.values, first[:1])
    assert {p: p.stat().st_mtime_ns for p in tmp_path.glob("*/fits/*")} == {factors_path: fit_time}
    with pytest.raises(LearnscopeError, match="no EK-FAC factors"):
        score_rows(tiny.build_mlp(1), rows, queries, factors=tmp_path / "a")
    with pytest.raises(LearnscopeError, match="different queries"):
        score_rows(model, rows, queries[:1], out=tmp_path / "a")
    with pytest.raises(LearnscopeError, match="--steps is for ekfac-cg"):
        score_rows(model, rows, queries, steps=3)


def test_tracin_sums_adam_steps_over_checkpoints(tmp_path):
    rows, queries = tiny.generate_points(32), tiny.generate_points(2, seed=1)
    settings = {"epochs": 2, "lr": 0.01, "schedule": "constant", "warmup": 0}
    run = finetune(tiny.build_mlp(), rows, tmp_path, **settings)
    expected = 0
    for steps, checkpoint in zip((2, 4), run.checkpoints, strict=True):
        module, moments = tiny.build_mlp(), load_file(checkpoint / "optimizer.safetensors")
        module.load_state_dict(load_file(checkpoint / "model.safetensors"))
        squares = [moments[f"exp_avg_sq/{name}"] for name in ("0.weight", "0.bias", "2.weight")]
        squares = flatten_layers(
            [torch.cat([squares[0], squares[1][:, None]], 1)[None], squares[2][None]]
        )
        step_sizes = 1 / ((squares / (1 - 0.999**steps)).sqrt() + 1e-8)
        query_gradients, row_gradients = (
            flatten_layers(compute_dense_gradients(load_model(module), x)) for x in (queries, rows)
        )
        expected = expected + 0.01 / 16 * query_gradients * step_sizes @ row_gradients.T
    tiny.assert_close(
        score_rows(run.model, rows, queries, method="tracin", run=tmp_path).values, expected
    )


def test_trak_approaches_unprojected_formula():
    rows, queries = tiny.generate_points(30), tiny.generate_points(3, seed=1)
    members = [tiny.build_mlp(0), tiny.build_mlp(1)]
    kernels, errors = [], []
    for model in map(load_model, members):
        error_probabilities = [
            1 - torch.stack([model.module(x).softmax(0)[y] for x, y in side]).detach()
            for side in (queries, rows)
        ]
        query_gradients, row_gradients = (
            flatten_layers(compute_dense_gradients(model, side)) / error[:, None]
            for side, error in zip((queries, rows), error_probabilities, strict=True)
        )
        ridge = 0.1 * row_gradients.square().sum() / 4096
        kernels.append(
            query_gradients
            @ row_gradients.T
            @ torch.linalg.inv(row_gradients @ row_gradients.T + ridge * torch.eye(30))
        )
        errors.append(error_probabilities[1])
    actual = score_rows(members[0], rows, queries, method="trak", checkpoints=members).values
    tiny.assert_close(actual, sum(kernels) * sum(errors) / 4, 0.08)


def build_smooth_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 12), nn.GELU(), nn.Dropout(0.1), nn.Linear(12, 3)).double()


@pytest.mark.parametrize("kind", ["mlp", "gpt2", "lora"])
def test_unrolled_equals_finite_differences(kind, tmp_path):
    settings = {"epochs": 2, "lr": 3e-3, "adam_eps": 1e-2, "batch_size": 4, "precision": "fp32"}
    if kind == "mlp":
        base, model_options = build_smooth_mlp(), {}
        rows, queries = tiny.generate_points(22), tiny.generate_points(2, seed=1)
        settings |= {"weight_decay": 0.5, "dropout": True, "max_grad_norm": 0.8}
    else:
        base, model_options = (
            tiny.build_module("gpt2").double(),
            {"tokenizer": tiny.build_tokenizer()},
        )
        rows, queries = [None, *tiny.generate_sentences(10)], tiny.generate_sentences(2, seed=1)
        replay_path = tiny.write_jsonl(
            tmp_path / "replay.jsonl", tiny.generate_sentences(4, seed=2)
        )
        settings |= (
            {"kl_penalty": 0.5, "replay": replay_path} if kind == "gpt2" else {"lora_rank": 2}
        )
    weights = np.linspace(0.5, 1.5, len(rows))
    run = finetune(base, rows, tmp_path / "run", row_weights=weights, **model_options, **settings)
    arguments = {"method": "unrolled", "run": run.path, "base": base, **model_options}
    actual = score_rows(run.model, rows, queries, **arguments).values
    spec = TrainingSpec.from_run(run.path, model=base, data=rows, **model_options)
    examples = tiny.encode(spec.initial_model, queries)
    for row in (1, 4, 9):
        downweighted, upweighted = (
            evaluate_row_losses(spec.retrain([row], fraction), examples)
            for fraction in (1e-4, -1e-4)
        )
        tiny.assert_close(actual[:, row], (downweighted - upweighted) / 2e-4)
    tiny.assert_close(score_rows(run.model, rows, queries, memory=1e-9, **arguments).values, actual)


def test_unrolled_rejects_nonsmooth_run(tmp_path):
    rows, base = tiny.generate_points(200), tiny.build_mlp()
    run = finetune(copy.deepcopy(base), rows, tmp_path, epochs=10, lr=0.1, batch_size=4)
    with pytest.raises(LearnscopeError, match=r"not smooth enough.*--adam-eps"):
        score_rows(run.model, rows, rows[:1], method="unrolled", run=tmp_path, base=base)


@pytest.mark.parametrize("name", ["mlp", "gpt2"])
def test_rerank_equals_exact_ekfac(name, tmp_path):
    model, rows, queries = build_inputs(name)
    expected = score_rows(model, rows, queries).values
    index, data = build_index(model, rows, tmp_path), rows if name == "mlp" else None
    for harmful in (False, True):
        actual = index.search(queries, top=3, rerank=len(rows), data=data, harmful=harmful)
        for query, scores in zip(actual.queries, expected, strict=True):
            best = np.argsort(scores if harmful else -scores)[:3]
            assert [match.row for match in query.matches] == best.tolist()
            tiny.assert_close([match.score for match in query.matches], scores[best], 1e-3)
