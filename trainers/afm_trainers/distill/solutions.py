"""Reads a data set's worked solution: sentences, in which calculations may be marked, or one arithmetic expression."""

import ast
import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

MAX_EXPRESSION_CHARACTERS = 500

_MARKED = re.compile(r"<<([^<>=]*)=[^<>]*>>")
_FINAL_LINE = re.compile(r"^####[^\n]*\Z", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_ARITHMETIC = re.compile(r"[\d.+*/()\s-]+")
# On one line, because the dashes of a list of calculations would pass for minus signs.
_EQUATION = re.compile(r"(?:[A-Za-z]\w* *=)?([^=\n]+)(?:= *-?[\d.]+)?")
_THOUSANDS_SEPARATOR = re.compile(r",(?=\d{3}\b)")
_TYPED_SIGNS = str.maketrans("×÷−–", "*/--")
_OPERATORS: dict[type[ast.operator], tuple[str, Callable[[float, float], float]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
}


@dataclass(frozen=True)
class Solution:
    working: str
    """As a student would write it."""
    steps: int
    """Its sentences or its calculations, whichever are more."""
    code: str = ""
    """A program that makes its calculations, and prints the result of the last."""
    result: float | None = None
    """What that program prints."""
    is_expression: bool = False


@dataclass(frozen=True)
class _Calculation:
    tree: ast.expr
    value: float
    steps: list[str]


def read_solution(text: str) -> Solution | None:
    """None if it shows no working."""
    text = _FINAL_LINE.sub("", text.strip()).strip()
    equation = _EQUATION.fullmatch(text)
    if equation and (whole := _calculation(equation[1])):
        working = "\n".join(whole.steps) or plain_number(whole.value)
        return Solution(working, len(whole.steps), _program([whole]), whole.value, is_expression=True)
    if not (working := _MARKED.sub("", text).strip()):
        return None
    marked = _MARKED.findall(text)
    steps = max(len(marked), sum(bool(part.strip()) for part in _SENTENCE_END.split(working)))
    calculations = [found for found in map(_calculation, marked) if found]
    if not calculations or len(calculations) < len(marked):
        return Solution(working, steps)
    return Solution(working, steps, _program(calculations), calculations[-1].value)


def number_in(text: str) -> float | None:
    """If the text is nothing but a number, or an amount of money."""
    with suppress(ValueError):
        if math.isfinite(number := float(_THOUSANDS_SEPARATOR.sub("", text.strip().strip("$€£¥")))):
            return number
    return None


def plain_number(value: float) -> str:
    return f"{value:.15g}" if value.is_integer() else f"{value:.10g}"


def _calculation(expression: str) -> _Calculation | None:
    """Only the four basic operations are read, and nothing is executed."""
    expression = " ".join(expression.translate(_TYPED_SIGNS).split())
    if len(expression) <= MAX_EXPRESSION_CHARACTERS and _ARITHMETIC.fullmatch(expression):
        with suppress(SyntaxError, ValueError, ArithmeticError, RecursionError):
            steps: list[str] = []
            tree = ast.parse(expression, mode="eval").body
            if math.isfinite(value := _value_of(tree, steps)):
                return _Calculation(tree, value, steps)
    return None


def _value_of(node: ast.expr, steps: list[str]) -> float:
    """Adds a line to `steps` for each operation."""
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        # Repeated signs could nest deeper than `_program` can follow.
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=ast.Constant() | ast.BinOp()):
            return _value_of(node.operand, steps) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp() if type(node.op) in _OPERATORS:
            symbol, apply = _OPERATORS[type(node.op)]
            left, right = _value_of(node.left, steps), _value_of(node.right, steps)
            value = apply(left, right)
            steps.append(f"{plain_number(left)} {symbol} {plain_number(right)} = {plain_number(value)}")
            return value
    raise ValueError("It is not arithmetic")


def _program(calculations: list[_Calculation]) -> str:
    """An earlier result is used by its name, so that the student need not work it out."""
    names: dict[float, str] = {}

    class WithNames(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            value = _value_of(node, [])
            return ast.Name(names.get(value) or plain_number(value))

    lines = []
    for number, calculation in enumerate(calculations, 1):
        expression = ast.unparse(WithNames().visit(calculation.tree))
        lines.append(f"x{number} = {expression}" if number < len(calculations) else f"print({expression})")
        names[calculation.value] = f"x{number}"
    return "\n".join(lines)
