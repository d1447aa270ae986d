"""`score`, `validate` and `select` from the command line."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.stats import spearmanr

import tiny
from learnscope import LearnscopeError, finetune, replay, select_rows, validate_scores
from learnscope.data.readers import read_records
from learnscope.models.load import load_model
from learnscope.objectives.encoding import RowEncoder
from learnscope.storage.cache import ArtifactCache
from learnscope.train.retrains import RetrainCache
from learnscope.train.spec import TrainingSpec


@pytest.fixture(scope="module")
def run(gpt2, tmp_path_factory):
    directory = tmp_path_factory.mktemp("validate")
    data = tiny.write_jsonl(
        directory / "rows.jsonl", [{"text": t} for t in tiny.generate_sentences(40)]
    )
    tiny.write_jsonl(
        directory / "queries.jsonl", [{"text": t} for t in tiny.generate_sentences(3, seed=1)]
    )
    finetune(gpt2, data, directory / "run", epochs=2, lr=2e-3, adam_eps=1e-2, precision="fp32")
    return directory


def run_score(cli, run, method, out):
    inputs = ["--data", run / "rows.jsonl", "--queries", run / "queries.jsonl"]
    return cli("score", "--model", run / "run", *inputs, "--method", method, "--out", out, "--json")


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.iterdir()}


def test_validate_separates_scores_from_noise_and_reuses_retrains(cli, run, tmp_path):
    assert run_score(cli, run, "unrolled", tmp_path / "unrolled")["shape"] == [3, 40]
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(3, 40)))
    flags = ["--run", run / "run", "--out", tmp_path / "check", "--retrains", 12, "--remove", 0.1]
    result = cli("validate", tmp_path / "unrolled", tmp_path / "noise.npy", *flags, "--json")
    unrolled, noise = result["methods"]
    assert unrolled["lds"]["value"] > 0.9 > 0.5 > noise["lds"]["value"]
    assert unrolled["removal"][0]["value"] > max(0, result["random_removal"][0]["high"])
    assert "data:image/png" in (tmp_path / "check/report.html").read_text()
    retrain_times = get_modification_times(tmp_path / "check/retrains")
    assert "random rows" in cli("validate", tmp_path / "unrolled", *flags)
    assert len(retrain_times) > 12
    assert get_modification_times(tmp_path / "check/retrains") == retrain_times
    assert "--queries" in cli("validate", tmp_path / "noise.npy", *flags, fails=True)
    np.save(tmp_path / "transposed.npy", np.zeros((40, 3)))
    message = cli(
        "validate", tmp_path / "unrolled", tmp_path / "transposed.npy", *flags, fails=True
    )
    assert "queries by rows is (3, 40)" in message


def test_lds_equals_loop_of_replays(run, tmp_path):
    scores, queries = np.random.default_rng(0).normal(size=(3, 40)), run / "queries.jsonl"
    options = {"queries": queries, "retrains": 5, "removal_queries": 0}
    result = validate_scores(scores, run / "run", tmp_path / "check", **options)
    retrains = RetrainCache(TrainingSpec.from_run(run / "run"), [], ArtifactCache(None))
    predicted, measured = [], []
    for index in range(5):
        is_included = ~np.isin(np.arange(40), retrains.sample_rows(4, 0, index))
        model = load_model(replay(run / "run", tmp_path / str(index), row_weights=is_included).path)
        examples = RowEncoder(model, tiny.READ).read_queries(queries)
        measured.append([tiny.compute_plain_loss(model, query).item() for query in examples])
        predicted.append(scores[:, ~is_included].sum(1))
    pairs = zip(np.transpose(predicted), np.transpose(measured), strict=True)
    assert result.methods[0].query_lds == pytest.approx([spearmanr(*pair)[0] for pair in pairs])


@pytest.mark.parametrize("method", ["ekfac", "ekfac-cg", "tracin", "trak", "cosine", "bm25"])
def test_select_exports_top_rows_of_each_method(cli, run, tmp_path, method):
    best = run_score(cli, run, method, tmp_path / "scores")["queries"][1]["matches"]
    flags = ["--top", 5, "--query", 1, "--out", tmp_path / "top.jsonl"]
    selected = cli("select", tmp_path / "scores", *flags, "--json")["selected"]
    assert selected == [match["row"] for match in best]
    lines = (run / "rows.jsonl").read_text().splitlines()
    assert (tmp_path / "top.jsonl").read_text().splitlines() == [lines[r] for r in sorted(selected)]
    assert "already exists" in cli("select", tmp_path / "scores", *flags, fails=True)


ROWS = [{"text": "a é"}, {"text": 'b;\n"b"'}, {"text": "=c"}]
TABLE = '\ufeffA title\r\nText;n\r\na é;1\r\n\r\n"b;\n""b""";2\r\n=c;3\r\n'


def test_csv_export_changes_only_dropped_rows(tmp_path):
    (tmp_path / "in.csv").write_bytes(TABLE.encode())
    select_rows(
        np.array([0, 1, 0]), tmp_path / "out.csv", data=tmp_path / "in.csv", top=1, drop=True
    )
    assert (tmp_path / "out.csv").read_bytes().decode() == TABLE.replace('"b;\n""b""";2\r\n', "")
    with pytest.raises(LearnscopeError, match=r"should end in \.csv"):
        select_rows(np.zeros(3), tmp_path / "out.json", data=tmp_path / "in.csv", top=1)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json", "a.parquet", "directory"])
def test_export_preserves_format(tmp_path, name):
    source, out = tmp_path / name, tmp_path / "new" / name
    if name == "a.jsonl.gz":
        source.write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    elif name == "a.json":
        source.write_text(json.dumps(ROWS))
    elif name == "a.parquet":
        parquet.write_table(pa.Table.from_pylist(ROWS), source)
    else:
        pytest.importorskip("datasets").Dataset.from_list(ROWS).save_to_disk(source)
    assert select_rows(np.array([[1, -2, -3]]), out, data=source, top=2, harmful=True) == [2, 1]
    assert list(read_records(out, ["text"])) == ROWS[1:]
