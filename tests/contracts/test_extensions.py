"""A new loss or layer type is one registered class, and needs no edit elsewhere."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tiny
from learnscope import build_index, finetune, load_model, score_rows
from learnscope.data.examples import join_sequences
from learnscope.gradients.layers import base as layer_registry
from learnscope.gradients.layers.linear import LinearAdapter
from learnscope.gradients.selection import find_layers
from learnscope.objectives.base import OBJECTIVES, Objective

TEXTS = tiny.generate_sentences(12, max_words=20)
PAIRS = [
    {"better": better, "worse": worse} for better, worse in zip(TEXTS[:6], TEXTS[6:], strict=True)
]


class RankingObjective(Objective):
    name, columns = "ranking", ("better", "worse")

    def encode_row(self, record):
        sequences = [self.model.encode_row(record[name], self.settings) for name in self.columns]
        return join_sequences(sequences, record["better"])

    def compute_row_losses(self, outputs, batch):
        better, worse = batch.sum_by_sequence(-outputs.segment_losses)
        return -F.logsigmoid(0.02 * (better - worse))


def test_new_objective_works_in_index_search_score_and_finetune(tmp_path, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "ranking", RankingObjective)
    module = tiny.build_module("llama", max_position_embeddings=16)  # some texts need two windows
    model, gradients = load_model(module, tokenizer=tiny.build_tokenizer()), []
    for pair in PAIRS:
        better, worse = (
            tiny.compute_plain_loss(model, e) for e in tiny.encode(model, [*pair.values()])
        )
        loss = -F.logsigmoid(0.02 * (worse - better))
        matrices = [tiny.compute_plain_gradient(layer, loss) for layer in find_layers(model)]
        gradients.append(torch.cat([matrix.flatten() for matrix in matrices]))
    gradients = F.normalize(torch.stack(gradients))
    scores = score_rows(model, PAIRS, PAIRS, method="cosine", objective="ranking")
    tiny.assert_close(scores.values, gradients @ gradients.T)
    for method in ("ekfac", "ekfac-cg", "trak"):
        scores = score_rows(model, PAIRS, PAIRS, method=method, objective="ranking")
        assert scores.values.argmax(1).tolist() == list(range(6))

    index = build_index(model, PAIRS, tmp_path / "index", objective="ranking")
    match = index.search(PAIRS[2], top=1, explain=True).queries[0].matches[0]
    assert match.row == 2 and "".join(match.explanation.tokens) == "".join(PAIRS[2].values())
    assert sum(match.explanation.token_scores) == pytest.approx(match.score, rel=1e-2)

    run = finetune(model, PAIRS, tmp_path / "run", objective="ranking", lr=1e-2, epochs=4)
    assert run.epoch_losses[-1] < 0.8 * run.epoch_losses[0]


def test_new_layer_type_is_attributed():
    class Projection(nn.Module):
        bias = None

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(20, 3))

        def forward(self, inputs):
            return inputs @ self.weight

    class ProjectionAdapter(LinearAdapter):
        @classmethod
        def find_modules(cls, name, module):
            return {name: module} if isinstance(module, Projection) else {}

    module, rows = nn.Sequential(nn.Linear(20, 20), Projection()), tiny.generate_points(4)
    assert score_rows(module, rows, rows, method="dot").uncovered == ["1.weight"]
    layer_registry.register_layer_adapter(ProjectionAdapter)
    try:
        scores = score_rows(module, rows, rows, method="dot")
    finally:
        layer_registry.LAYER_ADAPTERS.remove(ProjectionAdapter)
    losses = (F.cross_entropy(module(inputs), torch.tensor(label)) for inputs, label in rows)
    gradients = [torch.autograd.grad(loss, list(module.parameters())) for loss in losses]
    expected = torch.stack([torch.cat([g.flatten() for g in row]) for row in gradients])
    assert not scores.uncovered
    tiny.assert_close(scores.values, expected @ expected.T)
