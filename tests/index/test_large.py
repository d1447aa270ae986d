"""Int8 shards, approximate search, fused experts and the trainer callback."""

import numpy as np
import pytest
import torch
import transformers as hf

import tiny
from learnscope import (
    IndexCallback,
    LearnscopeError,
    build_index,
    load_model,
    open_index,
    score_rows,
)
from learnscope.gradients.selection import find_layers


def get_match_rows(result):
    return [[match.row for match in query.matches] for query in result.queries]


def test_int8_shards_halve_size_and_preserve_scores(tmp_path):
    rows, queries = tiny.generate_points(300), tiny.generate_points(5, seed=1)
    fp16, int8 = (build_index(tiny.build_mlp(), rows, tmp_path / str(n), bits=n) for n in (16, 8))
    assert int8.summary.bytes < 0.52 * fp16.summary.bytes
    tiny.assert_close(int8.scores(queries), fp16.scores(queries), 0.02)
    with pytest.raises(LearnscopeError, match="bits=16, not 8"):
        build_index(tiny.build_mlp(), rows, tmp_path / "16", bits=8)


@pytest.mark.parametrize(("harmful", "recall"), [(False, 0.95), (True, 0.8)])
def test_approximate_search_recalls_exact_matches(tmp_path, harmful, recall):
    pytest.importorskip("faiss")
    index = build_index(tiny.build_mlp(), [None, *tiny.generate_points(2000)], tmp_path)
    queries = tiny.generate_points(8, seed=1)
    exact = index.search(queries, harmful=harmful)
    approximate = index.search(queries, harmful=harmful, approximate=True)
    overlaps = [
        len(set(a) & set(b))
        for a, b in zip(get_match_rows(exact), get_match_rows(approximate), strict=True)
    ]
    assert np.mean(overlaps) >= 10 * recall
    assert approximate.queries[0].matches[0].score == pytest.approx(
        exact.queries[0].matches[0].score, 1e-4
    )


EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8},
}


@pytest.mark.parametrize("family", EXPERTS)
def test_fused_expert_gradients_equal_autograd(family, tmp_path):
    module = tiny.build_module(family, num_key_value_heads=2, **EXPERTS[family])
    model, rows = load_model(module, tokenizer=tiny.build_tokenizer()), tiny.generate_sentences(6)
    layers, before = find_layers(model, ["experts"]), tiny.snapshot_module(module)
    assert len(layers) == 4
    gradients = []
    for example in tiny.encode(model, rows):
        weight_gradients = torch.autograd.grad(
            tiny.compute_plain_loss(model, example), [x.module.weight for x in layers]
        )
        gradients.append(
            [
                x.join_parameters(gradient, None)
                for x, gradient in zip(layers, weight_gradients, strict=True)
            ]
        )
    flattened = torch.stack(
        [torch.cat([gradient.flatten() for gradient in row]) for row in gradients]
    )
    scores = score_rows(model, rows, rows[:2], method="dot", modules="experts").values
    tiny.assert_close(scores, flattened[:2] @ flattened.T)
    index = build_index(model, rows, tmp_path, modules="experts", projection_dim=8)
    projections = index.sketcher.projections
    expected = [
        [p.outputs @ g @ p.inputs.T for p, g in zip(projections, row, strict=True)]
        for row in gradients
    ]
    tiny.assert_close(
        index.sketches(), torch.stack([torch.stack(r).flatten(1) for r in expected]), 1e-3
    )
    match = index.search(rows[0], explain=True, top=1).queries[0].matches[0]
    assert sum(match.explanation.token_scores) == pytest.approx(match.score, abs=0.01)
    assert score_rows(model, rows, rows[:1], method="ekfac-cg").values[0].argmax() == 0
    assert tiny.snapshot_module(module) == before


def test_index_callback_builds_indexes_without_changing_training(tmp_path):
    tokenizer = tiny.build_tokenizer()
    rows = [
        {"input_ids": ids, "labels": ids}
        for ids in tokenizer(tiny.generate_sentences(12)).input_ids
    ]

    def train_model(callbacks):
        arguments = hf.TrainingArguments(
            tmp_path / "hf",
            max_steps=5,
            per_device_train_batch_size=4,
            save_strategy="no",
            use_cpu=True,
        )
        collator = hf.DataCollatorForSeq2Seq(tokenizer)
        trainer = hf.Trainer(
            tiny.build_module(),
            arguments,
            collator,
            rows,
            processing_class=tokenizer,
            callbacks=callbacks,
        )
        trainer.train()
        return trainer.model

    callback = IndexCallback(tmp_path / "indexes", every=3)
    model = train_model([callback])
    assert [path.parent.name for path in callback.indexes] == ["step-00000003", "step-00000005"]
    assert tiny.snapshot_module(model) == tiny.snapshot_module(train_model([]))
    after = build_index(model, rows, tmp_path / "after", tokenizer=tokenizer)
    tiny.assert_close(open_index(callback.indexes[1]).scores(rows[:2]), after.scores(rows[:2]))
    assert get_match_rows(open_index(callback.indexes[0]).search(rows[4], top=1)) == [[4]]
