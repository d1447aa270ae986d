import copy

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tiny
from learnscope import LearnscopeError, build_index, load_model
from learnscope.index import shards

ROWS = [{"text": text, "group": row % 3} for row, text in enumerate(tiny.generate_sentences(40))]
ROWS += [{"prompt": "the sky is big and", "completion": " blue", "group": 0}]
ROWS += [{"text": " cat dog" * 50, "group": 1}]
QUERIES = tiny.generate_sentences(5, seed=1)


@pytest.fixture(scope="module")
def index(tmp_path_factory, gpt2):
    return build_index(gpt2, ROWS, tmp_path_factory.mktemp("i"), projection_dim=4, precision="fp32")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(shards, "_VALUES_PER_BLOCK", 1000)
    monkeypatch.setattr(shards, "_VALUES_PER_CACHE_BLOCK", 1000)


def compute_second_moment(sketches):
    return torch.einsum("nli,nlj->lij", sketches, sketches) / len(sketches)


def apply_matrix_power(sketches, moment, exponent):
    values, vectors = torch.linalg.eigh(moment)
    gains = (values + 0.1 * values.mean(1, keepdim=True)) ** exponent
    return torch.einsum("lij,nlj->nli", vectors * gains[:, None] @ vectors.mT, sketches)


@pytest.mark.parametrize("score", ["dot", "cosine"])
@pytest.mark.parametrize("sides", ["both", "query"])
@pytest.mark.parametrize("precondition", ["none", "rows", "queries", "mix"])
def test_scores_equal_dense_formula(index, score, sides, precondition):
    rows, queries = index.sketches().double(), index.sketch(QUERIES).sketches.double()
    if precondition != "none":
        query_weight = {"rows": 0, "queries": 1, "mix": 0.5}[precondition]
        moment = (1 - query_weight) * compute_second_moment(
            rows
        ) + query_weight * compute_second_moment(queries)
        queries = apply_matrix_power(queries, moment, -1 if sides == "query" else -0.5)
        rows = rows if sides == "query" else apply_matrix_power(rows, moment, -0.5)
    rows, queries = rows.flatten(1), queries.flatten(1)
    if score == "cosine":
        rows, queries = F.normalize(rows), F.normalize(queries)
    actual = index.scores(QUERIES, score=score, sides=sides, precondition=precondition)
    tiny.assert_close(actual, queries @ rows.T)


def test_factored_moments_equal_dense_formula(index):
    rows, queries = index.sketches().double(), index.sketch(QUERIES).sketches.double()
    matrices = rows.unflatten(2, (4, 4))
    left = torch.linalg.eigh((matrices @ matrices.mT).sum(0))[1].contiguous()
    right = torch.linalg.eigh((matrices.mT @ matrices).sum(0))[1].contiguous()
    basis = torch.stack([torch.kron(*pair) for pair in zip(left, right, strict=True)])
    variances = (basis.mT @ compute_second_moment(rows) @ basis).diagonal(dim1=1, dim2=2)
    moment = basis * variances[:, None] @ basis.mT
    expected = apply_matrix_power(queries, moment, -1).flatten(1) @ rows.flatten(1).T
    tiny.assert_close(index.scores(QUERIES, score="dot", moments="factored"), expected)


def test_dot_score_equals_loss_decrease_after_sgd_step(tmp_path):
    module = tiny.build_mlp().double()
    rows, query = tiny.generate_points(6), tiny.generate_points(1, seed=1)
    scores = build_index(module, rows, tmp_path).scores(query, score="dot", precondition="none")

    def compute_loss(network, row):
        return F.cross_entropy(network(row[0].double()), torch.tensor(row[1]))

    loss_decreases = []
    for row in rows:
        updated = copy.deepcopy(module)
        compute_loss(updated, row).backward()
        torch.optim.SGD(updated.parameters(), lr=1e-6).step()
        loss_decreases.append(
            (compute_loss(module, query[0]) - compute_loss(updated, query[0])).item() / 1e-6
        )
    tiny.assert_close(scores[0], loss_decreases, 2e-3)


