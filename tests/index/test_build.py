from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

import tiny
from learnscope import LearnscopeError, build_index, open_index
from learnscope.index import build
from learnscope.objectives import encoding

ROWS = tiny.generate_sentences(20)
OPTIONS = {"projection_dim": 4, "precision": "fp32"}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(build, "_SHARD_ROWS", 4)
    monkeypatch.setattr(build, "_FAST_SHARD_ROWS", 4)
    monkeypatch.setattr(encoding, "_INSPECTED_ROW_COUNT", 4)


def yield_rows_then_fail(row):
    yield from ROWS[:row]
    raise RuntimeError("killed")


def test_build_index_resumes_after_kill_and_reuses_shards(tmp_path, gpt2):
    expected = build_index(gpt2, ROWS, tmp_path / "single", **OPTIONS)
    with pytest.raises(RuntimeError, match="killed"):
        build_index(gpt2, yield_rows_then_fail(10), tmp_path / "resumed", **OPTIONS)
    with pytest.raises(LearnscopeError, match="unfinished"):
        open_index(tmp_path / "resumed")
    shard_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("resumed/shards/*")}
    resumed = build_index(gpt2, ROWS, tmp_path / "resumed", **OPTIONS)
    assert len(shard_times) == 2
    assert shard_times == {path: path.stat().st_mtime_ns for path in shard_times}
    assert resumed.summary.tokens == sum(list(resumed.reader.iter_column("tokens"))[8:])
    assert torch.equal(resumed.sketches(), expected.sketches())


def test_build_index_extended_and_appended_equals_single_build(tmp_path, gpt2):
    expected, out = build_index(gpt2, ROWS, tmp_path / "single", **OPTIONS), tmp_path / "extended"
    build_index(gpt2, ROWS[:5], out, **OPTIONS).search("the cat")
    assert build_index(gpt2, ROWS[:9], out, **OPTIONS).summary.added == 4
    with pytest.raises(LearnscopeError, match="--append"):
        build_index(gpt2, ROWS[9:], out, **OPTIONS)
    for rows, added in ((ROWS[9:], 11), (ROWS[9:], 0), (ROWS[:9], 0)):
        extended = build_index(gpt2, rows, out, append=True, **OPTIONS)
        assert extended.summary.added == added
    tiny.assert_close(extended.scores("the cat"), expected.scores("the cat"), 2e-3)


def test_failed_append_leaves_index_unchanged(tmp_path, gpt2):
    class FailingSource:
        def __iter__(self):
            return yield_rows_then_fail(10)

    before = build_index(gpt2, ["a dog ran", "a cat sat"], tmp_path, **OPTIONS).scores("the cat")
    with pytest.raises(RuntimeError, match="killed"):
        build_index(gpt2, FailingSource(), tmp_path, append=True, **OPTIONS)
    tiny.assert_close(open_index(tmp_path).scores("the cat"), before)
    assert len(build_index(gpt2, ["the sea is big"], tmp_path, append=True, **OPTIONS)) == 3


def test_index_rejects_different_model_or_settings(tmp_path, gpt2):
    other, out = tiny.save_model(tmp_path / "other", seed=1), tmp_path / "index"
    build_index(gpt2, ROWS, out, **OPTIONS)
    with pytest.raises(LearnscopeError, match="different model weights"):
        build_index(other, ROWS, out, **OPTIONS)
    with pytest.raises(LearnscopeError, match="projection_dim=4, not 8"):
        build_index(gpt2, ROWS, out, **OPTIONS | {"projection_dim": 8})
    with pytest.raises(LearnscopeError, match="differ from those"):
        open_index(out, other).search("the cat")


def test_search_rejects_modified_in_memory_model(tmp_path):
    module = tiny.build_mlp()
    index = build_index(module, tiny.generate_points(5), tmp_path)
    index.search(tiny.generate_points(1))
    module[0].weight.data += 1
    with pytest.raises(LearnscopeError, match="differ from those"):
        index.search(tiny.generate_points(1))


