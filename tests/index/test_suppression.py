import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tiny
from learnscope import LearnscopeError, build_index, load_model, open_index
from learnscope.index.retrieval import compute_retrieval_metrics

ROWS = [
    {"text": text, "style": "abc"[row % 3], "key": row // 2}
    for row, text in enumerate(tiny.generate_sentences(30))
]
QUERIES = tiny.generate_sentences(4, seed=1)
DOT_OPTIONS = {"score": "dot", "precondition": "none"}


@pytest.fixture(scope="module")
def index(tmp_path_factory, gpt2):
    return build_index(gpt2, ROWS, tmp_path_factory.mktemp("i"), projection_dim=4, precision="fp32")


def project_out(sketches, directions):
    """Return each layer's least-squares residual against `[n, layers, d]` directions."""
    basis = directions.permute(1, 2, 0)
    return sketches - torch.einsum("lij,nlj->nli", basis @ torch.linalg.pinv(basis), sketches)


@pytest.mark.parametrize("sides", ["both", "query"])
def test_remove_groups_projects_out_mean_differences(index, sides):
    rows = index.sketches()
    means = torch.stack([rows[group::3].mean(0) for group in range(3)])
    queries = project_out(index.sketch(QUERIES).sketches, means[:2] - means[2])
    actual = index.scores(QUERIES, remove_groups="Style", sides=sides, **DOT_OPTIONS)
    tiny.assert_close(actual, queries.flatten(1) @ rows.flatten(1).T)


def test_remove_groups_equalizes_preconditioned_group_means(index):
    scores = index.scores(QUERIES, remove_groups="style", score="dot")
    tiny.assert_close(scores[:, 0::3].mean(1), scores[:, 1::3].mean(1), 1e-3)


def test_remove_pairs_uses_uncentered_cached_components(index, tmp_path):
    texts = tiny.generate_sentences(8, seed=2)
    pairs = [
        {"text": t + suffix, "pair": n} for n, t in enumerate(texts) for suffix in ("", " end end")
    ]
    path = tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs)
    sketched, queries = index.sketch(pairs).sketches, index.sketch(QUERIES)
    differences = (sketched[1::2] - sketched[::2]).transpose(0, 1)
    components = torch.linalg.eigh(differences.mT @ differences)[1][:, :, -3:].permute(2, 0, 1)
    expected = project_out(queries.sketches, components).flatten(1) @ index.sketches().flatten(1).T
    options = {"remove_pairs": path, "pair_components": 3, **DOT_OPTIONS}
    tiny.assert_close(index.scores(queries, **options), expected, 1e-3)

    reopened, forward_calls = open_index(index.path), []
    embeddings = reopened.model.module.get_input_embeddings()
    embeddings.register_forward_hook(lambda *_: forward_calls.append(1))
    tiny.assert_close(reopened.scores(queries, **options), expected, 1e-3)
    assert not forward_calls
    tiny.write_jsonl(path, pairs[2:])
    reopened.scores(queries, **options)
    assert forward_calls


def test_scores_reject_removing_all_dimensions_and_unknown_column(index, tmp_path):
    pairs = [
        {"text": text, "pair": n // 2} for n, text in enumerate(tiny.generate_sentences(40, seed=3))
    ]
    with pytest.raises(LearnscopeError, match="zero every sketch"):
        index.scores(QUERIES, remove_pairs=tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs))
    with pytest.raises(LearnscopeError, match="no such column"):
        index.scores(QUERIES, ignore_style="genre")


def test_precondition_queries_fits_on_separate_file(index, tmp_path):
    path = tiny.write_jsonl(tmp_path / "set.jsonl", QUERIES)
    scores = index.scores(QUERIES[2], precondition="mix", precondition_queries=path)
    tiny.assert_close(scores[0], index.scores(QUERIES, precondition="mix")[2], 1e-3)


def test_balance_groups_standardizes_each_group(index):
    unbalanced, balanced = index.scores(QUERIES), index.scores(QUERIES, balance_groups="style")
    group = unbalanced[:, 1::3]
    centered = group - group.mean(1, keepdims=True)
    expected = centered / np.abs(centered).mean(1, keepdims=True)
    tiny.assert_close(balanced[:, 1::3], expected)


def test_sum_by_adds_query_scores(index):
    paraphrases = [{"text": text, "fact": row % 2} for row, text in enumerate(QUERIES)]
    scores = index.scores(QUERIES, score="dot")
    tiny.assert_close(
        index.scores(paraphrases, sum_by="fact", score="dot"), scores[:2] + scores[2:]
    )


def test_content_sketch_equals_normalized_log_odds_gradients(tmp_path):
    model = load_model(tiny.build_module("llama"), tokenizer=tiny.build_tokenizer())
    options = {"gradient": "content", "projection_dim": 8, "precision": "fp32"}
    index = build_index(model, ROWS, tmp_path, modules=["0.mlp.up_proj"], **options)
    (layer,), (projection,) = index.sketcher.capture.layers, index.sketcher.projections
    (segment,), activations = tiny.encode(model, ROWS[:1])[0].segments, []
    with layer.module.register_forward_hook(
        lambda _, args, output: activations.extend([*args, output])
    ):
        logits = model.module(torch.tensor(segment.inputs)[None]).logits[0]
    probabilities = logits.softmax(1).gather(1, torch.tensor(segment.targets)[:, None])
    (gradient,) = torch.autograd.grad(-probabilities.logit().sum(), activations[1])
    inputs = activations[0][0] @ projection.inputs.T
    inputs = inputs * inputs.norm(dim=1, keepdim=True)
    context = torch.stack([inputs[max(0, i - 9) : i + 1].sum(0) for i in range(len(inputs))])
    expected = F.normalize(gradient[0] @ projection.outputs.T).T @ (inputs + 0.2 * context)
    tiny.assert_close(index.sketches()[0, 0], expected.flatten(), 2e-3)


def test_content_index_includes_appended_rows(tmp_path, gpt2):
    build_index(gpt2, ROWS[:20], tmp_path).search(QUERIES, gradient="content")
    extended = build_index(gpt2, ROWS[20:], tmp_path, append=True)
    assert extended.search(ROWS[25], gradient="content").queries[0].matches[0].row == 25


def test_bm25_ranks_by_rare_shared_words(tmp_path, gpt2):
    index = build_index(gpt2, ["the cat sat", "the dog sat", "the sea is big"], tmp_path)
    known, unknown = index.search(["The DOG", "zebra quagga"], score="bm25").queries
    assert known.matches[0].row == 1
    assert [match.score for match in unknown.matches] == [0, 0, 0]


def test_retrieval_metrics_equal_known_values(index):
    rows = dict(enumerate([{"k": 1, "g": "x"}, {"k": "2", "g": "y"}, {"k": 3, "g": "y"}]))
    queries = [{"k": 1, "g": "x"}, {"k": 2, "g": "y"}, {"k": 9, "g": "x"}]
    actual = compute_retrieval_metrics(queries, rows, np.array([[0, 1], [2, 1], [1, 0]]), "k", "g")
    values = [actual[name].value for name in ("recall@1", "recall@5", "mrr", "leakage")]
    assert values == pytest.approx([1 / 3, 2 / 3, 0.5, 1 / 3])
    assert (actual["recall@1"].low, actual["recall@1"].high) == pytest.approx(
        (0.0615, 0.7923), 1e-3
    )
    assert index.search(ROWS, key_column="key", top=1).metrics["recall@1"].value == 1
