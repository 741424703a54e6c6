"""One check, described in full, and the text that `--case` reads."""

from __future__ import annotations

import dataclasses
import math
import shlex
import typing
from dataclasses import dataclass
from typing import Any, Literal

from gemm import DType, InvalidInput
from gemm.epilogue import GATES, Activation
from gemm.formats import parse_format
from gemm.spec import INT32_TERMS
from gemm_conformance.clauses import CLAUSES
from gemm_conformance.storage import STYLES

#: How a case is run. Most are functions in `procedures`. "plan" only builds the kernel, "processes" runs it
#: in several processes at once, and "quantize" multiplies nothing.
Procedure = Literal[
    "once", "plan", "reuse", "repeat", "invariance", "threads", "processes", "queue", "replay", "tall",
    "quantize",
]  # fmt: skip
#: What fills A and B, as `values.factors` makes it.
Data = Literal[
    "signs", "integers", "cancellation", "selection", "normal", "positive", "wide",
    "nonfinite", "subnormal", "extreme", "limits", "ones", "hundreds", "identity", "ramp", "balance",
]  # fmt: skip
#: A scale for the whole factor, for each row or column, for each 128 along K of one, or for each 128×128.
Scaling = Literal["", "one", "vector", "block", "tile"]


@dataclass(frozen=True)
class Case:
    clause: str
    m: int
    n: int
    k: int
    dtype: DType
    batch: tuple[int, ...] = ()
    dtype_b: DType | None = None
    out_dtype: DType | None = None
    precision: Literal["", "tf32", "fast"] = ""
    #: The format of a factor that is packed. `dtype` is the other's type, or bf16 if both are.
    packed_a: str = ""
    packed_b: str = ""
    #: The declared variant whose recipe is forced.
    variant: str = ""
    #: The variant that the case fails without.
    reaches: str = ""
    config: str = ""
    data: Data = "signs"
    seed: int = 0
    #: How each matrix is stored, as an order and a style. `b` and `d` may be "a", and `c` may be "d".
    a: str = "r:padded"
    b: str = "c:padded"
    d: str = "r:padded"
    c: str = ""
    #: The style of the bias and the scales.
    vectors: str = "dense"
    alpha: float = 1.0
    beta: float = 1.0
    bias: bool = False
    #: Whether C and the bias are fp32, rather than of the output's type.
    fp32_addends: bool = False
    activation: Literal["", Activation] = ""
    #: For a gate: whether the up halves of b, the bias and b's scales are arrays of their own.
    separate_up: bool = False
    #: For a gate: "out" also writes its arguments, and "in" makes the case a gradient that reads them.
    z: Literal["", "out", "in"] = ""
    scale_a: Scaling = ""
    scale_b: Scaling = ""
    #: The order in which the scales of blocks are stored.
    scale_order: Literal["r", "c"] = "r"
    #: Makes it a grouped product. They need not be valid.
    offsets: tuple[int, ...] = ()
    #: Whether the offsets divide K, and not M.
    groups_along_k: bool = False
    #: If not 0, A has so many rows, and the product gathers its M from them by index.
    gathered_from: int = 0
    #: Makes it a step of routing, with m tokens that each choose k experts. n counts a sort's experts, and
    #: any other's columns. `dtype_b` is the type of any weights. "dots" is a spread with dot products.
    routing: Literal["", "sort", "combine", "spread", "dots"] = ""
    batch_invariant: bool = False
    procedure: Procedure = "once"
    #: How many runs, threads or processes the procedure uses.
    count: int = 1
    #: The declared feature or types that the case proves, or the failure that it comes from.
    about: str = ""

    @property
    def output(self) -> DType:
        return self.out_dtype or self.dtype.default_output

    @property
    def halves(self) -> int:
        """The sums that go into each of its n columns."""
        return 2 if self.activation in GATES and self.z != "in" else 1

    @property
    def size(self) -> int:
        """The multiply-adds in one run, with an empty side counted as 1."""
        return math.prod(max(1, side) for side in (*self.batch, self.m, self.halves * self.n, self.k))

    @property
    def is_far(self) -> bool:
        """Whether it spans gigabytes of device memory."""
        return self.procedure == "tall" or any(s.endswith(":far") for s in (self.a, self.b, self.c, self.d))

    @property
    def could_overflow(self) -> bool:
        """Whether it asks for int32 sums so deep that the only right answer is a refusal."""
        return self.output is DType.int32 and self.k > INT32_TERMS

    @property
    def is_packed(self) -> bool:
        return bool(self.packed_a or self.packed_b)

    @property
    def packing_flaw(self) -> str | None:
        """What it asks for that cannot go with its packed factors."""
        if self.is_packed and ("a" in (self.b, self.d) or self.procedure == "tall"):
            return "aliasing or procedure=tall"
        if self.is_packed and {self.scale_a, self.scale_b} & {"block", "tile"}:
            return "scales of blocks"
        if self.packed_a and (self.separate_up or self.procedure == "invariance"):
            return "separate_up or procedure=invariance"
        return None

    def resized(self, **sizes: int) -> Case:
        m, n, k = (sizes.get(axis, getattr(self, axis)) for axis in "mnk")
        return dataclasses.replace(self, m=m, n=n, k=k)

    def __str__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return shlex.join(f"{f.name}={_written(value)}" for f, value in values if value != f.default)

    @classmethod
    def parse(cls, text: str) -> Case:
        hints = typing.get_type_hints(cls)
        try:
            given = {name: value for name, _, value in (word.partition("=") for word in shlex.split(text))}
        except ValueError as error:
            raise InvalidInput(f"cannot read the case: {error}") from None
        if unknown := [name for name in given if name not in hints]:
            raise InvalidInput(f"a case has no field {unknown[0]!r}; its fields are {', '.join(hints)}")
        if missing := [name for name in ("clause", "m", "n", "k", "dtype") if name not in given]:
            raise InvalidInput(f"the case lacks {', '.join(missing)}; copy it whole from a report")
        case = cls(**{name: _read(name, value, hints[name]) for name, value in given.items()})
        case._check()
        return case

    def _check(self) -> None:
        storages = [f"{order}:{style}" for order in "rc" for style in STYLES]
        choices = {
            "clause": list(CLAUSES),
            "vectors": list(STYLES),
            "a": storages,
            "b": [*storages, "a"],
            "d": [*storages, "a"],
            "c": [*storages, "d", ""],
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise InvalidInput(f"a case's {name} is one of {', '.join(filter(None, allowed))}")
        if min(self.m, self.n, self.k, self.seed, self.count - 1, self.gathered_from, *self.batch) < 0:
            raise InvalidInput("a case's sizes and seed cannot be negative, and its count is at least 1")
        if self.offsets and (self.batch or self.c or "a" in (self.b, self.d) or self.procedure == "tall"):
            raise InvalidInput("a case with offsets has no batch, no c, no aliasing and no procedure=tall")
        if (self.separate_up and self.halves == 1) or (self.z and self.activation not in GATES):
            raise InvalidInput("a case's separate_up and z are for a gate, and a gradient has no separate_up")
        if self.activation in GATES and (
            "a" in (self.b, self.d) or self.c == "d" or self.procedure == "tall"
        ):
            raise InvalidInput("a case with a gate has no aliasing and no procedure=tall")
        if (self.groups_along_k or self.gathered_from) and not self.offsets:
            raise InvalidInput("a case's groups_along_k and gathered_from need offsets")
        if self.routing and (not self.m * self.n * self.k or (self.routing == "dots" and not self.dtype_b)):
            raise InvalidInput("a case with routing has no size of 0, and routing=dots needs a dtype_b")
        if self.routing == "sort" and self.dtype not in (DType.int32, DType.int64):
            raise InvalidInput("a case with routing=sort has a dtype of int32 or int64")
        if self.routing not in ("", "sort") and self.n * self.dtype.itemsize % 16:
            raise InvalidInput("a case that routes rows needs each to be a whole number of 16 bytes")
        if self.procedure == "tall" and not self.m * self.n * self.k:
            raise InvalidInput("a case with procedure=tall has no size of 0")
        if self.z and self.procedure != "once":
            raise InvalidInput("a case with z needs procedure=once")
        if self.separate_up and self.procedure == "invariance":
            raise InvalidInput("a case with procedure=invariance has no separate_up")
        for text in filter(None, (self.packed_a, self.packed_b)):
            parse_format(text)
        if self.packing_flaw:
            raise InvalidInput(f"a case that is packed like this has no {self.packing_flaw}")
        if not all(-(2**31) <= offset < 2**31 for offset in self.offsets):
            raise InvalidInput("a case's offsets must fit in 32 bits")
        has_dense_rows = self.a == self.d == "r:dense" and not self.batch
        if self.is_far and self.procedure != "once" and not has_dense_rows:
            raise InvalidInput("a far operand needs procedure=once, and procedure=tall needs dense rows")


def _written(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _read(name: str, text: str, kind: Any) -> Any:
    try:
        if typing.get_origin(kind) is Literal:
            return {choice: choice for choice in typing.get_args(kind)}[text]
        if typing.get_origin(kind) is tuple:
            return tuple(map(int, text.split("x")))
        if kind is bool:
            return {"true": True, "false": False}[text]
        return kind(text) if kind in (int, float, str) else DType.parse(text)
    except (KeyError, ValueError):
        raise InvalidInput(f"a case's {name} cannot be {text!r}") from None
