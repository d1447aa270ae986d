"""Directories that earlier releases wrote can be opened, searched, appended to and resumed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tiny
from fixtures import make
from fixtures.make import ROWS, TRAINING_OPTIONS, load_unnamed_model
from learnscope import (
    LearnscopeError,
    build_index,
    finetune,
    open_index,
    run_audit,
    score_rows,
    select_rows,
    validate_scores,
)

RELEASES = sorted(Path(__file__).parents[1].glob("fixtures/release-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    shutil.copytree(request.param, tmp_path / "stored")
    return tmp_path / "stored", json.loads((request.param / "expected.json").read_text())


@pytest.mark.parametrize("gradient", ["loss", "content"])
def test_released_index_supports_search_and_append(release, gradient):
    directory, expected = release
    index = open_index(directory / gradient, load_unnamed_model())
    tiny.assert_close(index.scores(ROWS[:2]), expected[gradient], 1e-3)
    assert index.search(ROWS[3], top=1).queries[0].matches[0].text == ROWS[3]["text"]
    rows = [*ROWS, {"text": "the sea is blue"}]
    extended = build_index(
        load_unnamed_model(), rows, directory / gradient, projection_dim=4, gradient=gradient
    )
    assert extended.summary.added == 1
    assert extended.search(rows[8], top=1).queries[0].matches[0].row == 8


def test_released_run_resumes_only_with_default_new_settings(release):
    directory, expected = release
    with pytest.raises(LearnscopeError, match="adam_eps"):
        finetune(load_unnamed_model(), ROWS, directory / "run", adam_eps=0.1, **TRAINING_OPTIONS)
    tiny.assert_close(
        finetune(load_unnamed_model(), ROWS, directory / "run", **TRAINING_OPTIONS).epoch_losses,
        expected["run"],
    )


def test_released_scores_and_factors_are_reused():
    directory = RELEASES[1]
    expected = json.loads((directory / "expected.json").read_text())["scores"]
    assert select_rows(directory / "scores", top=1, query=1) == [np.argmax(expected[1])]

    def score_and_count_forward_passes(**options):
        model, calls = load_unnamed_model(), []
        model.module.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
        return score_rows(model, ROWS, ROWS[:2], **options).values, len(calls)

    values, forward_count = score_and_count_forward_passes(factors=directory / "scores")
    tiny.assert_close(values, expected, 1e-3)
    assert 0 < forward_count < score_and_count_forward_passes()[1]


def test_open_index_rejects_later_format(release):
    directory, _ = release
    manifest = json.loads((directory / "loss/index.json").read_text())
    manifest.pop("checksum", None)
    (directory / "loss/index.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(LearnscopeError, match="Upgrade"):
        open_index(directory / "loss")


@pytest.fixture
def release_2(tmp_path):
    directory = shutil.copytree(RELEASES[1], tmp_path / "stored")
    return directory, json.loads((directory / "expected.json").read_text())


def get_modification_times(directory):
    times = {path: path.stat().st_mtime_ns for path in directory.rglob("*.safetensors")}
    assert times
    return times


def test_lora_run_reopens_with_its_index_and_factors(release_2):
    directory, expected = release_2
    options = {"lora_rank": 2, "checkpoint_every": 4, **TRAINING_OPTIONS}
    checkpoints = get_modification_times(directory / "lora/checkpoints")
    assert (
        finetune(load_unnamed_model(), ROWS, directory / "lora", **options).epoch_losses
        == expected["lora"]
    )
    assert get_modification_times(directory / "lora/checkpoints") == checkpoints
    adapter = make.load_adapter(directory / "lora")
    index = open_index(directory / "lora-index", adapter)
    tiny.assert_close(index.scores(ROWS[:2]), expected["lora-index"], 1e-3)
    fits = get_modification_times(directory / "lora-scores/fits")
    scores = score_rows(adapter, ROWS, ROWS[:2], out=directory / "lora-scores")
    tiny.assert_close(scores.values, expected["lora-scores"], 1e-3)
    assert get_modification_times(directory / "lora-scores/fits") == fits


def test_validate_reuses_released_retrains(release_2):
    directory, expected = release_2
    retrains = get_modification_times(directory / "validate")
    result = validate_scores(
        directory / "lora-scores",
        directory / "lora",
        directory / "validate",
        queries=ROWS[:2],
        data=ROWS,
        base=load_unnamed_model(),
        **make.VALIDATE_OPTIONS,
    )
    assert result.methods[0].query_lds == pytest.approx(expected["validate"])
    assert get_modification_times(directory / "validate") == retrains


def test_audit_reuses_released_retrains(release_2):
    directory, expected = release_2
    retrains = get_modification_times(directory / "audit/parts")
    audit = run_audit(*make.load_audit_inputs(), out=directory / "audit", **make.AUDIT_OPTIONS)
    assert [suspect.row for suspect in audit.suspects] == expected["audit"]
    assert get_modification_times(directory / "audit/parts") == retrains
