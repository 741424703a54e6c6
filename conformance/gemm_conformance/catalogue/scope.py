"""What there is to test: a backend's paths, each as a case that the clauses then vary."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from gemm import DType
from gemm.contract import Backend, Capabilities, Device, Variant
from gemm.verification.example import ALIGNED as ALIGNED
from gemm.verification.example import Example, edges_of, example_of, examples, packed_recipes, past
from gemm_conformance.case import Case, Scaling
from gemm_conformance.certificate import Level

Cases = Iterator[Case]

#: An offset beyond any size that the clauses choose. It is clamped, so its group takes all that is left.
TO_THE_END = 2**20
#: Offsets that are negative, that fall, and that reach both ends of int32.
BAD_OFFSETS = (-3, 20, 7, 2**31 - 1, -(2**31), 25)
#: More groups than two warps have lanes, of one row or none.
TINY_GROUPS = tuple(group * 6 // 7 for group in range(70))
#: The sizes of groups, as unevenly as a router makes them.
UNEVEN_SIZES = (0, 700, 3, 129, 64, 0, 0, 255, 2500)

#: The fields of a case that is scaled as DeepSeek-V3 is.
BLOCK_SCALES: dict[str, Any] = {"scale_a": "block", "scale_b": "tile"}

#: The type that a case takes when any would do: the first of these that the backend has.
_PREFERENCE = (DType.bf16, DType.fp16, DType.fp32, DType.fp64, DType.e4m3, DType.e5m2, DType.int8)


@dataclass(frozen=True)
class Path:
    """A declared variant, or else whatever the backend chooses by itself for a type."""

    #: A call that takes the path, with a ragged tile past the first edge of each axis.
    small: Case
    #: The edges of M, N and K, in rising order.
    edges: tuple[tuple[int, ...], ...]

    @property
    def roomy(self) -> Case:
        """The same call, past the last edge of each axis."""
        return _past(self.small, [edges[-1] for edges in self.edges])


@dataclass(frozen=True)
class Scope:
    backend: Backend
    device: Device
    level: Level

    @property
    def is_lean(self) -> bool:
        """The emulator takes as long for one launch as hardware does for a clause, so few can be afforded."""
        return self.device.emulated and self.level == "quick"

    @property
    def is_thorough(self) -> bool:
        """Whether the cases that only real hardware can afford are wanted."""
        return self.level == "full" and not self.device.emulated

    @property
    def is_on_cpu(self) -> bool:
        return self.device.name == "cpu"

    @property
    def has_streams(self) -> bool:
        return not (self.device.emulated or self.is_on_cpu)

    @property
    def vector_scales(self) -> Scaling:
        """A scale for each row or column, or none if the backend has none."""
        return "vector" if self.has("scale") else ""

    @property
    def capabilities(self) -> Capabilities:
        return self.backend.capabilities_on(self.device)

    @property
    def examples(self) -> list[Example]:
        return examples(self.backend, self.device)

    @property
    def variants(self) -> list[Path]:
        """One path for each recipe, named for the first variant that has it."""
        return list(map(_path, self.examples))

    @property
    def modes(self) -> list[Path]:
        """One path for each input type and precision, the preferred type first."""
        found = [Variant("", dtype) for dtype in _PREFERENCE if dtype in self.capabilities.dtypes]
        for variant in list(found):
            if variant.dtype is DType.fp32 and self.has("tf32"):
                found.append(replace(variant, precision="tf32"))
            if variant.dtype is DType.e4m3 and self.has("fast"):
                found.append(replace(variant, precision="fast"))
        return [_path(example_of(variant, self.backend)) for variant in found]

    @property
    def packed_modes(self) -> list[Path]:
        """One path for each pair that has a packed factor, with a 16-bit A first."""
        recipes = packed_recipes(self.capabilities)
        recipes.sort(key=lambda recipe: (bool(recipe.packed_a), _PREFERENCE.index(recipe.dtype)))
        return [_path(example_of(recipe, self.backend)) for recipe in recipes]

    def example(self, name: str) -> Example | None:
        """That of the named variant, if there is one."""
        return next((example_of(v, self.backend) for v in self.backend.variants if v.name == name), None)

    def has(self, feature: str) -> bool:
        return feature in self.capabilities.features

    def forcing(self, case: Case) -> dict[str, Any]:
        """The keywords of `gemm.matmul` that select the case's backend and configuration."""
        recipes = {variant.name: variant.config for variant in self.backend.variants}
        return {
            "backend": self.backend,
            "config": (recipes[case.variant] if case.variant else case.config) or None,
        }

    def on_streams(self, case: Case) -> list[Case]:
        """The case replayed from a capture, and queued behind other work, if the device has streams."""
        if not self.has_streams:
            return []
        return [replace(case, procedure="replay"), replace(case, procedure="queue")]

    def floating(self, case: Case) -> Case | None:
        """The case with an output that can take an epilogue, or None if the backend has none."""
        outputs = (case.output, DType.fp32, DType.bf16, DType.fp16)
        declared = self.capabilities.dtypes.get(case.dtype, ())
        output = next((dtype for dtype in outputs if dtype in declared and not dtype.is_integer), None)
        return output and with_output(case, output)

    def widest(self, case: Case) -> Case:
        """The case with an fp32 output, if the backend has one and it is the wider."""
        is_wider = case.output.itemsize < 4 and DType.fp32 in self.capabilities.dtypes.get(case.dtype, ())
        return with_output(case, DType.fp32) if is_wider else case

    def fused(self, case: Case) -> Case | None:
        """The case with as much of an exact epilogue as the backend has. All such cases share one kernel."""
        base = self.floating(case)
        if case.groups_along_k:
            return base and replace(base, alpha=2.0)
        fields: dict[str, Any] = {"alpha": 2.0, "bias": self.has("bias")}
        if self.has("c") and not case.offsets:
            fields |= {"c": case.d, "beta": -0.5}
        if self.has("relu"):
            fields["activation"] = "relu"
        return base and replace(base, **fields)


