import random
import re
from collections import Counter
from fractions import Fraction
from itertools import islice, permutations
from typing import get_args

import pytest
import torch

from learnscope import LearnscopeError, run_study
from learnscope.settings.calculator import Format, TrainSettings
from learnscope.studies.calculator import examples, linear, train
from learnscope.studies.calculator.network import CharacterDecoder, Network
from learnscope.studies.calculator.questions import Question, generate_question, get_split
from learnscope.studies.calculator.scope import find_scope_warnings
from learnscope.studies.calculator.solver import DEFAULT_MODEL

QUESTION = (
    "What is the probability of the sequence 'kmk' when 3 letters are drawn "
    "without replacement from {k: 4, m: 2, t: 1}?"
)


def generate_questions(count, draws, **options):
    rng = random.Random(0)
    return [
        generate_question(rng, rng.choice(draws), "any", n % 2 == 0, **options)
        for n in range(count)
    ]


def test_question_answer_matches_enumeration():
    small = [q for q in generate_questions(600, (2, 3, 4, 5)) if sum(q.bag.values()) <= 8]
    assert len(small) > 100
    for question in small:
        outcomes = list(permutations(Counter(question.bag).elements(), len(question.target)))
        normalize = tuple if question.ordered else sorted
        match_count = sum(normalize(outcome) == normalize(question.target) for outcome in outcomes)
        assert question.answer == Fraction(match_count, len(outcomes))


@pytest.mark.parametrize("everyday", [False, True])
def test_solutions_compute_answer_in_every_format(everyday):
    for question in generate_questions(300, range(2, 11), everyday=everyday):
        assert examples.build_tree_solution(question)  # it asserts the result
        for name in ("calculator", "symbolic"):
            computed = [
                text
                for text, is_tool_output in examples.build_linear_solution(question, name)
                if is_tool_output
            ]
            assert computed[-1] == str(question.answer)


def test_linear_solution_matches_published_example():
    question = Question({"d": 1, "s": 1, "g": 13}, "dsggg", False, "", "d: 1, s: 1, g: 13", "")
    text = "".join(span for span, _ in examples.build_linear_solution(question, "calculator"))
    assert (
        text == "d:1 s:1 g:13;1+1+13=15;(1/15)*(1/14)*(13/13)*(12/12)*(11/11)=1/210;"
        "5!/(3!)=20;20*1/210=2/21;2/21"
    )
    changes = [("g:13", "g:12"), ("*(11/11)", ""), ("(1/14)", "(1/13)"), ("=15", "=16")]
    categories = [linear.classify_error(text.replace(*change), text) for change in changes]
    assert categories == ["miscount", "missing factor", "miscopy", "arithmetic"]


def test_generate_examples_uses_only_training_draws_and_bags(monkeypatch):
    generated = []
    monkeypatch.setattr(
        examples,
        "generate_question",
        lambda *a: generated.append(generate_question(*a)) or generated[-1],
    )
    list(islice(examples.generate_examples(TrainSettings(), random.Random(0)), 2000))
    assert {len(question.target) for question in generated} == {2, 3, 4}
    assert {get_split(list(question.bag.values())) for question in generated} == {"train"}


def test_generate_question_matches_deepmind_templates_and_split(get_external_data_path):
    def extract_template(text):
        text = re.sub(r"from (\{.*\}|\w+)", "from B", text)
        return re.sub(r"sequence \w+|picking .*?(?= when|[.?])|\w+ letters", "X", text)

    templates = {extract_template(question.text) for question in generate_questions(200, (2, 3, 4))}
    for directory, split in (("train", "train"), ("interpolate", "held-out")):
        for path in get_external_data_path(f"probability/{directory}").iterdir():
            texts = path.read_text().splitlines()[:600:2]
            assert {extract_template(text) for text in texts} == templates
            bags = [list(map(int, re.findall(r": (\d+)", text))) for text in texts if "{" in text]
            assert {get_split(counts) for counts in bags} == {split}


