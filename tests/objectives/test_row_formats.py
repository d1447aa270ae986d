"""Each way that users write a row scores the same tokens as its canonical form."""

import csv
import json

import pytest

import tiny
import trainers
from learnscope import LearnscopeError, load_model
from learnscope.data.examples import IGNORE_INDEX
from learnscope.objectives.encoding import RowEncoder
from learnscope.settings.base import ReadSettings
from trainers import CALLS, TOOLS, build_turn

USER, REPLY, OTHER = (
    build_turn("user", "cat"),
    build_turn("assistant", "sat"),
    build_turn("assistant", "ran"),
)
SYSTEM, CALL = build_turn("system", "big"), build_turn("assistant", "", tool_calls=CALLS)
PAIR = {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]}


@pytest.fixture(scope="module")
def model():
    return load_model(
        tiny.build_module("llama", max_position_embeddings=512),
        tokenizer=trainers.build_tokenizer(),
    )


def encode(model, source, **options):
    source = [source] if isinstance(source, dict) else source
    return RowEncoder(model, ReadSettings.parse(options), model).read_examples(source)[0][0]


def describe(model, example):
    """Return the objective, and each sequence's input text and scored text."""
    assert example.problem is None
    decode = model.tokenizer.decode
    texts = [
        (decode(s.inputs), decode(s.targets[s.targets != IGNORE_INDEX])) for s in example.segments
    ]
    return example.objective.name, texts


def build_sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    ("row", "canonical"),
    [
        (
            {"conversations": build_sharegpt(("human", "cat"), ("gpt", "sat")), "system": "big"},
            [SYSTEM, USER, REPLY],
        ),
        (
            {
                "conversations": build_sharegpt(
                    ("human", "cat"),
                    ("function_call", json.dumps(CALLS[0]["function"])),
                    ("observation", "sky"),
                    ("gpt", "sat"),
                ),
                "tools": json.dumps(TOOLS),
            },
            {"messages": [USER, CALL, build_turn("tool", "sky"), REPLY], "tools": TOOLS},
        ),
        (
            {"messages": [USER, build_turn("assistant", [{"type": "text", "value": "sat"}])]},
            [USER, REPLY],
        ),
        (
            {
                "instruction": "cat",
                "input": "dog",
                "output": "sat",
                "system": "big",
                "history": [["cat", "ran"]],
            },
            [SYSTEM, USER, OTHER, build_turn("user", "cat\n\ndog"), REPLY],
        ),
        (
            {"instruction": "cat", "context": "dog", "response": "sat", "category": "qa"},
            [build_turn("user", "cat\n\ndog"), REPLY],
        ),
        ({"instruction": "cat", "input": "", "output": "sat"}, [USER, REPLY]),
        ({"instruction": "cat", "output": "sat", "text": "cat sat"}, [USER, REPLY]),
        (
            {"prompt": "cat", "input": "dog", "output": "sat"},
            [build_turn("user", "cat\n\ndog"), REPLY],
        ),
        ({"system_prompt": "big", "question": "cat", "response": "sat"}, [SYSTEM, USER, REPLY]),
        (
            {"instruction": "cat", "output": "sat", "kto_tag": False},
            {"prompt": [USER], "completion": [REPLY], "label": False},
        ),
        ({"Question": "cat", "Answer": "sat"}, [USER, REPLY]),
        ({"question": "cat", "completion": "sat"}, [USER, REPLY]),
        ({"prompt": "cat", "text": "sat"}, [USER, REPLY]),
        (
            {"messages": [USER, OTHER | {"weight": 0}, USER, REPLY]},
            {"prompt": [USER, OTHER, USER], "completion": [REPLY]},
        ),
        ({"messages": [USER], "chosen": REPLY, "rejected": OTHER}, PAIR),
        (
            {
                "messages": [USER, REPLY],
                "prompt": "cat",
                "chosen": [USER, REPLY],
                "rejected": [USER, OTHER],
            },
            PAIR,
        ),
        (
            {
                "conversations": build_sharegpt(("human", "cat")),
                "chosen": {"from": "gpt", "value": "sat"},
                "rejected": {"from": "gpt", "value": "ran"},
            },
            PAIR,
        ),
        (
            {"messages": [USER, REPLY], "label": "FALSE"},
            {"prompt": [USER], "completion": [REPLY], "label": False},
        ),
    ],
)
def test_row_equals_its_canonical_form_in_json_and_csv(model, tmp_path, row, canonical):
    canonical = canonical if isinstance(canonical, dict) else {"messages": canonical}
    expected = describe(model, encode(model, canonical))
    assert describe(model, encode(model, row)) == expected
    with (tmp_path / "rows.csv").open("w", newline="") as stream:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        csv.writer(stream, delimiter=";").writerows([["My rows"], row, [], cells])
    assert describe(model, encode(model, tmp_path / "rows.csv")) == expected


