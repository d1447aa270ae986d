"""Variants of a task with its language removed, perturbed or reworded."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace

from learnscope.data.values import UnusableRowError
from learnscope.errors import LearnscopeError
from learnscope.probe.items import MASK, Item, normalize_mask

_NONSENSE_WORDS = ("blah", "ya", "foo", "snap", "woo", "boo", "da", "wee", "foe", "fee")


def build_choice_replacements(items: Sequence[Item]) -> dict[str, str]:
    """Map a closed set of choices to nonsense words. Open-ended choices are content, and stay."""
    choices = sorted({choice for item in items for choice in item.choices})
    is_closed_set = len(choices) <= len(_NONSENSE_WORDS)
    return dict(zip(choices, _NONSENSE_WORDS, strict=False)) if is_closed_set else {}


def remove_language(item: Item, replacements: dict[str, str]) -> Item:
    """Reduce the question to its arguments and its mask, in order: `15 [MASK] 20`."""
    words, start = [], 0
    for argument in item.arguments:
        match = re.compile(rf"(?<!\w){re.escape(argument)}(?!\w)").search(item.question, start)
        start = match.start() if match else start
        words.append((start, argument))
        start += len(argument)
    if MASK in item.question:
        words.append((item.question.index(MASK), MASK))
    question = " ".join(text for _, text in sorted(words, key=lambda word: word[0]))
    choices = tuple(replacements.get(choice, choice) for choice in item.choices)
    return replace(item, question=question, choices=choices)


def perturb_keywords(items: Sequence[Item], keywords: Sequence[str]) -> list[Item]:
    """Replace each keyword with a newly sampled nonsense word, so that no mapping is learnable."""
    pattern = re.compile(rf"(?<![\w\[])({'|'.join(map(re.escape, keywords))})(?!\w)", re.IGNORECASE)
    if not any(pattern.search(item.question) for item in items):
        raise LearnscopeError(f"No question contains any of --keywords {', '.join(keywords)}.")

    def perturb_question(question: str) -> str:
        rng = random.Random(question)
        return pattern.sub(lambda _: rng.choice(_NONSENSE_WORDS), question)

    return [replace(item, question=perturb_question(item.question)) for item in items]


def apply_wording(item: Item, template: str) -> Item:
    if not re.search(r"\{\d+\}", template) or re.search(r"\{(?!\d+\})", template):
        raise LearnscopeError(f"The wording {template!r} needs the placeholders {{0}}, {{1}} ...")
    try:
        question = re.sub(r"\{(\d+)\}", lambda match: item.arguments[int(match[1])], template)
        if MASK in item.question and MASK not in normalize_mask(question):
            raise UnusableRowError(f"it has no {MASK}")
        return replace(item, question=normalize_mask(question))
    except IndexError:
        raise LearnscopeError(
            f"The wording {template!r} needs more arguments than the {len(item.arguments)} of "
            f"row {item.row}. Extract them with --arguments. Placeholders start at {{0}}."
        ) from None
    except UnusableRowError as error:
        raise LearnscopeError(f"The wording {template!r} is invalid: {error}.") from None