def test_character_decoder_matches_full_forward_pass():
    torch.manual_seed(0)
    network = Network(TrainSettings(width=16, layers=2)).requires_grad_(False)
    decoder = CharacterDecoder(network)
    prompts = [decoder.encode_prompt(text) for text in ("a long question", "short", "middling")]
    decoder.start(prompts)
    decoder.step(torch.tensor([70, 71, 72]))
    decoder.keep(torch.tensor([1, 2]))
    actual = decoder.step(torch.tensor([130, 73]))[0]
    ids = torch.tensor([[*prompts[1], 71, 130]])
    hidden, prompt_mask = network(ids, ids[:, :2]), torch.arange(8)[None] < 6
    pointers = network.compute_pointer_logits(
        hidden, network.compute_pointer_keys(hidden, prompt_mask), prompt_mask
    )
    torch.testing.assert_close(
        actual[:134], torch.cat([network.output(hidden), pointers], 2)[0, -1, :134]
    )


def test_train_calculator_resumes_to_identical_weights(tmp_path, monkeypatch):
    options, step = {"budget": 0.025, "width": 16, "layers": 1}, train._Trainer._run_step
    monkeypatch.setattr(train, "_CHECKPOINT_STEPS", 2)
    train.train_calculator(tmp_path / "uninterrupted", **options)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            train._Trainer, "_run_step", lambda self, i: step(self, i) if i < 5 else 1 / 0
        )
        train.train_calculator(tmp_path / "resumed", **options)
    with pytest.raises(LearnscopeError, match="seed=0, not 1"):
        train.train_calculator(tmp_path / "resumed", seed=1, **options)
    train.train_calculator(tmp_path / "resumed", **options)
    uninterrupted, resumed = (
        (tmp_path / name / "model.safetensors").read_bytes()
        for name in ("uninterrupted", "resumed")
    )
    assert uninterrupted == resumed


def test_calculator_study_runs_every_format(tmp_path):
    options = {"budget": 0.004, "questions": 1, "seeds": [], "ablations": ["tally"], "workers": 1}
    runs = run_study("calculator", tmp_path, **options).results["runs"]
    assert list(runs) == [*get_args(Format), "pointer-tree-no-tally"]
    assert all(sum(run["mistakes"].values()) >= 7 for run in runs.values())


def test_solve_command_answers_with_bundled_model(cli):
    assert (DEFAULT_MODEL / "model.safetensors").stat().st_size <= 4e6
    result = cli("calculator", "solve", QUESTION, "--json")
    assert (result["answer"], result["warnings"]) == ("4/35", [])
    assert "= «4/35»" in cli("calculator", "solve", QUESTION.replace(": ", ":").replace(", ", ","))
    assert "produced no answer" in cli("calculator", "solve", "", fails=True)


@pytest.mark.parametrize("directory", ["interpolate", "extrapolate"])
def test_eval_command_scores_bundled_model_on_deepmind_questions(
    get_external_data_path, tmp_path, cli, directory
):
    files = get_external_data_path(f"probability/{directory}").iterdir()
    lines = [line for path in files for line in path.read_text().splitlines()[:200]]
    (tmp_path / "some.txt").write_text("\n".join(lines))
    assert cli("calculator", "eval", "--data", tmp_path / "some.txt", "--json")["accuracy"] >= 0.99
    (tmp_path / "some.txt").write_text("\n".join(lines[:-1]))
    assert "question 199" in cli("calculator", "eval", "--data", tmp_path / "some.txt", fails=True)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (("without", "with"), "without replacement"),
        (("3 letters", "2 letters"), "names 3"),
        (("k: 4", "k: 40"), "at most 20"),
        (("'kmk'", "'kmz'"), "no z"),
        (("sequence", "weather"), "unreliable"),
        (("when", "in any order when"), "other conditions"),
    ],
)
def test_find_scope_warnings_flags_out_of_scope_question(change, warning):
    assert warning in find_scope_warnings(QUESTION.replace(*change))[0]


def test_find_scope_warnings_accepts_training_questions():
    assert not [q.text for q in generate_questions(400, (2, 3, 4)) if find_scope_warnings(q.text)]
    everyday = [
        q.text
        for q in generate_questions(400, (3,), everyday=True)
        if re.search("(?i)(3|three) letters", q.text)
    ]
    assert not [text for text in everyday if find_scope_warnings(text)]
