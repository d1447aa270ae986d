import gzip
import json

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet

from learnscope import LearnscopeError
from learnscope.data import readers
from learnscope.data.rows import parse_row, read_rows
from learnscope.data.values import UnusableRowError
from learnscope.settings.base import ReadSettings
from tiny import READ

TEXTS = ["café, au lait", 'she said "hi"; then left', "007"]
ROWS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CELLS = ['"café, au lait"', '"she said ""hi""; then left"', "007"]


def format_table(header, delimiter, newline="\n"):
    return newline.join([header, *(f"{row}{delimiter}{cell}" for row, cell in enumerate(CELLS))])


def read_texts(source, settings=READ):
    return [parse_row(record, settings).text for record in read_rows(source, settings)]


FILE_CONTENTS = {
    "a.jsonl": LINES,
    "blank.JSONL": "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
    "a.json": json.dumps(ROWS, indent=1),
    "bom.json": "\ufeff" + json.dumps(ROWS, ensure_ascii=False),
    "lines.json": LINES,
    "strings.json": json.dumps(TEXTS),
    "a.txt": "\n\n".join(TEXTS),
    "a.csv": format_table("id,text", ","),
    "excel.csv": "\ufeff" + format_table("ID; Text ", ";", "\r\n") + "\r\n;\r\n",
    "title.csv": "My rows, 2026\n\n" + format_table("id,TEXT", ",", "\n\n"),
    "spaced.csv": format_table("id, text", ", "),
    "one.csv": "\n".join(["text", *CELLS]),
    "a.tsv": format_table("id\ttext", "\t"),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
@pytest.mark.parametrize("is_gzip", [False, True])
def test_read_rows_is_independent_of_file_format(tmp_path, name, is_gzip):
    path = tmp_path / (name + ".gz" * is_gzip)
    content = FILE_CONTENTS[name].encode()
    path.write_bytes(gzip.compress(content) if is_gzip else content)
    assert read_texts(path) == TEXTS


def test_read_rows_accepts_parquet_saved_datasets_and_collections(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    sources = [
        tmp_path / "a.parquet",
        tmp_path / "saved",
        dataset,
        dataset.to_pandas(),
        iter(TEXTS),
    ]
    assert [read_texts(source) for source in sources] == [TEXTS] * 5


def test_read_rows_parses_config_and_split_from_hub_name(monkeypatch):
    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *args, split: calls.append((*args, split)) or ROWS
    )
    assert read_texts("lab/rows") == read_texts("lab/rows:small:test") == TEXTS
    assert calls == [("lab/rows", "train"), ("lab/rows", "small", "test")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}\n', "are body. A row is `text`"),
        ("a.jsonl", b"[" * 100_000, "nests deeper"),
        ("a.jsonl", b"[" * 70 + b"]" * 70, "nests deeper"),
        ("a.json", b"[" * 100_000, "nests deeper"),
        ("a.json", b'[{"text": "a"}', "not valid JSON"),
        ("a.csv", b"body\nhello\n", "no header"),
        ("a.csv", b"text\nhello, world\n", "line 2: 2 cells under 1 columns"),
        ("a.csv", b'text\n"open\nnext\n', "double quotes"),
        ("a.csv", b"text,Text\na,b\n", "two columns named text"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Cannot read"),
        ("a.parquet", b"nonsense", "Cannot read"),
        ("a.pkl", b"", "Cannot infer the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_rows_reports_invalid_file(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LearnscopeError, match=message):
        list(read_rows(tmp_path / name, READ))


def test_read_rows_rejects_line_over_length_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_LINE_CHARACTERS", 10)
    (tmp_path / "a.txt").write_text("short\n" + "x" * 50)
    with pytest.raises(LearnscopeError, match="line 2 is over the limit"):
        read_texts(tmp_path / "a.txt")


def test_column_flag_overrides_standard_names():
    rows = [{"Body": "expected", "prompt": "a", "completion": "b"}]
    assert read_texts(rows, ReadSettings(text_column="body")) == ["expected"]
    with pytest.raises(LearnscopeError, match="no column `bdy`"):
        read_texts(rows, ReadSettings(text_column="bdy"))


@pytest.mark.parametrize("record", [None, 3, {"text": None}, {"text": " "}, {"text": ["a"]}])
def test_parse_row_rejects_unusable_record(record):
    with pytest.raises(UnusableRowError):
        parse_row(record, READ)
