"""Exact-match accuracy on a file of questions, or on generated questions with error categories."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from learnscope.data.readers import DataSource, get_source_name, read_records
from learnscope.data.values import get_column_value, is_blank
from learnscope.errors import LearnscopeError
from learnscope.stats import Estimate, estimate_proportion
from learnscope.studies.calculator import linear, rules
from learnscope.studies.calculator.examples import TREE_FORMATS, build_linear_solution
from learnscope.studies.calculator.questions import TRAINED_DRAWS, Question, generate_question
from learnscope.studies.calculator.solver import Solution, Solver
from learnscope.tooluse.calculator import CalculatorError, calculate

_MAX_LISTED_ERRORS = 20


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    interval: tuple[float | None, float | None]
    questions: int
    without_0_and_1: Estimate | None
    """Accuracy without the questions whose answer can be guessed."""
    mistakes: list[dict[str, Any]]

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.accuracy, *self.interval)


def read_questions(source: DataSource) -> list[tuple[str, str]]:
    """Read `(question, answer)` pairs from alternate lines of a text file, or from columns."""
    records, name = list(read_records(source, ("question",))), get_source_name(source)
    if name.lower().removesuffix(".gz").endswith(".txt"):
        lines = [record["text"] for record in records]
        pairs: list[tuple[Any, Any]] = list(zip_longest(lines[::2], lines[1::2]))
    else:
        pairs = [(get_column_value(r, "question"), get_column_value(r, "answer")) for r in records]
    if not pairs:
        raise LearnscopeError(f"{name} has no questions.")
    for row, (question, answer) in enumerate(pairs):
        try:
            if is_blank(question) or is_blank(answer):
                raise CalculatorError("a question or an answer is missing")
            pairs[row] = " ".join(str(question).split()), calculate(str(answer))
        except CalculatorError as error:
            raise LearnscopeError(
                f"{name}, question {row} (zero-based): {error}. Expected questions and their "
                "answers (fractions) on alternate lines, or `question` and `answer` columns."
            ) from None
    return pairs


def score_solutions(pairs: Sequence[tuple[str, str]], solutions: Sequence[Solution]) -> Evaluation:
    is_correct = [s.answer == answer for (_, answer), s in zip(pairs, solutions, strict=True)]
    nontrivial = [is_correct[i] for i, (_, answer) in enumerate(pairs) if answer not in ("0", "1")]
    errors = [
        {"row": row, "question": question, "answer": answer, "given": solutions[row].answer}
        for row, (question, answer) in enumerate(pairs)
        if not is_correct[row]
    ][:_MAX_LISTED_ERRORS]
    overall = estimate_proportion(is_correct)
    filtered = estimate_proportion(nontrivial) if nontrivial else None
    return Evaluation(overall.value, (overall.low, overall.high), len(pairs), filtered, errors)


def evaluate_file(data: DataSource, model: str | Path | None = None) -> Evaluation:
    pairs = read_questions(data)
    return score_solutions(pairs, Solver(model).solve([question for question, _ in pairs]))


def generate_test_set(draws: int, count: int, everyday: bool = False) -> list[Question]:
    """Alternate sequences and level sets. Use held-out bags if `draws` occurs in training."""
    rng = random.Random(f"test/{draws}/{everyday}")
    split: Any = "held-out" if draws in TRAINED_DRAWS else "any"
    return [generate_question(rng, draws, split, i % 2 == 0, everyday) for i in range(count)]


def evaluate_test_sets(
    solver: Solver, test_sets: Sequence[Sequence[Question]]
) -> tuple[list[Evaluation], Counter[str]]:
    """Score each set, and count incorrect answers by the category of their first incorrect step."""
    questions = [question for test_set in test_sets for question in test_set]
    solutions = solver.solve([question.text for question in questions])
    error_counts = Counter(
        _classify_error(solver, question, solution)
        for question, solution in zip(questions, solutions, strict=True)
        if solution.answer != str(question.answer)
    )
    remaining = iter(solutions)
    pair_sets = ([(q.text, str(q.answer)) for q in test_set] for test_set in test_sets)
    return [score_solutions(p, list(islice(remaining, len(p)))) for p in pair_sets], error_counts


def _classify_error(solver: Solver, question: Question, solution: Solution) -> str:
    if solver.settings.format not in TREE_FORMATS:
        spans = solution.parts, build_linear_solution(question, solver.settings.format)
        return linear.classify_error(*("".join(text for text, _ in s) for s in spans))
    for step in solution.steps:  # in pre-order, so every context up to the first error is valid
        output = rules.build_step(step.context) if step.depth else rules.build_root(question)
        if step.written != rules.render_output(step.context, output, use_pointers=False):
            if step.context[0] in "NS":
                return "miscount"
            return "missing factor" if step.written in ("0", "1") else "miscopy"
    return "unfinished"
