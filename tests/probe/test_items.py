import pytest

from learnscope import LearnscopeError
from learnscope.probe import controls
from learnscope.probe.items import Item, read_items
from learnscope.settings.probe import ProbeSettings

Q1, Q2 = "The sky is [MASK].", "Grass is [MASK]."
EXPECTED = [(Q1, ("red", "blue"), 1), (Q2, ("green", "red"), 0)]


def parse_items(source, **options):
    items = read_items(source, ProbeSettings.parse(options))
    return [item.problem or (item.question, item.choices, item.answer) for item in items]


def build_rows(first, second):
    pairs = zip(EXPECTED, (first, second), strict=True)
    return [{"question": q, "choices": list(c), "answer": answer} for (q, c, _), answer in pairs]


@pytest.mark.parametrize(
    "answers",
    [("blue", "green"), (" Blue", "GREEN"), ("B", "a"), (1, 0), ("1", "0"), (2, 1), ("blue", "A")],
)
def test_read_items_accepts_text_letter_or_index_answers(answers):
    assert parse_items(build_rows(*answers)) == EXPECTED


def test_read_items_accepts_olmpics_layout():
    records = [
        {
            "answerKey": "AB"[answer],
            "question": {
                "stem": f"{q} ",
                "choices": [
                    {"label": label, "text": text} for label, text in zip("AB", c, strict=True)
                ],
            },
        }
        for q, c, answer in EXPECTED
    ]
    assert parse_items(records) == EXPECTED


@pytest.mark.parametrize(
    "content",
    [
        f"Question;A;B;C;Answer\n{Q1};red;blue;;B\n\n{Q2};green;red;;A",
        f"My quiz\nquestion,choice_1,choice_2,answer\n{Q1},red,blue,2\n{Q2},green,red,1",
        f"question,Option B,Option A,answer\n{Q1},blue,red,blue\n{Q2},red,green,green",
        "question,choices,answer\nThe sky is ____.,red|blue,1\nGrass is <mask>.,green | red,0",
    ],
)
def test_read_items_accepts_table_layouts(tmp_path, content):
    (tmp_path / "quiz.csv").write_text(content)
    assert parse_items(tmp_path / "quiz.csv") == EXPECTED


def test_read_items_resolves_numeric_choices():
    def parse_answer(choices, answer, **options):
        return parse_items([{"question": Q1, "choices": choices, "answer": answer}], **options)[0][
            2
        ]

    assert (
        parse_answer(["1", "2"], "1"),
        parse_answer(["1", "2"], 1),
        parse_answer([1962, 1964], 1964),
    ) == (0, 1, 1)
    assert parse_answer(["1", "2"], 1, answer_format="text") == 0


def test_read_items_rejects_ambiguous_index_base():
    with pytest.raises(LearnscopeError, match="from 0 or from 1"):
        parse_items(build_rows("1", "1"))
    assert parse_items(build_rows("1", "1"), answer_format="one-based")[0][2] == 0
    assert parse_items([{"question": Q1, "choices": [2, 3, 1], "answer": 2}])[0][2] == 0


def test_read_items_reports_problem_for_each_invalid_row():
    valid = build_rows("blue", "green")[0]
    overrides = [
        {"question": "[MASK] [MASK]"},
        {"answer": "pink"},
        {"choices": ["blue", "blue"]},
        {"choices": ["blue"]},
    ]
    problems = parse_items([valid, *(valid | override for override in overrides), None])
    reasons = [
        "more than one mask",
        "not one of its choices",
        "are the same",
        "two choices",
        "empty",
    ]
    assert all(reason in problem for reason, problem in zip(reasons, problems[1:], strict=True))
    with pytest.raises(LearnscopeError, match=r"are text\. An item has"):
        parse_items([{"text": "hello"}])


def test_controls_transform_question():
    item = Item(
        0, "A 15 year old is [MASK] in age than one of 20.", ("older", "younger"), 1, ("15", "20")
    )
    reduced = controls.remove_language(item, controls.build_choice_replacements([item]))
    assert (reduced.question, reduced.choices, reduced.answer) == (
        "15 [MASK] 20",
        ("blah", "ya"),
        1,
    )
    words = controls.perturb_keywords([item], ["age", "THAN"])[0].question.split()
    assert [a for a, b in zip(item.question.split(), words, strict=True) if a != b] == [
        "age",
        "than",
    ]
    assert controls.apply_wording(item, "{1} vs {0}: ___").question == "20 vs 15: [MASK]"