def example_case(example: Example) -> Case:
    """The same call, with the suite's own storage and data."""
    recipe = example.recipe
    style = "padded" if recipe.aligned else "unaligned"
    case = Case(
        "variants",
        *example.shape,
        recipe.dtype,
        precision=recipe.precision or "",
        packed_a=recipe.packed_a,
        packed_b=recipe.packed_b,
        variant=recipe.name,
        a=f"{recipe.layout[0]}:{style}",
        b=f"{recipe.layout[1]}:{style}",
        d=f"r:{style}",
        offsets=example.offsets,
        groups_along_k=example.groups_along_k,
        gathered_from=example.shape[0] if example.is_gathered else 0,
        **(BLOCK_SCALES if example.is_block_scaled else {}),
    )
    return with_output(case, example.output)


def _path(example: Example) -> Path:
    case, edges = example_case(example), edges_of(example.recipe)
    if case.offsets:
        case = replace(case, offsets=(*case.offsets[:-1], TO_THE_END))
    return Path(_past(case, [axis[0] for axis in edges]), edges)


def with_output(case: Case, output: DType) -> Case:
    return replace(case, out_dtype=None if output is case.dtype.default_output else output)


def inexact(case: Case) -> Case:
    """Data whose sum depends on the order of its terms, where the type has any."""
    return replace(case, data="integers" if case.dtype.is_integer else "normal")


def styled(storage: str, style: str) -> str:
    """The same order, in another style."""
    return f"{storage[0]}:{style}"


def aligned(size: int) -> int:
    return -(-size // ALIGNED) * ALIGNED


def _past(case: Case, edges: list[int]) -> Case:
    m, n, k = past(edges)
    return replace(case, m=m, n=n, k=k)
