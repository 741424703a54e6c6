"""A variant's example call: exact integers, into an output that is poisoned first."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gemm.contract import PACKED, Backend, Capabilities, Device, Order, Variant
from gemm.dtypes import DType
from gemm.epilogue import Activation
from gemm.errors import Unsupported
from gemm.formats import Block, Scale, block_counts, parse_format
from gemm.layout import Layout
from gemm.operands import SCALES
from gemm.runtime.built_plan import Plan
from gemm.runtime.registry import open_device
from gemm.spec import Operand
from gemm.verification.exact import ExactCall, exact_arrays
from gemm.verification.plan import Plan as AnyPlan
from gemm.verification.verdict import Verdict

#: M, N and K.
Shape = tuple[int, int, int]

#: Sizes that are multiples of this suit a copy engine or a vector load in every type.
ALIGNED = 16

#: Common tile sizes, for a variant that declares no edges of its own.
_USUAL_EDGES = (64, 128)
#: As DeepSeek-V3 is scaled.
_BLOCKS: dict[str, Block] = {"a": (1, 128), "b": (128, 128)}


@dataclass(frozen=True)
class Example:
    """A call that follows a variant's recipe. `dataclasses.replace` gives it another shape."""

    backend: Backend
    recipe: Variant
    shape: Shape
    #: The variants that it must go through: all that have this recipe.
    variants: frozenset[str]
    #: Whether it adds C and a bias, as far as the backend has them.
    is_fused: bool = False
    #: How the scales of blocks are stored.
    scale_order: Order = "r"
    #: A gate to apply. B then has twice N columns.
    gate: Activation | None = None

    def __str__(self) -> str:
        path = f" in variant {self.recipe.name}" if self.recipe.name else ""
        path += f" with {self.gate}" if self.gate else ""
        types = " by ".join(pair_of(self.recipe)) if any(self.packed) else self.recipe.dtype
        return f"{'x'.join(map(str, self.shape))} {self.recipe.precision or types}{path}"

    @property
    def output(self) -> DType:
        default = self.recipe.dtype.default_output
        declared = self.backend.capabilities.dtypes.get(self.recipe.dtype) or [default]
        return self.recipe.out_dtype or (default if default in declared else declared[0])

    @property
    def packed(self) -> tuple[str, str]:
        return self.recipe.packed_a, self.recipe.packed_b

    @property
    def is_block_scaled(self) -> bool:
        return "block_scale" in self.recipe.features

    @property
    def offsets(self) -> tuple[int, ...]:
        """Those of a grouped call: two short groups around an empty one, a long one, and spare rows."""
        last = max(0, self.shape[2 if self.groups_along_k else 0] - 5)
        is_grouped = self.groups_along_k or "grouped" in self.recipe.features
        return tuple(min(end, last) for end in (3, 3, 14, last)) if is_grouped else ()

    @property
    def groups_along_k(self) -> bool:
        return "grouped_k" in self.recipe.features

    @property
    def is_gathered(self) -> bool:
        return "gathered" in self.recipe.features

    @functools.cached_property
    def arrays(self) -> dict[str, Any]:
        """Its array arguments, on the host."""
        arrays: dict[str, Any] = exact_arrays(dict(self._operands()))
        if self.is_block_scaled:
            arrays |= {role.name: Scale(arrays[role.name], _BLOCKS[role.factor]) for role in SCALES}
        if self.offsets:
            arrays["offsets"] = np.array(self.offsets, np.int32)
        if self.is_gathered:  # out of order, and with repeats
            arrays["rows"] = np.random.default_rng(0).integers(0, self.shape[0], self.shape[0], np.int32)
        return arrays

    def _operands(self) -> Iterator[tuple[str, Operand]]:
        (m, n, k), dtype, output = self.shape, self.recipe.dtype, self.output
        a_order, b_order = cast("list[Order]", list(self.recipe.layout))
        count = (len(self.offsets),) if self.offsets else ()
        stack, results = ((), count) if self.groups_along_k else (count, ())
        columns = 2 * n if self.gate else n
        factors = {"a": Layout.dense((m, k), a_order), "b": Layout.dense((*stack, k, columns), b_order)}
        for (name, layout), text in zip(factors.items(), self.packed, strict=True):
            yield (
                name,
                Operand.factor(name, parse_format(text), layout.shape) if text else Operand(dtype, layout),
            )
        yield "out", Operand(output, Layout.dense((*results, m, n)))
        for role in SCALES if self.is_block_scaled else ():
            layout = factors[role.factor]
            counts = block_counts((layout.rows, layout.columns), _BLOCKS[role.factor])
            yield role.name, Operand(DType.fp32, Layout.dense((*layout.batch, *counts), self.scale_order))
        if self.is_fused and not (output.is_integer or self.groups_along_k):
            for name, shape in (("c", (m, columns)), ("bias", (columns,))):
                if name in self.backend.capabilities.features:
                    yield name, Operand(output, Layout.dense(shape))

    def plan(self, device: str | None = None) -> Plan:
        """Build the call. It is `Unsupported` if the backend refuses it, or takes another path."""
        where: dict[str, Any] = {
            "backend": self.backend,
            "device": device,
            "config": self.recipe.config or None,
        }
        built = AnyPlan(**self.arrays, activation=self.gate, precision=self.recipe.precision, **where)
        if missed := self.variants - built.variants:
            taken = ", ".join(sorted(built.variants)) or "no variant"
            raise Unsupported(f"{self} does not reach {', '.join(sorted(missed))}, and takes {taken}")
        return built

    def run(self, built: Plan) -> NDArray[Any]:
        """The result, from fresh copies of the arrays on the plan's device."""
        return self._call.run(built, open_device(self.backend, built.device))

    def verify(self, result: NDArray[Any]) -> Verdict:
        return self._call.verify(result)

    @property
    def _call(self) -> ExactCall:
        return ExactCall(self.arrays, self.gate, self.recipe.precision)


