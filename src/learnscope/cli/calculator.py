"""`learnscope calculator train | solve | eval`"""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from learnscope.cli.output import Command, format_terminal_text, print_json, print_line, print_table
from learnscope.errors import LearnscopeError
from learnscope.settings.calculator import TrainSettings

if TYPE_CHECKING:
    from learnscope.studies.calculator.solver import Solution


@dataclass(frozen=True, kw_only=True)
class Train(TrainSettings, Command):
    """Train the character model on generated questions."""

    out: Path
    """The output directory. Repeat the command to resume."""

    def execute(self) -> None:
        from learnscope.studies.calculator.train import train_calculator

        results = train_calculator(self.out, **TrainSettings.extract_options(self))
        if self.json:
            return print_json(results)
        return print_line(
            f"Trained {results['parameters']:,} parameters for {results['steps']:,} steps, to a "
            f"loss of {results['final_loss']:.4f}. Model: {self.out}"
        )


@dataclass(frozen=True, kw_only=True)
class Solve(Command):
    """Solve one question, and show the steps."""

    question: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="QUESTION")]
    """Such as "What is the probability of the sequence 'kmk' when 3 letters are drawn without
    replacement from {k: 4, m: 2, t: 1}?" """
    model: Path | None = None
    """A directory written by `calculator train`. The default is the bundled model."""

    def execute(self) -> None:
        from learnscope.progress import log
        from learnscope.studies.calculator.scope import find_scope_warnings, normalize_question
        from learnscope.studies.calculator.solver import Solver

        question = normalize_question(self.question)
        (solution,) = Solver(self.model).solve([question])
        warnings = find_scope_warnings(question)
        if not re.fullmatch(r"-?\d+(/\d+)?", solution.answer or ""):
            reason = solution.error or "its output is not a fraction"
            raise LearnscopeError(" ".join([f"The model produced no answer: {reason}.", *warnings]))
        if self.json:
            return print_json(asdict(solution) | {"warnings": warnings})
        _print_steps(solution)
        print(f"Answer: {format_terminal_text(solution.answer)}", flush=True)
        for warning in warnings:
            log.warning("Outside the training distribution: %s", warning)
        return None


@dataclass(frozen=True, kw_only=True)
class Eval(Command):
    """Measure exact-match accuracy on a file of questions."""

    data: str
    """Questions and answers on alternate lines of a .txt file, as DeepMind's are, or as columns."""
    model: Path | None = None
    """A directory written by `calculator train`. The default is the bundled model."""

    def execute(self) -> None:
        from learnscope.studies.calculator.evaluate import evaluate_file

        result = evaluate_file(self.data, self.model)
        if self.json:
            return print_json(result)
        rows = [("Questions", str(result.questions)), ("Accuracy", f"{result.estimate:.2%}")]
        if result.without_0_and_1:
            rows.append(("Without answers 0 and 1", f"{result.without_0_and_1:.2%}"))
        print_table(("", ""), rows)
        if result.mistakes:
            header = ("Row", "Question", "Answer", "Prediction")
            print_table(header, [list(mistake.values()) for mistake in result.mistakes[:5]])
        return None


def _print_steps(solution: "Solution") -> None:
    from learnscope.studies.calculator.rules import STEP_NAMES

    print("The model generated each step. Calculator output is in «marks».")
    for step in solution.steps:
        kind = STEP_NAMES.get(step.context[:1], step.context[:1])
        result, arguments = step.result or "nothing", step.context[1:].replace("|", "; ")
        if step.calculations and step.written.startswith("<"):
            result = f"{step.calculations[-1][0]} = «{step.result}»"
        print("  " * step.depth + format_terminal_text(f"{kind}({arguments}) → {result}"))
    marked = "".join(f"«{text}»" if is_tool else text for text, is_tool in solution.parts)
    for line in marked.split(";") if marked else ():
        print_line(line)


CALCULATOR = {"train": Train, "solve": Solve, "eval": Eval}