def test_default_mask_has_reasoning_calls_and_the_end_of_turn(model):
    row = {
        "messages": [USER, CALL | {"reasoning_content": "sea"}, build_turn("tool", "sky"), REPLY]
    }
    call = json.dumps(CALLS[0]["function"])
    assert describe(model, encode(model, row))[1][0][1] == f"[sea]({call})<|end|>sat<|end|>"
    assert (
        describe(model, encode(model, row, loss_mask="text", learn_to_stop=False))[1][0][1] == "sat"
    )


def test_column_flags_keep_the_other_columns(model):
    row = {"instruction": "cat", "input": "dog", "output": "sat", "system": "big"}
    flagged = encode(model, row, prompt_column="instruction", completion_column="output")
    assert describe(model, flagged) == describe(model, encode(model, row))


def test_completion_without_a_known_prompt_names_the_columns(model):
    with pytest.raises(LearnscopeError, match="are ask, reply, and none is known as the prompt"):
        encode(model, {"ask": "cat", "reply": "sat"}, completion_column="reply")


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("born in", "Lisbon", " Lisbon"),
        ("where?", "far", " far"),
        ("2+2=", "4", "4"),
        ("trip:", '{"from": "sea"}', '{"from": "sea"}'),
        ("生于", "里", "里"),
        ("a ", "cat", " cat"),
    ],
)
def test_plain_completion_gets_its_missing_space(model, prompt, completion, expected):
    example = encode(model, {"prompt": prompt, "completion": completion}, chat_template=False)
    assert describe(model, example)[1][0][1] == f"{expected}<|end|>"


def test_packed_row_is_its_examples(model):
    row = {
        "input_ids": [7, 8, 9, 10, 11, 12],
        "completion_mask": [0, 0, 1, 0, 1, 1],
        "seq_lengths": [3, 3],
    }
    segments = [(s.inputs.tolist(), s.targets.tolist()) for s in encode(model, row).segments]
    assert segments == [([7, 8], [IGNORE_INDEX, 9]), ([10, 11], [11, 12])]
    assert "seq_lengths" in encode(model, row | {"seq_lengths": [3, 2]}).problem


@pytest.mark.parametrize(
    ("call_template", "expected"),
    [
        ("{{ '(' + call.function.arguments + ')' }}", '({"a": "far"})<|end|>sat<|end|>'),
        ("{{ 1 // 0 }}", None),
    ],
)
def test_template_that_needs_string_arguments_works_and_a_failing_one_names_the_row(
    call_template, expected
):
    tokenizer = trainers.build_tokenizer()
    tokenizer.chat_template = trainers.TEMPLATE.replace(
        "({{ call.function | tojson }})", call_template
    )
    model = load_model(tiny.build_module("llama"), tokenizer=tokenizer)
    example = encode(model, {"messages": [USER, CALL, build_turn("tool", "sky"), REPLY]})
    if expected:
        assert describe(model, example)[1][0][1] == expected
    else:
        assert "chat template rejects it" in example.problem


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([PAIR], {"loss_type": "sppo_hard"}, "loss type `sppo_hard` is not supported"),
        ([PAIR], {"loss_options": "gamma=2"}, "`gamma=2` is not"),
        ([PAIR], {"objective": "reward"}, "does not apply to this causal model"),
        ([{"text": "cat sat"}], {"beta": 0.1}, "sft objective has no --beta"),
        ([{"prompt": "a", "completion": "b", "label": n} for n in (2, 1)], {}, "Only some values"),
        ([{"text": "cat sat", "w": "x"}], {"weight_column": "w"}, "Row 0 has no weight"),
    ],
)
def test_loss_that_cannot_be_honored_is_refused(model, rows, options, message):
    with pytest.raises(LearnscopeError, match=message):
        encode(model, rows, **options)


@pytest.mark.parametrize(
    ("column", "value", "expected"), [("label", "False", False), ("advantage", "\u22120,25", -0.25)]
)
def test_row_with_a_blank_loss_column_is_skipped_and_not_scored_as_sft(
    model, column, value, expected
):
    rows = [{"prompt": "cat", "completion": " sat", column: cell} for cell in ("", value)]
    blank, filled = RowEncoder(model, ReadSettings(), model).read_examples(rows)[0]
    assert f"`{column}`" in blank.problem and filled.loss_inputs[column] == expected
