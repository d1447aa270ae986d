"""An infinite, seeded stream of training examples in one format."""

import random
from collections.abc import Iterator

from learnscope.settings.calculator import Format, TrainSettings
from learnscope.studies.calculator import linear, rules
from learnscope.studies.calculator.questions import TRAINED_DRAWS, Question, generate_question
from learnscope.tooluse.tools import insert_results
from learnscope.tooluse.tree import run_trees

Spans = list[tuple[str, bool]]
"""A completion as consecutive `(text, is_unscored)` pairs."""

TREE_FORMATS = ("tree", "pointer-tree")
# The probability of training on a step, by kind. The output of O, U, P and M never varies.
_SAMPLING_RATES = {"O": 0.05, "U": 0.05, "P": 0.04, "M": 0.04}
_SAMPLING_RATES |= {"Q": 0.35, "C": 0.1, "N": 0.33, "S": 0.2, "H": 0.12, "R": 0.12}


def build_linear_solution(question: Question, format_name: Format) -> Spans:
    if format_name == "answer":
        return [(str(question.answer), False)]
    steps = linear.build_steps(question, format_name == "symbolic")
    spans = insert_results(";".join(steps), [linear.CALCULATOR])
    return [(text, is_tool_output and format_name != "steps") for text, is_tool_output in spans]


def build_tree_solution(question: Question) -> dict[str, list[rules.Fragment]]:
    """Return the expected output for each context of the correct solution."""
    root = "Q" + question.text
    outputs = {root: rules.build_root(question)}

    def write_steps(contexts: list[str]) -> list[str]:
        outputs.update({c: rules.build_step(c) for c in contexts if c != root})
        return [rules.render_output(c, outputs[c], use_pointers=False) for c in contexts]

    (run,) = run_trees(write_steps, [root])
    assert run.result == str(question.answer)
    return outputs


def generate_examples(settings: TrainSettings, rng: random.Random) -> Iterator[tuple[str, Spans]]:
    while True:
        ordered, everyday = rng.random() < 0.5, rng.random() < settings.everyday_share
        question = generate_question(rng, rng.choice(TRAINED_DRAWS), "train", ordered, everyday)
        if settings.format not in TREE_FORMATS:
            yield question.text, build_linear_solution(question, settings.format)
            continue
        outputs = build_tree_solution(question)
        if settings.bag_drills:
            contexts = [kind + question.bag_text for kind in "HR"]
            outputs |= {context: rules.build_step(context) for context in contexts}
        for context, output in outputs.items():
            if rng.random() < _get_sampling_rate(context):
                text = rules.render_output(context, output, settings.format == "pointer-tree")
                yield context, [(text, False)]


def _get_sampling_rate(context: str) -> float:
    if context.startswith("C0"):  # rare, since it occurs only for impossible draws
        return 1.0
    is_lookup = context[0] == "N" and " " in context  # one step, whereas a string takes many
    return _SAMPLING_RATES[context[0]] * (3 if is_lookup else 1)
