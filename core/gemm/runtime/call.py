"""One description of a call's arguments. `torch.compile` traces all of this."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gemm.dtypes import FP32, FP64
from gemm.errors import InvalidInput
from gemm.formats import Block, Scale
from gemm.operands import FURTHER_ROLES, POSITIONS, SCALES, SLOTS, Role
from gemm.packing import PackedBytes

SCALE_POSITIONS = {role.argument: POSITIONS[role.name] for role in SCALES}
_SCALE_A, _SCALE_B = SCALE_POSITIONS.values()
_LEAST, _MOST = FP32
#: The scalars of `ml_dtypes` are not registered as real numbers.
NUMBERS = (numbers.Real, np.generic)


class Options(NamedTuple):
    """All that selects a plan, apart from the arrays. The values are as the caller gave them."""

    activation: Any = None
    out_dtype: Any = None
    precision: Any = None
    batch_invariant: bool = False
    backend: Any = None
    device: Any = None
    config: Any = None
    #: Whether `b` is a weight as [N, K], which spares a layer making its transposed view in each call.
    b_is_transposed: bool = False
    #: In a call of a `Plan`, the binding whose kernel must run.
    planned: Any = None
    block_a: Block | None = None
    block_b: Block | None = None
    #: The `Packing.text` of a factor whose array is the bytes of a packed matrix.
    packing_a: str | None = None
    packing_b: str | None = None

    def packing_of(self, role: Role) -> str | None:
        return (self.packing_a if role.name == "a" else self.packing_b) if role.kind == "factor" else None


class Call:
    """A `Scale` or a `Packed` becomes an array and an option. A number as a scale joins alpha."""

    __slots__ = ("alpha", "arrays", "beta", "key", "may_convert")

    def __init__(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        c: Any = None,
        bias: Any = None,
        scale_a: Any = None,
        scale_b: Any = None,
        offsets: Any = None,
        alpha: Any = 1.0,
        beta: Any = None,
        activation: Any = None,
        out_dtype: Any = None,
        precision: Any = None,
        batch_invariant: bool = False,
        backend: Any = None,
        device: Any = None,
        config: Any = None,
        b_is_transposed: bool = False,
        planned: Any = None,
        gate: Mapping[str, Any] | None = None,
        rows: Any = None,
    ) -> None:
        """`gate` has any arrays of `GATE_ROLES`, by name. `scale_b_up` is fp32, in `scale_b`'s blocks."""
        #: In the order of `ROLES`, with None for those that are not given.
        self.arrays = [a, b, out, c, bias, scale_a, scale_b, offsets]
        self.alpha: float = alpha if type(alpha) is float else _real("alpha", alpha)
        self.beta: float = (0.0 if c is None else 1.0) if beta is None else _beta(beta, c)
        block_a = block_b = packing_a = packing_b = None
        further = gate if rows is None else {**(gate or {}), "rows": rows}
        if further:
            self.arrays += [further.get(name) for name in FURTHER_ROLES]
        if isinstance(b, PackedBytes) or isinstance(a, PackedBytes):
            packing_a, packing_b = self._read_packed(
                b_is_transposed, planned.offer.backend if planned else backend
            )
        if not (scale_a is scale_b is None):
            scale_a, scale_b, block_a, block_b = self._read_scales()
        #: Whether it is left with any argument that may need `convert`.
        self.may_convert = not (scale_a is scale_b is offsets is config is None)
        #: The `options`, and which arrays are absent. A repeated call only looks this up.
        self.key: tuple[Any, ...] = (
            activation,
            out_dtype,
            precision,
            batch_invariant,
            backend,
            device,
            config,
            b_is_transposed,
            planned,
            block_a,
            block_b,
            packing_a,
            packing_b,
            out is None,
            c is None,
            bias is None,
            self.may_convert and (scale_a is None, scale_b is None, offsets is None),
        )
        if further:
            self.key += tuple([further.get(name) is None for name in FURTHER_ROLES])

    @property
    def options(self) -> Options:
        return Options(*self.key[: len(Options._fields)])

    @property
    def given(self) -> dict[str, Any]:
        """The arrays by their roles' names. Both factors are among them, even as None."""
        given = {}
        for name, array in zip(SLOTS, self.arrays, strict=False):
            if array is not None or name in ("a", "b"):
                given[name] = array
        return given

    def _read_packed(self, b_is_transposed: bool, backend: Any) -> tuple[str | None, str | None]:
        """Leave the bytes of each packed factor in its place, and give the packings of A and B."""
        arrays, texts = self.arrays, {}
        a, b = arrays[:2]
        for name, other in (("a", b), ("b", a), ("b_up", a)):
            if POSITIONS[name] >= len(arrays) or not isinstance(x := arrays[POSITIONS[name]], PackedBytes):
                continue
            if x.is_transposed != (name != "a" and not b_is_transposed):
                cure = (
                    f"pass {name} without .T"
                    if x.is_transposed
                    else f"pack {name} as [N, K], and pass its .T"
                )
                raise InvalidInput(f"the blocks of a packed matrix must run along K; {cure}")
            x = x.beside(other, backend)
            arrays[POSITIONS[name]], texts[name] = x.data, x.text
        if "b" in texts and "b_up" in self.given and texts.get("b_up") != texts["b"]:
            raise InvalidInput("b_up must be packed just as b is")
        return texts.get("a"), texts.get("b")

    def _read_scales(self) -> tuple[Any, Any, Block | None, Block | None]:
        """The scales' arrays, and then their blocks."""
        arrays, blocks, factors = self.arrays, {}, {}
        for argument, position in SCALE_POSITIONS.items():
            if (scale := arrays[position]) is None:
                continue
            if type(scale) is float:
                arrays[position], factors[position] = None, scale
            elif isinstance(scale, Scale):
                arrays[position], blocks[position] = scale.array, scale.block
            elif isinstance(scale, NUMBERS):
                arrays[position], factors[position] = None, _real(argument, scale)
        if factors:
            self._fold(factors)
        return arrays[_SCALE_A], arrays[_SCALE_B], blocks.get(_SCALE_A), blocks.get(_SCALE_B)

    def _fold(self, factors: dict[int, float]) -> None:
        """A product that fp32 lacks is spread evenly over alpha and the scales, which later become arrays.

        They then all pull the same way, so each step of the epilogue lies between the sum and the result.
        """
        product = self.alpha
        for factor in factors.values():
            product *= factor
            if not _LEAST <= abs(product) <= _MOST:
                break
        else:  # as nearly always, fp32 holds each step
            self.alpha = product
            return
        self.alpha = product = _product([self.alpha, *factors.values()])
        if FP32.holds(product) or not FP64.holds(product):  # or it is 0, an infinity or NaN
            return
        share = 2.0 ** round(math.log2(abs(product)) / (len(factors) + 1))
        rest = product / share ** len(factors)
        sums_in_fp32 = not str(getattr(self.arrays[POSITIONS["a"]], "dtype", "64")).endswith("64")
        if sums_in_fp32 and FP32.holds(share) and FP32.holds(rest):
            self.alpha = rest
            for position in factors:
                self.arrays[position] = share


def _product(terms: list[float]) -> float:
    """Of two or three terms. If the first two leave the range of fp64, the last may pull the other way."""
    product = math.prod(terms if FP64.holds(terms[0] * terms[1]) else terms[::-1])
    if not FP64.holds(product) and all(0 < abs(term) < math.inf for term in terms):
        raise InvalidInput("alpha times the scales is outside the range of fp64; scale the operands instead")
    return product


def _beta(value: Any, c: Any) -> float:
    beta = value if type(value) is float else _real("beta", value)
    if beta != 0 and c is None:
        raise InvalidInput(f"beta is {beta:g}, but there is no c for it to scale")
    return beta


def _real(name: str, value: Any) -> float:
    """Arrays are refused: reading one from a GPU would stall it, and would drop its gradient."""
    is_plain = isinstance(value, (int, float))  # `torch.compile` cannot ask a changing one for attributes
    is_array = not is_plain and (hasattr(value, "requires_grad") or getattr(value, "ndim", 0) > 0)
    if not is_array and not isinstance(value, (str, bytes, complex, np.complexfloating)):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
    raise InvalidInput(f"{name} must be a real number, not {value!r}")
