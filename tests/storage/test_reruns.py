"""Reruns leave no stale output, preserve edits, and do not depend on paths or on the date."""

import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers.utils import chat_template_utils

import tiny
from fixtures import make
from learnscope import (
    LearnscopeError,
    build_index,
    finetune,
    measure_drift,
    open_index,
    replay,
    run_audit,
    run_probe,
    score_rows,
    select_rows,
)
from learnscope.audit.results import AttributionResult, Suspect
from learnscope.audit.stages import Stages
from learnscope.data.digests import compute_record_digest
from learnscope.data.render import render_row
from learnscope.data.rows import Row
from learnscope.models.ordering import sort_checkpoints
from learnscope.storage.atomic import read_checksummed_json, write_checksummed_json
from learnscope.storage.outputs import OUTPUTS_FILE
from learnscope.storage.run_directory import open_run
from learnscope.storage.stages import run_stage

ROWS = make.ROWS
CLEANED_FILE = "train-without-suspects.jsonl"


def list_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix() for path in paths}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return finetune(make.MODEL, ROWS, tmp_path_factory.mktemp("tuned"), **make.TRAINING_OPTIONS)


@pytest.mark.parametrize("has_record", [True, False])
def test_drift_rerun_removes_stale_outputs(tuned, tmp_path, has_record):
    output_directory, fresh_directory = tmp_path / "rerun", tmp_path / "fresh"
    measure_drift(make.MODEL, tuned.checkpoints, ROWS, ROWS, out=output_directory)
    assert {"keep_rows.jsonl", "figures/trajectory.png"} <= list_files(output_directory)
    (output_directory / "figures/user.png").write_text("user")
    if not has_record:
        (output_directory / OUTPUTS_FILE).unlink()
    for directory in (output_directory, fresh_directory):
        measure_drift(make.MODEL, tuned.path, ROWS, out=directory, outputs_only=True)
    backups = {name for name in list_files(output_directory) if name.startswith("backups/")}
    assert list_files(output_directory) - backups == {
        *list_files(fresh_directory),
        "figures/user.png",
    }
    assert not backups if has_record else "backups/1/keep_rows.jsonl" in backups


@pytest.mark.parametrize("has_record", [True, False])
def test_audit_rerun_preserves_edits(tuned, tmp_path, monkeypatch, has_record):
    def run_with_suspects(rows, **options):
        suspects = [Suspect(row, 1.0, "outlier", [0], "text") for row in rows]
        monkeypatch.setattr(
            Stages, "run_attribution", lambda *_: AttributionResult([], suspects, 1.0)
        )
        run_audit(make.MODEL, tuned.path, ROWS[:6], ROWS[6:], out=tmp_path, **options)

    def edit_output(text):
        (tmp_path / CLEANED_FILE).write_text(text)
        if not has_record:
            (tmp_path / OUTPUTS_FILE).unlink()

    run_with_suspects([0], probe=[{"question": "a [MASK]", "choices": ["cat", "dog"], "answer": 0}])
    original = (tmp_path / CLEANED_FILE).read_text()
    edit_output("first edit")
    run_with_suspects([0])
    assert (tmp_path / CLEANED_FILE).read_text() == original and not (tmp_path / "probe").exists()
    edit_output("second edit")
    run_with_suspects([])
    assert not (tmp_path / CLEANED_FILE).exists()
    run_with_suspects([1])
    run_with_suspects([])
    copies = [path.read_text() for path in sorted(tmp_path.rglob(CLEANED_FILE))]
    assert copies == ["first edit", "second edit"]


def test_rerun_preserves_output_that_is_its_input(tmp_path):
    with open_run(tmp_path, "audit") as run:
        run.write_record({}, {})
        run.write_json_lines("sampled-keep.jsonl", ROWS)
        run.write_results({})
    with open_run(tmp_path, "audit") as run:
        run.write_record({"keep": str(tmp_path / "sampled-keep.jsonl")}, {})
        run.write_results({})
    assert list_files(tmp_path) == {"run.json", "results.json", "sampled-keep.jsonl"}


def test_stage_backs_up_edited_and_added_files(tmp_path):
    def write_files(directory):
        for name in ("edited", "unmodified"):
            (directory / name).write_text("generated")

    directory = run_stage(tmp_path / "stage", 1, write_files)
    for name in ("edited", "added"):
        (directory / name).write_text("user")
    run_stage(directory, 2, write_files)
    assert list_files(tmp_path / "backups") == {"1/stage/edited", "1/stage/added"}


