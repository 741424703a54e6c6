"""What there is to test: a backend's paths, each as a case that the clauses then vary."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from gemm import DType
from gemm.contract import Backend, Capabilities, Device, Variant
from gemm_conformance.case import Case
from gemm_conformance.certificate import Level

#: Sizes that are multiples of this suit a copy engine or a vector load in every type.
ALIGNED = 16

#: The fields of a case that is scaled as DeepSeek-V3 is.
BLOCK_SCALES: dict[str, Any] = {"scale_a": "block", "scale_b": "tile"}

#: Common tile sizes, for a path that declares no edges of its own.
_USUAL_EDGES = (64, 128)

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
        return self.level == "full" and not self.device.emulated

    @property
    def capabilities(self) -> Capabilities:
        # A backend need not inherit the contract's defaults.
        return getattr(type(self.backend), "capabilities_on", Backend.capabilities_on)(
            self.backend, self.device
        )

    @property
    def declared(self) -> list[Variant]:
        """The backend's variants, less those of a type that it says this device lacks."""
        lacking = self.backend.capabilities.dtypes.keys() - self.capabilities.dtypes.keys()
        return [variant for variant in self.backend.variants if variant.dtype not in lacking]

    @property
    def variants(self) -> list[Path]:
        """One path for each recipe, named for the first variant that has it."""
        first = (v for v in self.declared if self.sharing_recipe(v.name)[0] == v.name)
        return [variant_path(variant, self.backend) for variant in first]

    @property
    def modes(self) -> list[Path]:
        """One path for each input type and precision, the preferred type first."""
        found = [Variant("", dtype) for dtype in _PREFERENCE if dtype in self.capabilities.dtypes]
        for variant in list(found):
            if variant.dtype is DType.fp32 and self.has("tf32"):
                found.append(replace(variant, precision="tf32"))
            if variant.dtype is DType.e4m3 and self.has("fast"):
                found.append(replace(variant, precision="fast"))
        return [variant_path(variant, self.backend) for variant in found]

    def sharing_recipe(self, name: str) -> list[str]:
        """The variants that one call reaches together, the named one among them."""
        recipes = {variant.name: vars(variant) | {"name": ""} for variant in self.backend.variants}
        return [other for other, recipe in recipes.items() if recipe == recipes.get(name)]

    def has(self, feature: str) -> bool:
        return feature in self.capabilities.features

    def forcing(self, case: Case) -> dict[str, Any]:
        """The keywords of `gemm.matmul` that select the case's backend and configuration."""
        recipes = {variant.name: variant.config for variant in self.backend.variants}
        return {
            "backend": self.backend,
            "config": (recipes[case.variant] if case.variant else case.config) or None,
        }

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
        fields: dict[str, Any] = {"alpha": 2.0, "bias": self.has("bias")}
        if self.has("c") and not case.offsets:
            fields |= {"c": case.d, "beta": -0.5}
        if self.has("relu"):
            fields["activation"] = "relu"
        return base and replace(base, **fields)


def variant_path(variant: Variant, backend: Backend) -> Path:
    style = "padded" if variant.aligned else "unaligned"
    case = Case(
        "variants",
        0,
        0,
        0,
        variant.dtype,
        precision=variant.precision or "",
        variant=variant.name,
        a=f"{variant.layout[0]}:{style}",
        b=f"{variant.layout[1]}:{style}",
        d=f"r:{style}",
    )
    if "block_scale" in variant.features:
        case = replace(case, **BLOCK_SCALES)
    if "grouped" in variant.features:
        case = replace(case, offsets=(3, 3, 14, 2**20))
    default = variant.dtype.default_output
    declared = backend.capabilities.dtypes.get(variant.dtype) or [default]
    case = with_output(case, variant.out_dtype or (default if default in declared else declared[0]))
    given = (variant.m_edges, variant.n_edges, variant.k_edges)
    edges = tuple(tuple(sorted(set(axis))) or _USUAL_EDGES for axis in given)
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
    """The margins differ, so that equal edges do not give a square."""
    m, n, k = (aligned(edge) + margin * ALIGNED for edge, margin in zip(edges, (1, 2, 3), strict=True))
    return replace(case, m=m, n=n, k=k)
