"""Exact arithmetic on fractions: + - * /, parentheses and factorial. No code is evaluated."""

import math
import re
from fractions import Fraction

from learnscope.errors import LearnscopeError

MAX_LENGTH = 10_000
MAX_DEPTH = 50
MAX_DIGITS = 1_000
"""The limit for every intermediate numerator and denominator."""
_MAGNITUDE_LIMIT = 10**MAX_DIGITS
_MAX_FACTORIAL = 449  # 450! exceeds MAX_DIGITS
_TOKEN = re.compile(r"[0-9]*\.[0-9]+|[0-9]+|\S")


class CalculatorError(LearnscopeError):
    """The expression is malformed, undefined, or exceeds a size limit."""


def calculate(expression: str) -> str:
    """Return the value of `expression` as an integer or a reduced fraction, such as `2/21`.

    Raises:
        CalculatorError: If `expression` is malformed, is undefined, or exceeds a size limit.
    """
    if len(expression) > MAX_LENGTH:
        raise CalculatorError(f"the expression is longer than {MAX_LENGTH} characters")
    parser = _Parser(expression)
    value = parser.parse_sum(0)
    if parser.tokens:
        raise CalculatorError(f"unexpected {parser.tokens[-1][:20]!r}")
    return str(value)


class _Parser:
    def __init__(self, expression: str) -> None:
        self.tokens = _TOKEN.findall(expression)[::-1]

    def accept_token(self, *expected: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in expected else None

    def parse_sum(self, depth: int) -> Fraction:
        value = self.parse_product(depth)
        while sign := self.accept_token("+", "-"):
            term = self.parse_product(depth)
            value = _check_digits(value + term if sign == "+" else value - term)
        return value

    def parse_product(self, depth: int) -> Fraction:
        value = self.parse_factor(depth)
        while operator := self.accept_token("*", "/"):
            factor = self.parse_factor(depth)
            if operator == "/" and not factor:
                raise CalculatorError("division by zero")
            value = _check_digits(value * factor if operator == "*" else value / factor)
        return value

    def parse_factor(self, depth: int) -> Fraction:
        is_negative = False
        while sign := self.accept_token("+", "-"):
            is_negative ^= sign == "-"
        value = self.parse_atom(depth)
        if self.accept_token("!"):
            if value.denominator != 1 or not 0 <= value <= _MAX_FACTORIAL:
                raise CalculatorError(f"factorial needs an integer from 0 to {_MAX_FACTORIAL}")
            value = Fraction(math.factorial(value.numerator))
        return -value if is_negative else value

    def parse_atom(self, depth: int) -> Fraction:
        if self.accept_token("("):
            if depth >= MAX_DEPTH:
                raise CalculatorError(f"parentheses nest deeper than {MAX_DEPTH}")
            value = self.parse_sum(depth + 1)
            if not self.accept_token(")"):
                raise CalculatorError("a parenthesis is not closed")
            return value
        if not self.tokens:
            raise CalculatorError("the expression ends unexpectedly")
        token = self.tokens.pop()
        if token[-1] not in "0123456789":
            raise CalculatorError(f"unexpected {token!r}")
        if len(token) > MAX_DIGITS:
            raise CalculatorError(f"a number has more than {MAX_DIGITS} digits")
        return Fraction(token)


def _check_digits(value: Fraction) -> Fraction:
    if max(abs(value.numerator), value.denominator) >= _MAGNITUDE_LIMIT:
        raise CalculatorError(f"a number has more than {MAX_DIGITS} digits")
    return value