@pytest.mark.parametrize("harmful", [False, True])
@pytest.mark.parametrize("combine", ["each", "mean", "max"])
def test_search_returns_extreme_scores(index, combine, harmful):
    sign = -1 if harmful else 1
    scores = sign * index.scores(QUERIES)
    scores = {"each": scores, "mean": scores.mean(0)[None], "max": scores.max(0)[None]}[combine]
    result = index.search(QUERIES, top=4, combine=combine, harmful=harmful)
    rows = [[match.row for match in query.matches] for query in result.queries]
    assert rows == np.argsort(-scores)[:, :4].tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"score": "dot", "sides": "query"}, {"combine": "max"}, {"combine": "mean"},
     {"remove_groups": "group", "modules": ["attn"]}, {"ignore_style": "group"}],
    ids=str,
)  # fmt: skip
def test_token_and_module_scores_sum_to_match_score(index, options):
    matches = index.search(QUERIES[:2], top=99, explain=True, **options).queries[-1].matches
    scores = [match.score - match.explanation.baseline for match in matches]
    tiny.assert_close([sum(m.explanation.token_scores) for m in matches], scores, 3e-3)
    tiny.assert_close([sum(m.explanation.modules.values()) for m in matches], scores, 3e-3)
    masked = next(match for match in matches if match.row == 40).explanation
    assert "".join(masked.tokens) == "the sky is big and blue</s>"
    assert masked.token_scores[0] != 0


def test_head_score_equals_weight_slice_product(tmp_path):
    model = load_model(tiny.build_module("llama"), tokenizer=tiny.build_tokenizer())
    index = build_index(model, QUERIES[:1], tmp_path, projection_dim=64)
    options = {"score": "dot", "precondition": "none", "explain": True}
    heads = index.search(QUERIES[1], **options).queries[0].matches[0].explanation.heads
    assert len(heads) == 2
    layer = next(layer for layer in index.sketcher.capture.layers if layer.name in heads)
    row, query = (
        tiny.compute_plain_gradient(layer, tiny.compute_plain_loss(model, example))
        for example in tiny.encode(model, QUERIES[:2])
    )
    tiny.assert_close(heads[layer.name], (row * query).sum(0).view(4, 8).sum(1))


def test_self_influence_equals_score_diagonal(index):
    tiny.assert_close(index.self_influence(), index.scores(ROWS, score="dot").diagonal(), 3e-3)
    top = index.most_self_influential(top=1).queries[0].matches
    assert [match.row for match in top] == [index.self_influence().argmax()]


def test_search_marks_only_duplicate_of_query(index):
    matches = index.search(ROWS[3]["text"].upper() + " ", top=99).queries[0].matches
    assert [match.row for match in matches if match.duplicate] == [3]


def test_search_reports_unusable_query(index):
    with pytest.raises(LearnscopeError, match="nothing is left to score"):
        index.search("a")
    first, second = index.search(["a", "the cat"], top=1).queries
    assert (bool(first.problem), first.matches, len(second.matches)) == (True, [], 1)


@pytest.mark.parametrize("moments", ["full", "factored"])
def test_scores_are_finite_for_few_rows_and_zero_gradients(tmp_path, moments):
    module = tiny.build_mlp()
    module[0].bias.data.fill_(-0.01)
    rows = [(torch.zeros(20), 0), (torch.zeros(20), 1)]
    for name, data in (("zero", rows), ("few", rows + tiny.generate_points(1))):
        index = build_index(module, data, tmp_path / name, projection_dim=8)
        scores = index.scores(tiny.generate_points(1), moments=moments)
        assert scores[0].tolist() == pytest.approx([0, 0, 1][: len(data)], abs=1e-3)


def test_search_names_unknown_option(index):
    with pytest.raises(LearnscopeError, match="Unknown option `tpo`"):
        index.search("the cat", tpo=3)
