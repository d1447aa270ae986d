"""Runs a tree of steps, each with a separate short context.

In a step's output, `[text]` is replaced by the result of a child step with context `text`, and
`<text>` by the tool's result, innermost first. The remaining text is the step's result, unless
it ends with `;`, in which case it is appended to the context and the step continues.
"""

import re
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

from learnscope.errors import LearnscopeError, summarize_error
from learnscope.tooluse.calculator import calculate

Writer = Callable[[list[str]], Sequence[str | None]]
"""Returns the model's output for each context, or None where generation did not finish."""

MAX_CHARACTERS = 10_000
_INNERMOST_CALL = re.compile(r"\[([^][<>]*)\]|<([^][<>]*)>")


@dataclass
class Step:
    context: str
    depth: int
    written: str = ""
    result: str = ""
    calculations: list[tuple[str, str]] = field(default_factory=list)
    """The `(expression, result)` of each tool call."""


@dataclass
class TreeRun:
    steps: list[Step] = field(default_factory=list)
    """In pre-order. A repeated context reuses its result and adds no step."""
    result: str | None = None
    error: str | None = None


def run_trees(
    write: Writer,
    roots: Sequence[str],
    tool: Callable[[str], object] = calculate,
    *,
    max_depth: int = 64,
    max_calls: int = 500,
) -> list[TreeRun]:
    """Evaluate the tree of each context in `roots`.

    Args:
        write: Generates the pending steps of all trees as a batch, each distinct context once.

    Returns:
        One run for each root. A tree that fails or exceeds a limit has `error` set.

    Raises:
        LearnscopeError: If `roots` is a string, or `write` returns the wrong number of outputs.
    """
    if isinstance(roots, str):
        raise LearnscopeError("`roots` must be a list of strings, not a string.")
    trees = [_Tree(tool, max_depth, max_calls) for _ in roots]
    generators = [tree.evaluate_root(root) for tree, root in zip(trees, roots, strict=True)]
    pending = {generator: next(generator, None) for generator in generators}
    outputs: dict[str | None, str | None] = {}
    while contexts := [c for c in dict.fromkeys(pending.values()) if c is not None]:
        texts = write(contexts)
        if isinstance(texts, str) or len(texts) != len(contexts):
            raise LearnscopeError("`write` must return a list with one string for each context.")
        outputs.update(zip(contexts, texts, strict=True))
        for generator in list(pending):
            try:
                while pending[generator] in outputs:
                    pending[generator] = generator.send(outputs[pending[generator]])
            except StopIteration:
                del pending[generator]
    return [tree.run for tree in trees]


@dataclass
class _Tree:
    tool: Callable[[str], object]
    max_depth: int
    remaining_calls: int
    run: TreeRun = field(default_factory=TreeRun)
    results: dict[str, str] = field(default_factory=dict)

    def evaluate_root(self, root: str) -> Generator[str, str | None, None]:
        """Yield each context that needs generating, and receive its output."""
        try:
            self.run.result = yield from self._evaluate_step(root, 0)
        except LearnscopeError as error:
            self.run.error = str(error)

    def _evaluate_step(self, context: str, depth: int) -> Generator[str, str | None, str]:
        self.remaining_calls -= 1
        if depth > self.max_depth or self.remaining_calls < 0:
            limit = "max_calls" if self.remaining_calls < 0 else "max_depth"
            raise LearnscopeError(f"the tree exceeded `{limit}`")
        if context in self.results:
            return self.results[context]
        self.run.steps.append(step := Step(context, depth))
        text = yield context
        if text is None:
            raise LearnscopeError("a step did not finish")
        step.written = text
        while match := _INNERMOST_CALL.search(text):
            if match[1] is not None:
                value = yield from self._evaluate_step(match[1], depth + 1)
            else:
                value = self._call_tool(step, match[2])
            text = text[: match.start()] + value + text[match.end() :]
            if len(text) > MAX_CHARACTERS:
                raise LearnscopeError(f"a step exceeded {MAX_CHARACTERS} characters")
        if re.search(r"[][<>]", text):
            raise LearnscopeError("a step's brackets do not match")
        if text.endswith(";"):
            text = yield from self._evaluate_step(context + text, depth + 1)
        step.result = self.results[context] = text
        return text

    def _call_tool(self, step: Step, expression: str) -> str:
        try:
            value = str(self.tool(expression))
        except Exception as error:  # `tool` is user code
            raise LearnscopeError(f"the tool failed: {summarize_error(error)}") from error
        if re.search(r"[][<>]", value):
            raise LearnscopeError("the tool's result contains a bracket, which is call syntax")
        step.calculations.append((expression, value))
        return value
