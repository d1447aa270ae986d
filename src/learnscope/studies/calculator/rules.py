"""Generates the tree of steps that the model is trained on. Inference does not use these rules.

A context is a letter for the kind of step, then its arguments. The bag and the target have the
same list syntax, so the steps that parse lists are trained on long inputs although no question
has more than four draws. The other steps pass their lists on unchanged.
"""

import re

from learnscope.studies.calculator.network import POINTER_BASE
from learnscope.studies.calculator.questions import NUMBER_WORDS, Question

Fragment = str | tuple[int, int]
"""Literal text, or the `(start, stop)` of a span to copy from the context."""

STEP_NAMES = {
    "Q": "question",
    "O": "in order",
    "U": "in any order",
    "P": "ways in order",
    "M": "ways in any order",
    "C": "choose",
    "N": "count",
    "S": "size",
    "H": "first letter",
    "R": "rest",
}
_CHUNK_SIZE = 4
_TEMPLATES = {  # a and b are placeholders for the two arguments
    "O": "<[Pa|b]*([Sb]-[Sa])!/[Sb]!>",
    "U": "<[Ma|b]*[Sa]!*([Sb]-[Sa])!/[Sb]!>",
    "P": "<([N[Ha]|b]-[N[Ha]|[Ra]])*[P[Ra]|b]>",
    "M": "<[C[N[Ha]|b]|[N[Ha]|a]]*[M[Ra]|b]>",
    "C": "<a/b*[C<a-1>|<b-1>]>",
}
_TERM = re.compile(
    r"""['"]?(?P<key>[a-z])['"]?: (?P<value>\d+)"""
    r"""|(?P<count>\d+|(?!and )[a-z]{3,}) ['"]?(?P<letter>[a-z])\b['"]?"""
)


def build_root(question: Question) -> list[Fragment]:
    """Return the root's output. The target follows its keyword, and the bag follows `from`."""
    context = "Q" + question.text
    keyword = "sequence" if question.ordered else "picking|drawing|getting|exactly"
    pattern = rf"\b(?:{keyword}) ['\"]??({re.escape(question.target_text)})(?!\w)"
    target = re.search(pattern, context)
    bag_prefix = re.search(r" from (the bag |a bag of |the letters )?", context)
    assert target and bag_prefix
    start = context.index(question.bag_text, bag_prefix.end())
    bag_span = start, start + len(question.bag_text)
    return ["[O" if question.ordered else "[U", target.span(1), "|", bag_span, "]"]


def build_step(context: str) -> list[Fragment]:
    """Return the expected output of a non-root step."""
    kind, separator = context[0], context.find("|")
    if kind in _TEMPLATES:
        first, second = context[1:separator], context[separator + 1 :]
        if kind == "C" and "0" in (first, second):
            return ["1" if second == "0" else "0"]
        if not first:
            return ["1"]
        spans = {"a": (1, separator), "b": (separator + 1, len(context))}
        return [spans.get(character, character) for character in _TEMPLATES[kind]]
    start = separator + 1 if kind == "N" else 1
    terms = list(_TERM.finditer(context, start))
    if not terms:
        return _build_string_step(context, start)
    rest = (terms[1].start() if len(terms) > 1 else len(context), len(context))
    if kind in "HR":
        return [terms[0].span("key" if terms[0]["key"] else "letter") if kind == "H" else rest]
    if kind == "S":
        count = _get_count(terms[0])
        return ["<", count, "+[S", rest, "]>"] if len(terms) > 1 else [count]
    return [next((_get_count(t) for t in terms if context[1] == (t["key"] or t["letter"])), "0")]


def _build_string_step(context: str, start: int) -> list[Fragment]:
    """Count a string of letters recursively, with the calculator summing the counts."""
    kind, end = context[0], len(context)
    if kind in "HR":
        return [(1, 2) if kind == "H" else (2, end)]
    if kind == "S":
        stop = start + _CHUNK_SIZE
        return [f"<{_CHUNK_SIZE}+[S", (stop, end), "]>"] if stop < end else [str(end - start)]
    index = context.find(context[1], start)
    return ["0"] if index < 0 else ["<1+[N", (1, 3), (index + 1, end), "]>"]


def _get_count(term: re.Match[str]) -> Fragment:
    name = "value" if term["key"] else "count"
    return term.span(name) if term[name].isdigit() else str(NUMBER_WORDS.index(term[name]))


def render_output(context: str, output: list[Fragment], use_pointers: bool) -> str:
    """Render each span as two pointers with `use_pointers`, or else as its text."""
    return "".join(
        fragment if isinstance(fragment, str)
        else chr(POINTER_BASE + fragment[0]) + chr(POINTER_BASE + fragment[1]) if use_pointers
        else context[fragment[0] : fragment[1]]
        for fragment in output
    )  # fmt: skip
