"""Infers how a file's answers identify their choices: by text, by letter or by index."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from learnscope.data.values import UnusableRowError
from learnscope.errors import LearnscopeError
from learnscope.progress import log


@dataclass(frozen=True)
class Answer:
    indices: dict[str, int]
    """The choice index under each answer format that matches."""
    is_json_index: bool
    """Whether it is a JSON integer with text choices, which is zero-based by convention."""


def parse_answer(answer: Any, choices: Sequence[tuple[Any, Any]]) -> Answer:
    """Match `answer` against `choices`, which are `(label or None, text)` pairs."""
    if answer is None:
        raise UnusableRowError("it has no answer (name its column with --answer-column)")
    exact, texts = str(answer).strip(), [str(text).strip() for _, text in choices]
    folded, folded_texts = exact.casefold(), [text.casefold() for text in texts]
    indices = {}
    if folded in folded_texts:
        indices["text"] = texts.index(exact) if exact in texts else folded_texts.index(folded)
    labels = [str(label).casefold() for label, _ in choices]
    for letters in (list(ascii_lowercase[: len(texts)]), labels):
        if (letter := folded.strip("().")) in letters:
            indices["letter"] = letters.index(letter)
    if re.fullmatch(r"\d{1,4}(\.0)?", folded):
        candidates = {"index": int(float(folded)), "one-based": int(float(folded)) - 1}
        indices |= {name: index for name, index in candidates.items() if 0 <= index < len(texts)}
    if not indices:
        raise UnusableRowError(f"its answer {exact!r} is not one of its choices")
    has_text_choices = all(isinstance(text, str) and label is None for label, text in choices)
    return Answer(indices, type(answer) is int and has_text_choices)


def infer_formats(answers: Sequence[Answer], answer_format: str, source_name: str) -> list[str]:
    """Return the formats to try, in one order for the whole file so that `1` has one meaning."""
    if answer_format != "auto":
        return [answer_format]
    is_json_index = all(answer.is_json_index for answer in answers)
    priority = ["index"] * is_json_index + ["text", "letter", "index", "one-based"]
    match_counts = Counter(name for answer in answers for name in answer.indices)
    best = max(priority, key=lambda name: match_counts[name])
    ties = [name for name in priority if match_counts[name] == match_counts[best]]
    conflicts = [n for n in ties if any(a.indices.get(n) != a.indices.get(best) for a in answers)]
    if conflicts and best == "index" and not is_json_index:
        raise LearnscopeError(
            f"The answer indices of {source_name} could count from 0 or from 1. Pass "
            "--answer-format index or --answer-format one-based."
        )
    if conflicts and best != "letter":
        log.warning("Using --answer-format %s. The answers also match `%s`.", best, conflicts[0])
    return [best, "text", "letter"]
