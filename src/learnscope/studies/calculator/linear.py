"""Solutions as one line of steps, separated by `;`. The last step is the answer."""

from collections import Counter

from learnscope.studies.calculator.questions import Question
from learnscope.tooluse.calculator import calculate
from learnscope.tooluse.tools import Tool

CALCULATOR = Tool(calculate, "=", (";",))


def build_steps(question: Question, symbolic: bool) -> list[str]:
    """Return the steps. Each calculation ends with `=`, for the calculator to complete."""
    letters = question.bag if " " in question.bag_text else question.bag_text
    bag = {letter: question.bag[letter] for letter in letters}  # in order of appearance
    target_counts, total = Counter(question.target), sum(bag.values())
    drawn = question.target if question.ordered else "".join(target_counts.elements())
    draws = [(index, letter, drawn[:index].count(letter)) for index, letter in enumerate(drawn)]
    steps = [" ".join(f"{letter}:{count}" for letter, count in bag.items())]
    steps.append("+".join(map(str, bag.values())) + "=")
    if symbolic:
        steps += [] if question.ordered else [drawn]
        steps.append(",".join(str(removed) for _, _, removed in draws))
        steps.append("*".join(f"({letter}|{drawn[:i]})" for i, letter, _ in draws))
        factors = [f"({bag[letter]}-{removed})/({total}-{i})" for i, letter, removed in draws]
    else:
        factors = [f"({max(0, bag[letter] - removed)}/{total - i})" for i, letter, removed in draws]
    steps.append("*".join(factors) + "=")
    if not question.ordered:
        repeats = "*".join(f"{count}!" for count in target_counts.values() if count > 1)
        orderings = f"{len(drawn)}!" + (f"/({repeats})" if repeats else "")
        steps += [f"{orderings}=", f"{calculate(orderings)}*{calculate('*'.join(factors))}="]
    return [*steps, str(question.answer)]


def classify_error(actual_text: str, expected_text: str) -> str:
    """Return the category of the first step of `actual_text` that differs from `expected_text`."""
    steps = zip(actual_text.split(";"), expected_text.split(";"), strict=False)
    for index, (actual, expected) in enumerate(steps):
        if actual == expected:
            continue
        has_correct_expression = "=" in actual and actual.split("=")[0] == expected.split("=")[0]
        if ";" not in expected_text or has_correct_expression:
            return "arithmetic"
        if actual.count("*") < expected.count("*") or actual.count(",") < expected.count(","):
            return "missing factor"
        return "miscount" if index == 0 or "," in expected else "miscopy"
    return "unfinished"
