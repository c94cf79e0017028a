"""Arithmetic, by walking the syntax tree. Whatever could be slow is sized up before it is computed."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from openagents import ToolError, tool
from openagents.builtins.python_source import parse_python

MAX_CHARS = 2000
MAX_DIGITS = 4000  # Python and JSON parsers refuse integers of over 4,300 digits
"""Digits of an integer in `calc`."""
MAX_FACTORIAL = 10_000
"""The largest argument of `factorial`, `comb` and `perm` in `calc`."""
TOO_BIG = 10**MAX_DIGITS
SPELLINGS = str.maketrans({"^": "**", "×": "*", "÷": "/", "−": "-", "（": "(", "）": ")", "\n": " ", "\r": " "})

Number = int | float


def _power(base: Number, exponent: Number) -> Any:
    if abs(base) > 1 and exponent > MAX_DIGITS / math.log10(abs(base)):
        raise OverflowError
    return base**exponent


def _round(number: Number, digits: int | None = None) -> Number:
    if digits is not None and abs(digits) > MAX_DIGITS:
        raise OverflowError
    return round(number, digits)


def _counting(function: Callable[..., int]) -> Callable[..., int]:
    def bounded(*numbers: int) -> int:
        if any(number > MAX_FACTORIAL for number in numbers):
            raise ToolError(f"The arguments of {function.__name__} are too large: the limit is {MAX_FACTORIAL:,}.")
        return function(*numbers)

    return bounded


def _lcm(*numbers: int) -> int:
    multiple = 1
    for number in numbers:
        multiple = int(_checked(math.lcm(multiple, number)))
    return multiple


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}
FROM_MATH = "sqrt cbrt exp log log2 log10 sin cos tan asin acos atan atan2 hypot degrees radians floor ceil gcd"
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in FROM_MATH.split()},
    **{function.__name__: _counting(function) for function in (math.factorial, math.comb, math.perm)},
    "abs": abs,
    "min": min,
    "max": max,
    "round": _round,
    "pow": _power,
    "lcm": _lcm,
    "ln": math.log,
}


@tool(idempotent=True, read_only=True)
def calc(expression: Annotated[str, Field(max_length=MAX_CHARS)]) -> Number:
    """Evaluate arithmetic: + - * / // % **, parentheses, pi, e, and functions such as sqrt, log, sin and round.

    Args:
        expression: For example "(1200 * 1.05**3) / 12". Angles are in radians. No units or thousands separators.
    """
    try:
        return _evaluate(parse_python(expression.translate(SPELLINGS).strip(), mode="eval").body)
    except SyntaxError as error:
        raise ToolError(f"This is not arithmetic: {error.msg}. Write it like 2 * (3 + 4).") from error
    except (RecursionError, MemoryError):
        raise ToolError("The expression is nested too deeply. Work it out in parts.") from None
    except OverflowError:
        raise ToolError(f"The result is too large: the limit is {MAX_DIGITS:,} digits, or 1e308 for a float.") from None
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except (ValueError, TypeError) as error:
        raise ToolError(f"This cannot be computed: {error}.") from error


def _evaluate(node: ast.expr) -> Number:
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return _checked(value)
        case ast.Name(name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return _checked(OPERATORS[type(sign)](_evaluate(operand)))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return _checked(OPERATORS[type(sign)](_evaluate(left), _evaluate(right)))
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            return _checked(FUNCTIONS[name](*map(_evaluate, arguments)))
        case ast.Tuple():
            raise ToolError("A comma only separates a function's arguments. Write numbers like 1234.5.")
    raise ToolError(
        f'"{ast.unparse(node):.100}" is not allowed. Use numbers, + - * / // % **, '
        f"{', '.join(CONSTANTS)} and these functions: {', '.join(sorted(FUNCTIONS))}."
    )


def _checked(value: Any) -> Number:
    if not isinstance(value, Number):
        raise ValueError("the result is not a real number")
    if not abs(value) < TOO_BIG:  # true of infinity and NaN too
        raise OverflowError
    return value
