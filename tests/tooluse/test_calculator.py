import math
import operator
from contextlib import suppress
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from learnscope.tooluse.calculator import MAX_DIGITS, CalculatorError, calculate

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
ATOMS = st.integers(0, 10**6).map(lambda n: (str(n), Fraction(n))) | st.integers(0, 25).map(
    lambda n: (f"{n}!", Fraction(math.factorial(n)))
)


def combine_expressions(children):
    def apply_operator(operation):
        (left, a), sign, (right, b) = operation
        if sign == "/" and not b:
            return f"-({left})", -a
        return f"({left}) {sign}({right})", OPERATORS[sign](a, b)

    return st.tuples(children, st.sampled_from(list(OPERATORS)), children).map(apply_operator)


@settings(max_examples=300)
@given(st.recursive(ATOMS, combine_expressions, max_leaves=12))
def test_calculate_matches_fraction_arithmetic(expression):
    text, value = expression
    assert calculate(text) == str(value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1+2*3", "7"),
        ("8/4/2", "1"),
        ("1-2-3", "-4"),
        ("-3!", "-6"),
        ("2*-3", "-6"),
        ("5!/(3!)", "20"),
        ("0.25+1/4", "1/2"),
        ("(1+2)!", "6"),
    ],
)
def test_calculate_applies_operator_precedence(text, value):
    assert calculate(text) == value


@pytest.mark.parametrize(
    "text",
    [
        "",
        "1/0",
        "(1",
        "1)",
        "1 2",
        "2**3",
        "3!!",
        "(1/2)!",
        "(-1)!",
        "450!",
        "449!*449!",
        "9" * 1001,
        "1+" * 5001,
        "(" * 51 + "1" + ")" * 51,
        "\u0663",
        "__import__('os')",
    ],
    ids=lambda text: text[:12],
)
def test_calculate_rejects_invalid_or_oversized_expression(text):
    with pytest.raises(CalculatorError):
        calculate(text)


@settings(max_examples=1500)
@given(st.text("0123456789+-*/()!. ", max_size=25) | st.text(max_size=8))
def test_calculate_returns_bounded_fraction_or_raises(text):
    with suppress(CalculatorError):
        assert abs(Fraction(calculate(text)).numerator) < 10**MAX_DIGITS
