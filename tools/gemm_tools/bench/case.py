"""One product to be timed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from gemm import DeviceArray, DType, InvalidInput, Scale
from gemm.cli.factors import Factors, parse_factors
from gemm.cli.kit import parse_layout, parse_name
from gemm.contract import Device
from gemm.epilogue import FORMULAS, GATES
from gemm.formats import block_counts
from gemm.host import HostBuffer
from gemm.layout import Layout, Order
from gemm.runtime.call import Options
from gemm.runtime.problem import Problem, folded_problem
from gemm.spec import ROLES, Operand, Precision

#: Of a block-scaled case, as DeepSeek-V3 has them.
_FACTOR_BLOCKS = {"a": (1, 128), "b": (128, 128)}
BLOCKS = {name: _FACTOR_BLOCKS[role.factor] for name, role in ROLES.items() if role.kind == "scale"}
#: The fields that a file may leave out of a case, for a plain product.
FEATURES = ("bias", "activation", "block_scaled", "experts", "batch_invariant", "scaled", "along_k")


@dataclass(frozen=True)
class Case:
    """D[m, n] = A[m, k] @ B[k, n], `batch` times over. D is row-major, and has the default output type.

    With a gate, B has 2n columns.
    """

    group: str
    m: int
    n: int
    k: int
    #: An input type's name, or "tf32", or A's type or format and B's format, as in "bf16,int4".
    dtype: str = "bf16"
    layout: str = "rc"
    batch: int = 1
    bias: bool = False
    activation: str = ""
    block_scaled: bool = False
    #: If not 0, the rows are divided among so many matrices of B.
    experts: int = 0
    batch_invariant: bool = False
    #: A scale for each row of A and each column of B.
    scaled: bool = False
    #: Whether the experts divide K instead, and each has a matrix of D.
    along_k: bool = False

    def __post_init__(self) -> None:
        if min(self.batch, self.m, self.n, self.k) < 1:
            raise InvalidInput(f"there is nothing to time in {self.shape}; each size must be at least 1")
        if max(self.batch, self.m, self.n, self.k, self.experts) >= 1 << 63:
            raise InvalidInput("a size must be below 2^63")
        object.__setattr__(self, "dtype", str(self.factors))
        object.__setattr__(self, "layout", parse_layout(self.layout))
        activation = parse_name(self.activation) or ""
        if activation not in ("", *FORMULAS):
            raise InvalidInput(f"unknown activation {self.activation!r}; choose from {', '.join(FORMULAS)}")
        object.__setattr__(self, "activation", activation)
        if self.experts < 0 or (self.experts and self.batch > 1):
            raise InvalidInput("experts is a count of at least 0, and does not go with a batch")
        if self.along_k and (
            not self.experts or self.bias or self.activation or self.scaled or self.block_scaled
        ):
            raise InvalidInput("a case along K needs experts, and takes no bias, activation or scales")
        if self.scaled and self.block_scaled:
            raise InvalidInput("a case is scaled by rows and columns or in blocks, not both")
        if self.factors.packed_b and (self.scaled or self.block_scaled or self.layout != "rc"):
            raise InvalidInput("a packed case has its own scales, and the layout rc")

    @property
    def factors(self) -> Factors:
        return parse_factors(self.dtype)

    @property
    def sum_columns(self) -> int:
        return 2 * self.n if self.activation in GATES else self.n

    @property
    def shape(self) -> str:
        stack = f" /{self.experts}" if self.experts else "" if self.batch == 1 else f" *{self.batch}"
        return f"{self.m}x{self.n}x{self.k}{stack}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.sum_columns * self.k

    @property
    def precision(self) -> Precision | None:
        return self.factors.precision

    @property
    def kind(self) -> str:
        """The types and layout, and whatever else sets it apart from a plain product."""
        marks = {
            "blocks": self.block_scaled,
            "scales": self.scaled,
            "bias": self.bias,
            self.activation: self.activation,
            "invariant": self.batch_invariant,
            "along K": self.along_k,
        }
        return " ".join([self.dtype, self.layout, *(mark for mark, applies in marks.items() if applies)])

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `plan` and `verify` that are not arrays."""
        activation = self.activation or None
        return {
            "activation": activation,
            "precision": self.precision,
            "batch_invariant": self.batch_invariant,
        }

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        """A, B and D."""
        (dtype, _, packed_a, packed_b), batch = self.factors, () if self.batch == 1 else (self.batch,)
        a, b = (*batch, self.m, self.k), (*self._stack, self.k, self.sum_columns)
        a_order, b_order = cast("list[Order]", list(self.layout))
        results = (self.experts,) if self.along_k else batch
        return (
            Operand.factor("a", packed_a, a) if packed_a else Operand(dtype, Layout.dense(a, a_order)),
            Operand.factor("b", packed_b, b) if packed_b else Operand(dtype, Layout.dense(b, b_order)),
            Operand(dtype.default_output, Layout.dense((*results, self.m, self.n))),
        )

    @property
    def extras(self) -> dict[str, Operand]:
        """The small arrays, by their names in `plan`. Scales lie as `quantize` leaves them."""
        a, b, d = self.operands
        found = {}
        if self.bias:
            per_expert = (self.experts,) if self.experts else ()
            found["bias"] = Operand(d.dtype, Layout.dense((*per_expert, self.sum_columns)))
        for name, operand in zip(BLOCKS, (a, b), strict=True) if self.block_scaled else ():
            counts = block_counts((operand.layout.rows, operand.layout.columns), BLOCKS[name])
            found[name] = Operand(DType.fp32, Layout.dense((*operand.layout.batch, *counts), "c"))
        if self.scaled:
            found["scale_a"] = Operand(DType.fp32, Layout.dense((*a.layout.batch, self.m, 1)))
            found["scale_b"] = Operand(DType.fp32, Layout.dense((*self._stack, 1, self.sum_columns)))
        if self.experts:
            found["offsets"] = Operand(DType.int32, Layout.dense((self.experts,)))
        return found

    def arguments(self, out_dtype: DType | None = None) -> dict[str, Operand]:
        """Every array by its name in `plan`, perhaps for another output type."""
        found = dict(zip(("a", "b", "out"), self.operands, strict=True)) | self.extras
        if out_dtype:
            for name in found.keys() & {"out", "bias"}:
                found[name] = replace(found[name], dtype=out_dtype)
        return found

    def phantoms(self, device: Device, out_dtype: DType | None = None) -> dict[str, Any]:
        """The same as keywords with no memory behind them, which is all that planning needs."""
        operands, nothing = self.arguments(out_dtype), HostBuffer(0)
        return self.keywords(
            {name: x.holding(DeviceArray(device, x.stored, 0, nothing), name) for name, x in operands.items()}
        )

    def keywords(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Its arrays, as `plan` takes them."""
        return with_blocks(arrays) if self.block_scaled else dict(arrays)

    def problem(self, out_dtype: DType | None = None, precision: Precision | None = None) -> Problem:
        """As `matmul` would see it, perhaps with another output type or precision."""
        operands = {"d" if name == "out" else name: x for name, x in self.arguments(out_dtype).items()}
        options = Options(**self.options)._replace(precision=precision or self.precision)
        if self.block_scaled:
            blocks: dict[str, Any] = {ROLES[name].block: block for name, block in BLOCKS.items()}
            options = options._replace(**blocks)
        return folded_problem(operands, options)

    @property
    def bytes(self) -> int:
        return sum(operand.byte_span[1] for operand in self.operands)

    @property
    def _stack(self) -> tuple[int, ...]:
        """B's leading axis, if it has one."""
        if self.experts and not self.along_k:
            return (self.experts,)
        return () if self.batch == 1 else (self.batch,)


def with_blocks(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """A block-scaled case's arrays as keywords."""
    return {name: Scale(array, BLOCKS[name]) if name in BLOCKS else array for name, array in arrays.items()}