def example_of(variant: Variant, backend: Backend) -> Example:
    """Its shape has ragged tiles, and wraps a ring. Odd sizes leave the rows unaligned."""
    m, n, k = (size + (not variant.aligned) for size in past([axis[-1] for axis in edges_of(variant)]))
    sharing = (other.name for other in backend.variants if replace(other, name=variant.name) == variant)
    return Example(backend, variant, (m, n, k), frozenset(sharing if variant.name else ()))


def examples(backend: Backend, device: Device) -> list[Example]:
    """One for each recipe among the device's variants, named for the first that has it."""
    found: dict[frozenset[str], Example] = {}
    for example in (example_of(variant, backend) for variant in variants_on(backend, device)):
        found.setdefault(example.variants, example)
    return list(found.values())


def variants_on(backend: Backend, device: Device) -> list[Variant]:
    """The backend's variants, less those of a type that it says this device lacks."""
    everywhere, here = backend.capabilities, backend.capabilities_on(device)
    lacking = {*everywhere.dtypes, *everywhere.packed} - {*here.dtypes, *here.packed}
    return [variant for variant in backend.variants if lacking.isdisjoint({variant.dtype, pair_of(variant)})]


def pair_of(variant: Variant) -> tuple[str, str]:
    """Its factors, as `Capabilities.packed` names them."""
    a, b = (text.partition(":")[0] or variant.dtype.name for text in (variant.packed_a, variant.packed_b))
    return a, b


def packed_recipes(capabilities: Capabilities) -> list[Variant]:
    """One for each pair, which leaves the path to the backend."""
    recipes = []
    for pair in capabilities.packed:
        dtype = next((DType[name] for name in pair if name not in PACKED), DType.bf16)
        a, b = (name if name in PACKED else "" for name in pair)
        recipes.append(Variant("", dtype, packed_a=a, packed_b=b))
    return recipes


def edges_of(variant: Variant) -> tuple[tuple[int, ...], ...]:
    """The edges of M, N and K, in rising order."""
    given = (variant.m_edges, variant.n_edges, variant.k_edges)
    return tuple(tuple(sorted(set(axis))) or _USUAL_EDGES for axis in given)


def past(edges: Sequence[int]) -> Shape:
    """Aligned sizes beyond an edge of each axis. The margins differ, so that equal edges give no square."""
    m, n, k = (
        (-(-edge // ALIGNED) + margin) * ALIGNED for edge, margin in zip(edges, (1, 2, 3), strict=True)
    )
    return m, n, k


def shapes_near(shape: Shape, variant: Variant) -> Iterator[Shape]:
    """The shape and then others, for a variant that is chosen by size and cannot be forced."""
    *tile_edges, k_edges = edges_of(variant)
    sides = (
        [size, edges[-1], edges[0], 4 * edges[-1]] for size, edges in zip(shape, tile_edges, strict=False)
    )
    depths = [shape[2], k_edges[-1], 4 * k_edges[-1]] if shape[2] else [0]
    return ((m, n, k) for k, m, n in itertools.product(depths, *sides))
