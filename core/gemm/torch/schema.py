"""Defining gemm's operators, and their arguments as PyTorch passes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from gemm.formats import Block
from gemm.operands import ROLES, SCALES
from gemm.packing import Packing, parse_packing
from gemm.torch.repeats import is_under_a_mode

Function = TypeVar("Function", bound=Callable[..., Any])

#: A call's input tensors, by their roles' names. Those that are not given are left out.
Tensors = dict[str, Tensor]

#: The tensors that `gemm::matmul` takes. Exported programs store the schemas, and a test holds them fixed.
DENSE = tuple(role.name for role in ROLES.values() if role.kind not in ("result", "index"))
#: `gemm::grouped_matmul` has its offsets in place of C.
GROUPED = tuple("offsets" if name == "c" else name for name in DENSE)
#: `gemm::packed_matmul` serves both, for a product that has a packed factor.
PACKED = (*DENSE, "offsets")
PRODUCTS = {"matmul": DENSE, "grouped_matmul": GROUPED, "packed_matmul": PACKED}


class Settings(NamedTuple):
    """The other arguments. DTensor remembers those from the first integer on, so one comes first."""

    #: Both are 0 for a scale that has no blocks.
    block_a_rows: int = 0
    block_a_columns: int = 0
    block_b_rows: int = 0
    block_b_columns: int = 0
    alpha: float = 1.0
    beta: float = 0.0
    activation: Any = None
    out_dtype: Any = None
    precision: Any = None
    batch_invariant: bool = False
    backend: Any = None
    device: str | None = None
    config: str | None = None
    #: Only `gemm::packed_matmul` has these: the `Packing.text` of a factor whose tensor is packed bytes.
    packing_a: str | None = None
    packing_b: str | None = None

    @property
    def packings(self) -> dict[str, Packing]:
        texts = {"a": self.packing_a, "b": self.packing_b}
        return {name: parse_packing(text) for name, text in texts.items() if text}

    @property
    def blocks(self) -> dict[str, Block]:
        """By the names of the scales that have them."""
        if not (self.block_a_rows or self.block_b_rows):
            return {}
        sides = {role.name: (f"{role.block}_rows", f"{role.block}_columns") for role in SCALES}
        blocks = {
            name: (getattr(self, rows), getattr(self, columns)) for name, (rows, columns) in sides.items()
        }
        return {name: block for name, block in blocks.items() if block != (0, 0)}


#: Between these, the settings are the arguments that follow the arrays in a `Call`, in the same order.
FIRST_OF_A_CALL, FIRST_PACKING = map(Settings._fields.index, ("alpha", "packing_a"))

_SETTINGS_SCHEMA = (
    "int block_a_rows, int block_a_columns, int block_b_rows, int block_b_columns, float alpha, float beta, "
    "str? activation, ScalarType? out_dtype, str? precision, bool batch_invariant, str? backend, "
    "str? device, str? config"
)


def split(arguments: Sequence[Any], names: Sequence[str] = DENSE) -> tuple[Tensors, Settings]:
    """An operator's arguments."""
    tensors = {name: x for name, x in zip(names, arguments, strict=False) if x is not None}
    return tensors, Settings(*arguments[len(names) :])


def shapes_of(tensors: Tensors, settings: Settings) -> dict[str, tuple[int, ...]]:
    """As the caller sees them, to whom a packed factor is not bytes."""
    shapes = {name: tuple(x.shape) for name, x in tensors.items()}
    for name, packing in settings.packings.items():
        sides = (packing.rows, packing.columns)
        shapes[name] = (*shapes[name][:-1], *(sides if name == "a" else sides[::-1]))
    return shapes


def schema(names: Sequence[str]) -> str:
    """That of the product whose tensors are `DENSE`, `GROUPED` or `PACKED`."""
    optional = ("addend", "scale", "index") if names == PACKED else ("addend", "scale")
    tensors = (f"Tensor? {name}" if ROLES[name].kind in optional else f"Tensor {name}" for name in names)
    packings = ", str? packing_a, str? packing_b" if names == PACKED else ""
    return f"({', '.join(tensors)}, {_SETTINGS_SCHEMA}{packings}) -> Tensor"


def define(name: str, schema: str, run: Any = None, fake: Any = None) -> None:
    """The operator `gemm::name`. With no `run`, its kernels are the native module's."""
    # Any strides work, so a compiler need not restore the ones that it traced.
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout]
    torch.library.define(f"gemm::{name}", schema, tags=tags)
    if run:
        torch.library.impl(f"gemm::{name}", "CompositeExplicitAutograd", run)
    if fake:
        torch.library.register_fake(f"gemm::{name}", fake)


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make a function an operator with no gradient. An eager call skips the dispatcher, which is slow."""

    def decorate(function: Function) -> Function:
        define(function.__name__, schema, torch.no_grad()(function), fake)
        defined = getattr(torch.ops.gemm, function.__name__).default

        def call(*arguments: Any) -> Any:
            return (defined if torch.compiler.is_compiling() or is_under_a_mode() else function)(*arguments)

        return cast(Function, call)

    return decorate
