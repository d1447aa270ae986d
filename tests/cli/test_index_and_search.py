import json
import subprocess
import sys

import pytest

import tiny

MARKUP_TEXT = "<script>alert(1)</script> [red]cat[/red] \x1b[2J"
ROWS = [
    {"text": text, "id": row} for row, text in enumerate(["the cat sat", "a dog ran", MARKUP_TEXT])
]


@pytest.fixture
def index(tmp_path, gpt2, cli):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    summary = cli("index", "--model", gpt2, "--data", data, "--out", tmp_path / "index", "--json")
    assert (summary["rows"], summary["precision"]) == (3, "fp32")
    assert 0 < summary["covered_share"] < 1
    data.unlink()
    return tmp_path / "index"


@pytest.mark.parametrize(("top", "count"), [(1, 1), (10, 3)])
def test_search_works_without_data_file(index, cli, top, count):
    matches = cli("search", index, "--text", "a dog ran", "--top", top, "--json")
    matches = matches["queries"][0]["matches"]
    assert len(matches) == count
    assert (matches[0]["row"], matches[0]["text"], matches[0]["record"]) == (
        1,
        "a dog ran",
        ROWS[1],
    )


def test_search_runs_in_new_process(index):
    command = [sys.executable, "-m", "learnscope", "search", index, "--json"]
    process = subprocess.run(
        [*command, "--text", "the cat", "--answer", "sat"], capture_output=True
    )
    query = json.loads(process.stdout)["queries"][0]
    assert (query["text"], query["matches"][0]["duplicate"]) == ("the cat sat", True)


@pytest.mark.parametrize("mask", ["assistant", "text"])
@pytest.mark.parametrize("space", ["", " "])
def test_search_joins_answer_like_indexed_rows(tmp_path, gpt2, cli, space, mask):
    (tmp_path / "rows.csv").write_text(f"Q,A\nthe sky?,{space}blue\nthe cat?,{space}red\n")
    columns = ("--prompt-column", "Q", "--completion-column", "A")
    columns += ("--loss-mask", mask, "--no-learn-to-stop")  # --answer has no end-of-turn token
    cli(
        "index", "--model", gpt2, "--data", tmp_path / "rows.csv", "--out", tmp_path / "i", *columns
    )
    result = cli("search", tmp_path / "i", "--text", "the cat?", "--answer", "red", "--json")
    assert result["queries"][0]["matches"][0]["score"] == pytest.approx(1, abs=1e-3)


def test_search_escapes_markup_and_control_characters(index, cli, tmp_path):
    stdout = cli("search", index, "--text", MARKUP_TEXT, "--explain", "--out", tmp_path / "report")
    assert "\x1b" not in stdout
    assert stdout.count("[red]cat[/red]") == 2
    html = (tmp_path / "report" / "report.html").read_text()
    assert "<script" not in html
    assert "&lt;script&gt;" in html
    assert 'class="positive" style' in html


@pytest.mark.parametrize("family", ["bert", "classifier"])
def test_search_explains_encoder_matches(tmp_path, cli, family):
    model = tiny.save_model(
        tmp_path / "model", "bert", head="classifier" if family != "bert" else None
    )
    (tmp_path / "rows.csv").write_text("text,label\nthe cat sat,0\na dog ran,1\nthe sky,0\n")
    cli("index", "--model", model, "--data", tmp_path / "rows.csv", "--out", tmp_path / "index")
    search = ("search", tmp_path / "index", "--text", "a dog ran", "--explain", "--json")
    labeled = cli(*search, *(("--answer", 1) if family != "bert" else ()))
    top_match = labeled["queries"][0]["matches"][0]
    assert (top_match["row"], top_match["score"]) == (1, pytest.approx(1, abs=1e-3))
    assert sum(top_match["explanation"]["token_scores"]) == pytest.approx(1, abs=1e-2)
    assert len(cli(*search)["queries"][0]["matches"]) == 3


def test_cli_reports_invalid_arguments(index, cli, gpt2, tmp_path):
    assert "exactly one of" in cli("search", index, fails=True)
    assert "greater than 0" in cli("search", index, "--text", "a b", "--top", 0, fails=True)
    assert "no index in" in cli("search", tmp_path / "none", "--text", "a b", fails=True)
    flags = ("--model", gpt2, "--data", "none.csv", "--out", tmp_path / "new")
    assert "no file at none.csv" in cli("finetune", *flags, fails=True)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "learnscope", "index", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--projection-dim" in process.stdout
    assert "torch" not in process.stderr
