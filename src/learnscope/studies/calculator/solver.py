"""Solves questions with a trained model.

This module evaluates arithmetic, creates the contexts that the model requests, and substitutes
results and copied spans. It never parses the question or selects a step.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from learnscope.errors import LearnscopeError, summarize_error
from learnscope.models.load import choose_device
from learnscope.progress import show_progress
from learnscope.settings.calculator import TrainSettings
from learnscope.storage.atomic import check_format, read_json
from learnscope.studies.calculator.examples import TREE_FORMATS
from learnscope.studies.calculator.linear import CALCULATOR
from learnscope.studies.calculator.network import POINTER_BASE, CharacterDecoder, Network
from learnscope.tooluse.decode import generate_with_tools
from learnscope.tooluse.tree import Step, run_trees

DEFAULT_MODEL = Path(__file__).parent / "default_model"
MODEL_FORMAT, SETTINGS_FILE, WEIGHTS_FILE = 1, "calculator.json", "model.safetensors"
MAX_QUESTION_LENGTH = 1000
_POINTER_PAIR = re.compile(f"[{chr(POINTER_BASE)}-\uf8ff]{{2}}")


@dataclass(frozen=True)
class Solution:
    answer: str | None
    error: str | None = None
    steps: list[Step] = field(default_factory=list)
    """Set by the tree formats."""
    parts: list[tuple[str, bool]] = field(default_factory=list)
    """Set by the other formats: consecutive `(text, is_tool_output)` pairs."""


class Solver:
    def __init__(self, model: str | Path | None = None, device: str | None = None) -> None:
        directory = Path(model or DEFAULT_MODEL).expanduser()
        weights_path, settings_path = directory / WEIGHTS_FILE, directory / SETTINGS_FILE
        if not weights_path.exists() or not settings_path.exists():
            raise LearnscopeError(f"{directory} has no finished `learnscope calculator train` run.")
        stored = read_json(settings_path)
        check_format(directory, stored["format"], MODEL_FORMAT)
        self.settings = TrainSettings.parse(stored["settings"])
        network = Network(self.settings)
        try:
            network.load_state_dict(load_file(weights_path))
        except (SafetensorError, RuntimeError) as error:
            message = f"{weights_path} is damaged: {summarize_error(error)}."
            raise LearnscopeError(message) from error
        self.decoder = CharacterDecoder(network.to(choose_device(device)).requires_grad_(False))

    def solve(self, questions: Sequence[str]) -> list[Solution]:
        for index, question in enumerate(questions):
            if len(question) > MAX_QUESTION_LENGTH:
                raise LearnscopeError(f"Question {index} exceeds {MAX_QUESTION_LENGTH} characters.")
        solve = self._solve_trees if self.settings.format in TREE_FORMATS else self._solve_linear
        chunks = show_progress(list(batched(questions, 1000)), "Solving", delay=1)
        return [solution for chunk in chunks for solution in solve(chunk)]

    def _solve_linear(self, questions: list[str]) -> list[Solution]:
        tools = [CALCULATOR] if self.settings.format in ("calculator", "symbolic") else []
        generations = generate_with_tools(
            self.decoder, questions, tools, max_new_tokens=400, batch_size=128
        )
        return [
            Solution(None if g.error else g.text.rpartition(";")[2], g.error, parts=g.parts)
            for g in generations
        ]

    def _solve_trees(self, questions: list[str]) -> list[Solution]:
        runs = run_trees(self._generate_steps, ["Q" + question for question in questions])
        return [Solution(run.result, run.error, run.steps) for run in runs]

    def _generate_steps(self, contexts: list[str]) -> list[str | None]:
        limit = 64 if self.settings.format == "pointer-tree" else 300
        outputs = generate_with_tools(self.decoder, contexts, max_new_tokens=limit, batch_size=128)
        return [
            None if output.error else _resolve_pointers(context, output.text)
            for context, output in zip(contexts, outputs, strict=True)
        ]


def _resolve_pointers(context: str, text: str) -> str:
    def copy_span(match: re.Match[str]) -> str:
        start, stop = (ord(pointer) - POINTER_BASE for pointer in match[0])
        return context[start:stop]

    return _POINTER_PAIR.sub(copy_span, text)
