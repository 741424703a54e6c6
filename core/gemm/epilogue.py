"""The epilogue, which turns a sum over K into an element of D, as a small expression.

This is its one definition. Each of these layers reads it in its own way:

| Reader | Makes of it |
|---|---|
| `gemm.verification` | Its value in NumPy, and the bound on its error |
| `gemm.torch` | The gradient, from `derivative` |
| `gemm_kit` | One line of C++, for every kernel |

A new activation is a line of `FORMULAS` and its name in `Activation`. One that reads `UP` is a gate: it pairs
the two halves of the columns. A new `Function` also needs a form in each of the three readers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gemm.errors import InvalidInput
from gemm.operands import ADDENDS, SCALES

__all__ = [
    "ACTIVATIONS",
    "GATES",
    "Activation",
    "Add",
    "Apply",
    "Constant",
    "Epilogue",
    "Expression",
    "Function",
    "Multiply",
    "Variable",
    "epilogue_of",
    "sigmoid",
]


class Expression:
    """A formula for one element. `+`, `-`, `*` and calls of a `Function` build larger ones."""

    def __add__(self, other: Expression | float) -> Expression:
        right = _expression(other)
        return self if right == _ZERO else right if self == _ZERO else Add(self, right)

    def __mul__(self, other: Expression | float) -> Expression:
        right = _expression(other)
        if _ZERO in (self, right):
            return _ZERO
        return self if right == _ONE else right if self == _ONE else Multiply(self, right)

    def __sub__(self, other: Expression | float) -> Expression:
        return self + -1 * _expression(other)

    def __radd__(self, other: float) -> Expression:
        return Constant(other) + self

    def __rmul__(self, other: float) -> Expression:
        return Constant(other) * self

    def __rsub__(self, other: float) -> Expression:
        return Constant(other) - self


@dataclass(frozen=True)
class Constant(Expression):
    value: float


@dataclass(frozen=True)
class Variable(Expression):
    name: str


@dataclass(frozen=True)
class Add(Expression):
    left: Expression
    right: Expression


@dataclass(frozen=True)
class Multiply(Expression):
    left: Expression
    right: Expression


@dataclass(frozen=True)
class Apply(Expression):
    function: Function
    argument: Expression
    #: The function's further arguments, such as a limit.
    constants: tuple[float, ...] = ()


@dataclass(frozen=True)
class Function:
    """A primitive. Each is monotonic on either side of zero, which the error bound relies on."""

    name: str
    slope: Callable[..., Expression] = field(repr=False, compare=False)
    #: 0 if it is exact. Otherwise its values lie in [0, 1], and it may be off by this many unit roundoffs,
    #: which leaves room for a few roundings in its argument.
    roundings: int = 0

    def __call__(self, argument: Expression, *constants: float) -> Expression:
        return Apply(self, argument, constants)


def _expression(value: Expression | float) -> Expression:
    return value if isinstance(value, Expression) else Constant(value)


def parts(expression: Expression) -> Iterator[Expression]:
    """The expression, and all that it is made of."""
    yield expression
    for part in vars(expression).values():
        if isinstance(part, Expression):
            yield from parts(part)


_ZERO, _ONE = Constant(0), Constant(1)

#: These two keep NaN. `at_most` is for a gate with a limit, which no built-in formula has.
relu: Function = Function("relu", lambda x: step(x))
at_most: Function = Function("at_most", lambda x, limit: 1 - step(x - limit))
sigmoid: Function = Function("sigmoid", lambda x: sigmoid(x) * (1 - sigmoid(x)), roundings=7)
normal_cdf: Function = Function("normal_cdf", lambda x: normal_pdf(x), roundings=7)
#: These two arise only in derivatives. `step` is 1 above zero, and otherwise 0.
step: Function = Function("step", lambda x: _ZERO)
normal_pdf: Function = Function("normal_pdf", lambda x: -1 * x * normal_pdf(x), roundings=7)

#: The argument of an activation. A gate takes it from the first half of the columns, and `UP` from the other.
Z, UP = Variable("z"), Variable("up")
#: The gradient of a gate's result.
UPSTREAM = Variable("upstream")

#: The usual form of "gelu_tanh" has (1 + tanh(√(2/π)·t)) / 2, which is the sigmoid of this times t.
_TANH_GAIN = math.sqrt(8 / math.pi)
_GELU_TANH = Z * sigmoid(Z * (Z * Z * (0.044715 * _TANH_GAIN) + _TANH_GAIN))

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "relu2", "swiglu", "geglu", "geglu_tanh"]

FORMULAS: Mapping[Activation, Expression] = {
    "relu": relu(Z),
    "gelu": Z * normal_cdf(Z),
    "gelu_tanh": _GELU_TANH,
    "silu": Z * sigmoid(Z),
    "relu2": relu(Z) * relu(Z),
    "swiglu": Z * sigmoid(Z) * UP,
    "geglu": Z * normal_cdf(Z) * UP,
    "geglu_tanh": _GELU_TANH * UP,
}

#: Those that make one column of D from two, and those that take each element alone.
GATES: tuple[Activation, ...] = tuple(name for name, formula in FORMULAS.items() if UP in parts(formula))
ACTIVATIONS: tuple[Activation, ...] = tuple(name for name in FORMULAS if name not in GATES)

#: The variables that an epilogue may do without. `sum` is always there, and `beta` comes with `c`.
TERMS = frozenset({"alpha", *(role.name for role in SCALES + ADDENDS)})


@dataclass(frozen=True)
class Epilogue:
    """D = activation(z), where z = sum · scale_a · scale_b · alpha + c · beta + bias.

    A gate has two sums for each element, and `linear` makes `z` of one and `up` of the other. In a gate's
    gradient, `linear` gives `upstream`, and `z` and `up` are read from the operand `z_in`.
    """

    #: z, from `sum`, `beta` and those of `TERMS` that are present. Kernels round in this order.
    linear: Expression
    #: An element of D before it is rounded, from `z`.
    activation: Expression
    #: What else it writes for each element: the second half of D, or the two halves of `z_out`.
    further: tuple[Expression, ...] = ()

    @property
    def outputs(self) -> tuple[Expression, ...]:
        return self.activation, *self.further

    @property
    def functions(self) -> tuple[Function, ...]:
        """Those that it calls, each as often as it does."""
        return tuple(part.function for one in self.outputs for part in parts(one) if isinstance(part, Apply))


def check_activation(activation: object) -> None:
    if activation not in (None, *FORMULAS):
        raise InvalidInput(f"unknown activation {activation!r}; choose from {', '.join(FORMULAS)}")


@functools.cache
def epilogue_of(terms: frozenset[str], activation: Activation | None = None) -> Epilogue:
    """The epilogue with those of `TERMS`, and of a gate's operands, that are in `terms`."""
    check_activation(activation)

    def term(name: str, if_absent: float) -> Expression:
        return Variable(name) if name in terms else Constant(if_absent)

    scaled = Variable("sum") * term("scale_a", 1) * term("scale_b", 1) * term("alpha", 1)
    linear = scaled + term("c", 0) * Variable("beta") + term("bias", 0)
    formula = FORMULAS[activation] if activation else Z
    if "z_in" in terms:
        return Epilogue(linear, UPSTREAM * derivative(formula, Z), (UPSTREAM * derivative(formula, UP),))
    if "b_up" in terms and not activation:
        return Epilogue(linear, Z, (UP,))
    return Epilogue(linear, formula, (Z, UP) if "z_out" in terms else ())


def interpret(
    expression: Expression, values: Mapping[str, Any], functions: Mapping[Function, Callable[..., Any]]
) -> Any:
    """Its value among any numbers that have `+` and `*`: arrays, tensors or intervals."""
    return _value(expression, values, functions, {})


def _value(part: Expression, values: Any, functions: Any, applied: dict[Apply, Any]) -> Any:
    """`applied` remembers the functions' results, which a derivative repeats."""
    value = functools.partial(_value, values=values, functions=functions, applied=applied)
    match part:
        case Constant(number):
            return number
        case Variable(name):
            return values[name]
        case Add(left, right):
            return value(left) + value(right)
        case Multiply(left, right):
            return value(left) * value(right)
        case Apply(function, argument, constants):
            if part not in applied:
                applied[part] = functions[function](value(argument), *constants)
            return applied[part]


@functools.cache
def derivative(expression: Expression, variable: Variable = Z) -> Expression:
    match expression:
        case Add(left, right):
            return derivative(left, variable) + derivative(right, variable)
        case Multiply(left, right):
            return derivative(left, variable) * right + left * derivative(right, variable)
        case Apply(function, argument, constants):
            return function.slope(argument, *constants) * derivative(argument, variable)
    return _ONE if expression == variable else _ZERO
