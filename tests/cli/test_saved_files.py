"""Every command reads a spreadsheet's CSV export, and the readers enforce their size limits."""

import json
import resource
import subprocess
import sys

import pytest

import tiny
from learnscope.data.readers import MAX_LINE_CHARACTERS

TEXTS = [f"{text}, café" for text in tiny.generate_sentences(12)]
COMMANDS = [
    "finetune --model {model} --data {rows} --out {out}/run --epochs 1 --lr 0.01 --precision fp32",
    "index --model {out}/run --data {rows} --out {out}/index",
    "search {out}/index --queries {rows} --top 2 --rerank 4",
    "score --model {out}/run --data {rows} --queries {rows} --out {out}/scores",
    "select {out}/scores --top 3 --out {out}/top{suffix}",
    "validate {out}/scores --run {out}/run --out {out}/check --retrains 3 --removal-queries 0",
    "drift {model} {out}/run --data {rows} --keep {rows}",
    "audit {model} {out}/run --data {rows} --keep {rows} --probe {items} --out {out}/audit",
    "probe --model {model} --data {items}",
]


def run_all_commands(cli, model, rows, items, out):
    """Return every numeric literal that the commands print, except durations and file sizes."""
    literals = []
    for command in COMMANDS:
        command_line = command.format(
            model=model, rows=rows, items=items, out=out, suffix=rows.suffix
        )
        output = cli(*command_line.split(), "--json")
        for key in ("seconds", "bytes"):
            output.pop(key, None)
        json.loads(json.dumps(output), parse_float=literals.append, parse_int=literals.append)
    return literals


def test_commands_give_same_results_for_csv_export_and_jsonl(cli, gpt2, tmp_path):
    questions = [(f"{text} [MASK]", "cat", "dog") for text in TEXTS]
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])
    items = tiny.write_jsonl(
        tmp_path / "items.jsonl",
        [{"question": q, "choices": choices, "answer": "cat"} for q, *choices in questions],
    )
    tables = {
        "rows.csv": ["TEXT;", *(f"{text};" for text in TEXTS)],
        "items.csv": [
            "Question;Choice 1;Choice 2;Answer",
            *(";".join([*q, "cat"]) for q in questions),
        ],
    }
    for name, (header, first, *rest) in tables.items():
        lines = ["\ufeffMy export;", ";", header, first, ";", "", *rest, ""]
        (tmp_path / name).write_bytes("\r\n".join(lines).encode())
    csv_paths = (tmp_path / "rows.csv", tmp_path / "items.csv")
    actual = run_all_commands(cli, gpt2, *csv_paths, tmp_path / "csv")
    assert len(actual) > 500
    assert actual == run_all_commands(cli, gpt2, rows, items, tmp_path / "jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("long.jsonl", '{"text": "' + "a" * (MAX_LINE_CHARACTERS + 1) + '"}', "limit of"),
        ("long.json", '[{"text": "' + "a" * (MAX_LINE_CHARACTERS + 1) + '"}]', "limit of"),
        ("long.csv", 'text\n"' + "a\n" * (MAX_LINE_CHARACTERS // 2 + 1), "limit"),
        ("deep.jsonl", "[" * 1_000_000, "deeper than 64"),
        ("deep.json", "[" * 1_000_000, "deeper than 64"),
    ],
    ids=lambda value: value if "." in value[:12] else "",
)
def test_read_records_rejects_oversized_input_within_resource_limits(
    tmp_path, name, content, message
):
    def set_resource_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    (tmp_path / name).write_text(content)
    script = "import sys; from learnscope.data.readers import read_records; "
    script += "list(read_records(sys.argv[1], ['text']))"
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path / name],
        preexec_fn=set_resource_limits,
        capture_output=True,
        text=True,
    )
    last_line = process.stderr.splitlines()[-1]
    assert "LearnscopeError" in last_line and message in last_line
