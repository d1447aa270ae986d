"""Tools, and training rows that call them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from learnscope.errors import LearnscopeError, summarize_error


@dataclass(frozen=True)
class Tool:
    """Calls `function` on the generated text between the last of `separators` and `trigger`."""

    function: Callable[[str], object]
    trigger: str = "="
    separators: tuple[str, ...] = ("\n", ";")
    closing: str = ""
    """Text that is forced after the result, such as a closing tag."""

    def __post_init__(self) -> None:
        if not callable(self.function) or not isinstance(self.trigger, str) or not self.trigger:
            raise LearnscopeError('Tool takes a function and a trigger: Tool(calculate, "=").')
        if isinstance(self.separators, str):
            object.__setattr__(self, "separators", (self.separators,))

    def compute_result(self, text: str) -> str:
        """Return the string to force after `text`, which ends with the trigger."""
        text = text.removesuffix(self.trigger)
        starts = [text.rfind(s) + len(s) for s in self.separators if s in text]
        argument = text[max(starts, default=0) :]
        try:
            return f"{self.function(argument)}{self.closing}"
        except Exception as error:  # `function` is user code
            message = f"the tool failed on {argument[:60]!r}: {summarize_error(error)}"
            raise LearnscopeError(message) from error


def normalize_tools(tools: Tool | Sequence[Tool]) -> list[Tool]:
    tools = list(tools) if isinstance(tools, Sequence) else [tools]
    if not all(isinstance(tool, Tool) for tool in tools):
        raise LearnscopeError('`tools` must be Tool objects, such as Tool(calculate, "=").')
    return tools


def find_trigger(text: str, tools: Sequence[Tool]) -> tuple[int, Tool] | None:
    """Return the end offset of the first trigger in `text`, and its tool."""
    matches = [(text.index(t.trigger) + len(t.trigger), t) for t in tools if t.trigger in text]
    return min(matches, key=lambda match: match[0], default=None)


def insert_results(text: str, tools: Sequence[Tool]) -> list[tuple[str, bool]]:
    """Call the tool at each trigger in `text`, and return `(text, is_tool_output)` spans."""
    spans, prefix = [], ""
    while trigger := find_trigger(text, tools):
        end, tool = trigger
        result = tool.compute_result(prefix + text[:end])
        spans += [(text[:end], False), (result, True)]
        prefix, text = prefix + text[:end] + result, text[end:]
    return [*spans, (text, False)]


def training_row(prompt: str, completion: str, tools: Tool | Sequence[Tool]) -> dict[str, object]:
    """Build a row for `finetune`, with a tool's result after each trigger in `completion`.

    Returns:
        `prompt`, `completion`, and `unscored`: the results' character ranges, which have no loss.

    Raises:
        LearnscopeError: If a tool fails, or `completion` already contains a result.
    """
    spans, unscored, text = insert_results(completion, normalize_tools(tools)), [], ""
    for (span, is_tool_output), (following, _) in pairwise([*spans, ("", False)]):
        if is_tool_output and span and re.match(rf"\s*{re.escape(span)}(?!\w)", following):
            raise LearnscopeError(f"Remove the result {span!r} from {completion[:60]!r}.")
        if is_tool_output:
            unscored.append([len(text), len(text) + len(span)])
        text += span
    return {"prompt": prompt, "completion": text, "unscored": unscored}
