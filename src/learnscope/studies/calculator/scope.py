"""Detects questions outside the training distribution. This never affects the answer."""

import re
from collections import Counter

from learnscope.studies.calculator import questions
from learnscope.studies.calculator.questions import NUMBER_WORDS, TRAINED_DRAWS

_NUMBER = rf"\d{{1,9}}|{'|'.join(reversed(NUMBER_WORDS))}"
_TERMS = rf"(?:\b(?:{_NUMBER}) [a-z]\b(?:, | and )?)+"
_BAG = re.compile(
    rf"from (?:the bag |a bag of |the letters )?(\{{[^}}]*\}}|{_TERMS}|(?!the |a )[a-z]+\b)"
)
_TARGET = re.compile(
    rf"sequence ([a-z]+)\b(?!,? [a-z]\b)|(?:picking|drawing|getting)(?: exactly)? ({_TERMS})"
)
_DRAWS = re.compile(rf"\b({_NUMBER}) letters?\b", re.IGNORECASE)
_OTHER_TASKS = re.compile(
    r"\b(at least|at most|more than|fewer than|of not|[a-z] or|order|then|first|last|given)\b"
)
_UNRECOGNIZED_WARNING = (
    "This matches no training template, so the answer is unreliable. Try: What is the "
    "probability of the sequence 'kmk' (or: of picking 2 k and 1 m) when 3 letters are drawn "
    "without replacement from {k: 4, m: 2, t: 1}?"
)


def normalize_question(question: str) -> str:
    """Convert quotes and spacing to those of the training text."""
    plain = question.translate(str.maketrans("\u2018\u2019\u201c\u201d", "''\"\""))
    spaced = " ".join(re.sub(r" ?([:,])", r"\1 ", plain).split())
    return spaced.replace("{ ", "{").replace(" }", "}")


def find_scope_warnings(question: str) -> list[str]:
    text = re.sub("['\"]", "", question)
    bag_match, target_match, draws_match = (p.search(text) for p in (_BAG, _TARGET, _DRAWS))
    bag = _parse_counts(bag_match[1]) if bag_match else None
    if not (bag and target_match and draws_match):
        return [_UNRECOGNIZED_WARNING]
    target, warnings = _parse_counts(target_match[1] or target_match[2]), []
    size, draws = target.total(), _parse_number(draws_match[1].lower())
    max_size, max_distinct = questions.MAX_BAG_SIZE, questions.MAX_DISTINCT_LETTERS
    if "without replacement" not in text or _OTHER_TASKS.search(text):
        warnings.append(
            "The model supports only an ordered sequence or an unordered set, "
            "drawn without replacement. It ignores other conditions."
        )
    if size != draws:
        warnings.append(f"This draws {draws} letters and names {size}. The answer is for {size}.")
    if size not in TRAINED_DRAWS:
        warnings.append(f"Trained on {TRAINED_DRAWS[0]} to {TRAINED_DRAWS[-1]} draws, not {size}.")
    if bag.total() > max_size or len(bag) > max_distinct:
        warnings.append(f"Training bags had at most {max_size} letters, {max_distinct} distinct.")
    if size > bag.total():
        warnings.append(f"The bag has only {bag.total()} letters to draw.")
    if missing := ", ".join(sorted(set(target) - set(bag))):
        warnings.append(f"The bag has no {missing}, which never occurs in training.")
    return warnings


def _parse_number(text: str) -> int:
    return int(text) if text.isdigit() else NUMBER_WORDS.index(text)


def _parse_counts(text: str) -> Counter[str]:
    if text.isalpha():
        return Counter(text)
    if text.startswith("{"):
        return Counter({letter: int(n) for letter, n in re.findall(r"\b([a-z]): (\d{1,9})", text)})
    terms = re.findall(rf"\b({_NUMBER}) ([a-z])\b", text)
    return Counter({letter: _parse_number(count) for count, letter in terms})