def test_unusable_rows_preserve_indices_and_never_match(tmp_path, gpt2):
    rows = [None] * 4 + [{"text": ""}, "the cat sat", {"text": None}, "a dog ran"]
    index = build_index(gpt2, rows, tmp_path, **OPTIONS)
    assert [skipped.row for skipped in index.summary.skipped] == [0, 1, 2, 3, 4, 6]
    assert [match.row for match in index.search("a dog ran").queries[0].matches] == [7, 5]


def test_build_index_succeeds_after_failed_run(tmp_path, gpt2):
    with pytest.raises(LearnscopeError, match="Nothing can be scored"):
        build_index(gpt2, [None], tmp_path)
    assert len(build_index(gpt2, ROWS, tmp_path, **OPTIONS)) == 20


class ScaledLossTask:
    def __init__(self, factor):
        self.factor = factor

    def logits(self, model, batch):
        return model(batch[0])

    def loss(self, logits, batch):
        return self.factor * F.cross_entropy(logits, batch[1], reduction="none")


@pytest.mark.parametrize("factor", [1e-25, 1e25])
def test_fp16_shards_preserve_extreme_gradients(tmp_path, factor):
    unscaled, extreme = (
        build_index(
            tiny.build_mlp(),
            tiny.generate_points(9),
            tmp_path / str(f),
            task=ScaledLossTask(f),
            **OPTIONS,
        )
        for f in (1, factor)
    )
    tiny.assert_close(extreme.sketches() / factor, unscaled.sketches(), 2e-3)
    tiny.assert_close(
        extreme.scores(tiny.generate_points(2)), unscaled.scores(tiny.generate_points(2)), 5e-3
    )


@pytest.mark.parametrize("fails", [False, True])
def test_index_leaves_module_unchanged(tmp_path, fails):
    module = tiny.build_module().bfloat16().train()
    module.transformer.h[0].eval().requires_grad_(False)
    calls = []

    def count_call(*_):
        calls.append(1)
        if fails and len(calls) == 3:
            raise RuntimeError("injected")

    module.transformer.h[1].register_forward_hook(count_call)
    before = tiny.snapshot_module(module)
    with pytest.raises(RuntimeError, match="injected") if fails else nullcontext():
        index = build_index(module, ROWS, tmp_path, tokenizer=tiny.build_tokenizer())
        index.search("a cat", explain=True)
    assert tiny.snapshot_module(module) == before


def test_index_detects_truncated_or_missing_shard(tmp_path, gpt2):
    shard = build_index(gpt2, ROWS, tmp_path, **OPTIONS).reader.shards[1].path
    shard.write_bytes(shard.read_bytes()[:-50])
    with pytest.raises(LearnscopeError, match="damaged"):
        open_index(tmp_path).search("the cat")
    shard.unlink()
    with pytest.raises(LearnscopeError, match="missing the shard at row 4"):
        open_index(tmp_path)
    assert (
        build_index(gpt2, ROWS, tmp_path, **OPTIONS).search(ROWS[5]).queries[0].matches[0].row == 5
    )


def test_index_detects_and_rebuilds_mismatched_shard(gpt2, tmp_path):
    index = build_index(gpt2, ROWS, tmp_path / "index", **OPTIONS)
    other = build_index(gpt2, ROWS, tmp_path / "other", **OPTIONS, seed=1)
    expected = index.scores("the cat")
    for mismatched_shard in (index.reader.shards[0], other.reader.shards[1]):
        index.reader.shards[1].path.write_bytes(mismatched_shard.path.read_bytes())
        with pytest.raises(LearnscopeError, match="another index"):
            open_index(index.path).scores("the cat")
        tiny.assert_close(
            build_index(gpt2, ROWS, index.path, **OPTIONS).scores("the cat"), expected
        )