def test_select_rejects_skipped_query(tmp_path):
    queries = [ROWS[0], {"text": ""}]
    scores = score_rows(
        make.load_unnamed_model(), ROWS, queries, out=tmp_path / "scores", method="dot"
    )
    index = build_index(make.load_unnamed_model(), ROWS, tmp_path / "index", projection_dim=4)
    for source in (scores, tmp_path / "scores", index.scores(queries)):
        with pytest.raises(LearnscopeError, match="--query 1: that query was skipped"):
            select_rows(source, top=5, query=1, harmful=True)


@pytest.mark.parametrize("combine", ["mean", "max"])
def test_select_ignores_skipped_queries_and_rows(combine):
    values = np.array([[3.0, 0, 1, 2, 0], [0, 0, 0, 0, 0]])
    assert select_rows(values, top=4, harmful=True, combine=combine) == [2, 3, 0]
    with pytest.raises(LearnscopeError, match="every query was skipped"):
        select_rows(values[1], top=1, combine=combine)


@pytest.mark.parametrize("is_released_format", [False, True])
def test_validate_finds_moved_inputs(cli, tmp_path, monkeypatch, is_released_format):
    project = tmp_path / "project"
    shutil.copytree(make.MODEL, project / "models/base")
    (project / "data").mkdir()
    monkeypatch.chdir(project)
    for name, rows in (("train", ROWS), ("replay", ROWS[4:]), ("queries", ROWS[:2])):
        tiny.write_jsonl(project / f"data/{name}.jsonl", rows)
    options = {"replay": "data/replay.jsonl", "adam_eps": 0.1, **make.TRAINING_OPTIONS}
    original = finetune("models/base", "data/train.jsonl", "out/run", **options)
    score_rows("out/run", "data/train.jsonl", "data/queries.jsonl", out="out/scores", method="dot")
    if is_released_format:
        record = read_checksummed_json(project / "out/run/run.json") | {"learnscope_format": 1}
        record["config"]["replay"] = "data/replay.jsonl"
        write_checksummed_json(project / "out/run/run.json", record)

    def run_validate(name, *flags, fails=False):
        inputs = [project / "out/scores", "--run", project / "out/run", "--out", tmp_path / name]
        flags += ("--retrains", 3, "--removal-queries", 0, "--json")
        return cli("validate", *inputs, *flags, fails=fails)

    expected = run_validate("original")
    monkeypatch.chdir(tmp_path)
    assert run_validate("other-working-directory") == expected
    project = project.rename(tmp_path / "moved")
    tiny.save_model(tmp_path / "project/models/base")  # different inputs at the recorded paths
    (tmp_path / "project/data").mkdir()
    for name in ("train", "replay", "queries"):
        tiny.write_jsonl(tmp_path / f"project/data/{name}.jsonl", ROWS[:3])
    assert run_validate("after-move") == expected
    assert replay(project / "out/run", "replayed").epoch_losses == original.epoch_losses
    select_rows(project / "out/scores", "selected.jsonl", top=1)
    shutil.rmtree(tmp_path / "project")
    (project / "models/base").rename("other-base")
    (project / "data/replay.jsonl").rename("other.jsonl")
    assert "--base" in run_validate("flags", fails=True)
    flags = ("flags", "--base", "other-base")
    assert "--replay" in run_validate(*flags, fails=True)
    assert "replay rows" in run_validate(*flags, "--replay", "selected.jsonl", fails=True)
    assert run_validate(*flags, "--replay", "other.jsonl") == expected


def test_finetune_rejects_resume_without_replay(tmp_path):
    replay_path = tiny.write_jsonl(tmp_path / "replay.jsonl", ROWS)
    finetune(
        make.load_unnamed_model(),
        ROWS,
        tmp_path / "run",
        replay=str(replay_path),
        **make.TRAINING_OPTIONS,
    )
    with pytest.raises(LearnscopeError, match="different replay rows"):
        finetune(make.load_unnamed_model(), ROWS, tmp_path / "run", **make.TRAINING_OPTIONS)


