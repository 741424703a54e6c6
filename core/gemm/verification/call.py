"""The arguments of a product, checked as `matmul` checks them and viewed on the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gemm.dtypes import DType
from gemm.epilogue import epilogue_of
from gemm.errors import InvalidInput
from gemm.runtime.call import Call as Arguments
from gemm.runtime.conversions import convert
from gemm.runtime.libraries import describe, to_numpy, unpacked
from gemm.runtime.problem import Problem, literal_problem
from gemm.spec import INT32_EPILOGUE, Operand, Spec
from gemm.verification.conversion import Floats, widen_tile
from gemm.verification.region import Elements, Region, indices


@dataclass(frozen=True)
class Unrounded:
    """A factor's values in fp32, which are summed as values of `dtype` are."""

    values: NDArray[Any]
    dtype: DType


class Call:
    """Every operand is a stack of matrices here, with a size of 1 on each batch axis that it shares."""

    def __init__(self, **arguments: Any) -> None:
        #: The factors that were given as `Unrounded`.
        self.unrounded = {name: x for name in "ab" if isinstance(x := arguments[name], Unrounded)}
        arguments.update({name: x.values for name, x in self.unrounded.items()})
        convert(call := Arguments(**arguments))
        self.alpha, self.beta, self._options = call.alpha, call.beta, call.options
        given = {slot: _on_host(slot, array) for slot, array in call.given.items()}
        self._operands = {slot: unpacked(slot, operand, call.options) for slot, (_, operand) in given.items()}
        self._operands |= {
            name: Operand(x.dtype, given[name][1].layout) for name, x in self.unrounded.items()
        }
        #: Its D is a stand-in, since each result that is checked brings its own type.
        self.spec: Spec = self._problem({}, self._options.out_dtype or self._some_output()).spec
        self.views = {slot: _view(array, getattr(self.spec, slot)) for slot, (array, _) in given.items()}
        if "bias" in self.views:
            bias = self.views["bias"]
            self.views["bias"] = np.broadcast_to(bias, (*bias.shape[:-2], self.spec.m, self.spec.sum_columns))
        if self.beta == 0:
            self.views.pop("c", None)
        self._addends: list[str] = [slot for slot in ("c", "bias") if slot in self.views]
        #: It has no scales, since the true product is formed with them.
        terms = {"alpha", *self._addends, *self.views.keys() & {"z_in"}}
        self.epilogue = epilogue_of(frozenset(terms), self.spec.activation)

    def result(self, d: Any) -> tuple[NDArray[Any], Problem]:
        """`d` as a stack of matrices, and the problem that it answers."""
        array, operand = _on_host("d", d)
        try:
            problem = self._problem({"d": operand}, self._options.out_dtype)
        except InvalidInput as error:
            message = str(error)
            raise InvalidInput("d" + message[3:] if message.startswith("out ") else message) from None
        if operand.dtype.is_integer and self.alpha != 1:
            raise InvalidInput(INT32_EPILOGUE)
        return np.broadcast_to(_view(array, problem.spec.d), problem.spec.d.layout.shape), problem

    def halves(self, region: Region) -> dict[str, Region]:
        """The sums behind a region of D, by the names that the activation has for what is made of them."""
        if self.spec.z_in:
            return {"upstream": region}
        return {"z": region, "up": region.shifted(self.spec.n)} if self.spec.halves == 2 else {"z": region}

    def saved(self, region: Region) -> dict[str, Floats]:
        """What a gate's gradient reads. These have no error."""
        if not self.spec.z_in:
            return {}
        halves = {"z": region, "up": region.shifted(self.spec.n)}
        return {name: widen_tile(half.take(self.views["z_in"])) for name, half in halves.items()}

    def variables(self, region: Region) -> dict[str, Any]:
        """What the epilogue reads, apart from the sum."""
        addends = {slot: widen_tile(region.take(self.views[slot])) for slot in self._addends}
        return {"alpha": self.alpha, "beta": self.beta, **addends}

    def addends(self, region: Region) -> list[Floats]:
        """beta · C and the bias, where they are present."""
        variables, factors = self.variables(region), {"c": self.beta, "bias": 1.0}
        return [factors[slot] * variables[slot] for slot in self._addends]

    def scales(self, slot: str, region: Region) -> Floats | None:
        """The scale of each element in a region of operand "a" or "b", in a shape that broadcasts to it."""
        scales = self.views.get(f"scale_{slot}")
        if scales is None:
            return None
        block = self.spec.block_a if slot == "a" else self.spec.block_b
        rows = columns = np.zeros(1, np.intp)
        if block:
            rows, columns = indices(region.rows) // block[0], indices(region.columns) // block[1]
        elif slot == "a":
            rows = indices(region.rows)
        else:
            columns = indices(region.columns)
        return Region(region.batch, rows, slice(None)).take(scales).take(columns, -1).astype(np.float64)

    def largest_scales(self, slot: str, region: Region) -> Floats | float:
        """The largest scale that operand "a" or "b" brings to each element in a region of D."""
        scales = self.views.get(f"scale_{slot}")
        if scales is None:
            return 1.0
        block = (self.spec.block_a if slot == "a" else self.spec.block_b) or (1, 1)
        if slot == "a":
            lines = Region(region.batch, indices(region.rows) // block[0], slice(None)).take(scales)
        else:
            lines = Region(region.batch, slice(None), slice(None)).take(scales)
            lines = lines.take(indices(region.columns) // block[1], -1)
        largest: Floats = np.abs(lines).max(-1 if slot == "a" else -2, keepdims=True, initial=0)
        return largest.astype(np.float64)

    def lines(self, slot: str, elements: Elements) -> tuple[Floats, Floats | float]:
        """The row of "a" or the column of "b" behind each element, as [element, k], and its scales."""
        *batch, rows, columns = elements
        block = self.spec.block_a if slot == "a" else self.spec.block_b and self.spec.block_b[::-1]
        across, along = block or (1, self.spec.k)

        def pick(array: NDArray[Any], side: int) -> Floats:
            matrices = (at if size > 1 else 0 for at, size in zip(batch, array.shape, strict=False))
            if slot == "a":
                return widen_tile(array[(*matrices, rows // side)])
            return widen_tile(array.swapaxes(-1, -2)[(*matrices, columns // side)])

        values, scales = pick(self.views[slot], 1), self.views.get(f"scale_{slot}")
        return values, 1.0 if scales is None else pick(scales, across)[:, np.arange(self.spec.k) // along]

    def _problem(self, output: dict[str, Operand], out_dtype: DType | None) -> Problem:
        return literal_problem(self._operands | output, self._options._replace(out_dtype=out_dtype))

    def _some_output(self) -> DType:
        addends = (self._operands[slot].dtype for slot in ("z_in", "c", "bias") if slot in self._operands)
        return next((dtype for dtype in addends if dtype is not DType.fp32), DType.fp32)


def _on_host(name: str, array: Any) -> tuple[NDArray[Any], Operand]:
    values = to_numpy(name, np.asarray(array) if isinstance(array, np.generic) else array)
    values, description, _ = describe(name, values)
    return values, description.operand


def _view(array: NDArray[Any], operand: Operand) -> NDArray[Any]:
    if operand.packing:
        return array
    layout = operand.layout.unbroadcast()
    strides = [stride * array.itemsize for stride in layout.strides]
    return as_strided(array.view(f"u{array.itemsize}"), layout.shape, strides).view(array.dtype)