@pytest.mark.parametrize(
    ("names", "expected_order"),
    [
        ("r/checkpoint-114 r/checkpoint-40 r/checkpoint-80", [1, 2, 0]),
        ("r/checkpoint-114 r/checkpoint-40 tuned", [1, 0, 2]),
        ("r r/checkpoint-114/ r/checkpoint-40", [2, 1, 0]),
        ("r/final r/step_114 r/step_40", [2, 1, 0]),
        ("base r/step-114/model r/step-40/model", [0, 2, 1]),
        ("org/model@step1000 org/model@step512", [1, 0]),
        ("epoch=10-step=400 epoch=2-step=80", [1, 0]),
        ("a/checkpoint-10 a/checkpoint-9 b/checkpoint-2", [1, 0, 2]),
        ("llama-3 llama-2 final seed-1", [0, 1, 2, 3]),
    ],
)
def test_sort_checkpoints(names, expected_order):
    assert sort_checkpoints(names.split()) == [names.split()[index] for index in expected_order]


def test_commands_order_checkpoints_by_step(tuned, tmp_path):
    paths = [str(tmp_path / name) for name in ("checkpoint-40", "checkpoint-114")]
    for checkpoint, path in zip(tuned.checkpoints, paths, strict=True):
        shutil.copytree(checkpoint, path)
    drift = measure_drift(make.MODEL, sorted(paths), ROWS, outputs_only=True)
    assert drift.data.forward_kl == measure_drift(make.MODEL, paths[1], ROWS).data.forward_kl
    run_audit(make.MODEL, sorted(paths), ROWS[:6], ROWS[6:], out=tmp_path / "audit")
    assert read_checksummed_json(tmp_path / "audit/run.json")["config"]["tuned"] == paths
    items = [{"question": "a [MASK]", "choices": ["cat", "dog"], "answer": 0}]
    assert [probe.model for probe in run_probe(sorted(paths), items).models] == paths


@pytest.mark.parametrize("date_format", ["%d %b %Y", "%A, %B %-d, %Y %H:%M 100%% %%d"])
def test_template_date_is_fixed(monkeypatch, date_format):
    class FixedDatetime(datetime):
        @classmethod
        def now(cls):
            return cls(2024, 7, 26)

    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = (
        f"\n{{% set format = '{date_format}' %}}"
        "{% if strftime_now is defined %}{{ strftime_now(format) }}{% endif %}" + tiny.CHAT
    )
    row = Row(prompt="the cat", completion="sat").to_chat()
    text = render_row(row, tokenizer).text
    monkeypatch.setattr(chat_template_utils, "datetime", FixedDatetime)
    assert text == tokenizer.apply_chat_template(row.messages, tokenize=False)


def test_index_resumes_parquet_chat_dataframe(tmp_path):
    pandas = pytest.importorskip("pandas")
    rows = [{"messages": Row(prompt="a", completion=r["text"]).to_chat().messages} for r in ROWS]
    pandas.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    sources = [pandas.read_parquet(tmp_path / "rows.parquet") for _ in range(2)]
    sources += [rows, sources[0].to_dict("records")]
    summaries = [
        build_index(make.load_unnamed_model(), s, tmp_path / "index").summary for s in sources
    ]
    assert [summary.added for summary in summaries] == [len(rows), 0, 0, 0]
    assert (
        list(open_index(tmp_path / "index", make.load_unnamed_model()).reader.iter_records())
        == rows
    )


class Node:
    def __init__(self, value):
        self.value, self.parent, self.tags = [value], self, {"a", "b"}


def build_image(value):
    return pytest.importorskip("PIL.Image").new("L", (2, 2), value)


@pytest.mark.parametrize(
    "build_cell",
    [Node, build_image, lambda value: np.array([[value], Node(1)], object), lambda v: {Node(v)}],
)
def test_record_digest_depends_on_content_only(build_cell):
    first, equal, different = ({"cell": build_cell(value)} for value in (1, 1, 2))
    assert (
        compute_record_digest(first)
        == compute_record_digest(equal)
        != compute_record_digest(different)
    )


def test_record_digest_matches_release():
    record = {"a": [1, 2.5, "é"], "b": np.arange(3), "c": torch.ones(2), "d": datetime(2020, 1, 1)}
    record |= {"e": b"x at 0x1f", "f": Path("file"), "g": {1, 2}}
    assert compute_record_digest(record) == 9505820865338130943
