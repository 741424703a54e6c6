"""The plugin contract: what a backend, its kernels, its devices and its arrays provide.

A plugin is a module in the entry-point group `gemm` that implements the hooks at the end of this file.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

import pluggy

from gemm.array_library import Allocator, ArrayLibrary, Description, Flaw, Recogniser
from gemm.device import Buffer, Device, Roofline
from gemm.dtypes import DType
from gemm.epilogue import FORMULAS
from gemm.errors import UnfitCompiler, Unsupported
from gemm.fingerprint import source_digest
from gemm.formats import PACKED, TRAITS, Block, Format, Formats, Scaling, listed
from gemm.host import HOST
from gemm.layout import Order
from gemm.operands import Operand, Operands
from gemm.packing import Packing, Plane, PlaneOrder
from gemm.routing import Combine, RoutingStep, Sort, Spread
from gemm.spec import PRECISIONS, Precision, Spec

__all__ = [
    "CONTRACT_VERSION",
    "FEATURES",
    "PACKED",
    "Allocator",
    "ArrayLibrary",
    "Backend",
    "Buffer",
    "Capabilities",
    "Combine",
    "Description",
    "Device",
    "Evidence",
    "Flaw",
    "Format",
    "Formats",
    "Kernel",
    "NoConfig",
    "Operands",
    "Order",
    "Packing",
    "Plane",
    "PlaneOrder",
    "Quantization",
    "Recogniser",
    "Roofline",
    "RoutingStep",
    "Scaling",
    "Sort",
    "Spread",
    "UnfitCompiler",
    "Variant",
    "cache_folder",
    "hookimpl",
    "progress",
    "source_digest",
]

#: The version of this contract. A backend states the one that it was written for.
CONTRACT_VERSION = 1

#: Everything that `Spec.features` can name, and "routing", which says that a backend has `build_routing`.
FEATURES = frozenset(
    (
        "c",
        "bias",
        "scale",
        "block_scale",
        "mixed_fp8",
        "batch_invariant",
        "grouped",
        "grouped_k",
        "gathered",
        "routing",
        "wide_int8",
        "separate_up",
        "gate_gradient",
        *TRAITS,
        *FORMULAS,
        *PRECISIONS,
    )
)

Evidence = Literal["hardware", "other hardware", "emulated"]

#: Slow work reports here as (what, done, total). The command line sets it to draw a progress bar.
progress: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("gemm.progress", default=None)


@dataclass(frozen=True)
class Capabilities:
    """What a backend can be given. The core refuses the rest on its behalf.

    Every backend takes alpha, any strides and alignment, and K = 0. It is never given an empty D.
    """

    #: Each input type, with the output types that it can give.
    dtypes: Mapping[DType, Sequence[DType]]
    #: A subset of `FEATURES`.
    features: frozenset[str] = frozenset()
    #: How many batch axes one kernel takes. The core loops over any more.
    batch_axes: int = 0
    #: The (A, B, D) that it takes, if these are fewer than `dtypes` and `features` allow together.
    formats: Collection[Formats] | None = None
    #: The (A, B) with a packed factor that it takes, such as ("bf16", "int4") or ("nvfp4", "nvfp4"). The
    #: outputs are those of the other factor's type, or fp16, bf16 and fp32 if both are packed.
    packed: Collection[tuple[str, str]] = ()

    def lack(self, spec: Spec) -> str | None:
        """What it would have to declare in order to be given `spec`, or None."""
        formats = spec.formats
        if formats.is_packed and formats.pair not in self.packed:
            if not self.packed:
                return "does not multiply packed matrices"
            own, *known = map(" by ".join, (formats.pair, *self.packed))
            return f"does not multiply {own} (only {listed(known)})"
        for dtype in (factor.dtype for factor in (spec.a, spec.b) if not factor.packing):
            if (outputs := self.dtypes.get(dtype)) is None:
                return f"does not multiply {dtype} (only {listed(self.dtypes)})"
            if spec.d.dtype not in outputs:
                return f"does not give {spec.d.dtype} from {dtype} (only {listed(outputs)})"
        if missing := spec.features.difference(self.features):
            return f"does not support {listed(sorted(missing))}"
        if self.formats is not None and not formats.is_packed and formats not in self.formats:
            return f"does not take {formats}"
        return None


@dataclass(frozen=True)
class Variant:
    """A distinct path through a backend's kernels, with a recipe for a call that takes it."""

    name: str
    dtype: DType
    out_dtype: DType | None = None
    precision: Precision | None = None
    #: A's order and then B's: "rc", "rr", "cr" or "cc".
    layout: str = "rc"
    #: The fields to fix through `config=`.
    config: Mapping[str, object] = field(default_factory=dict)
    #: Whether the path needs operands whose rows start on 16 bytes, or is taken by those that do not.
    aligned: bool = True
    #: The sizes of M, N and K at which the path's behaviour changes: a tile, a cluster, a full ring.
    m_edges: tuple[int, ...] = ()
    n_edges: tuple[int, ...] = ()
    k_edges: tuple[int, ...] = ()
    #: Those of "block_scale", "grouped", "grouped_k" and "gathered" that a call must use, to take the path.
    features: frozenset[str] = frozenset()
    #: The format of a factor that is packed, such as "mxfp4" or "int4:fp16:1x32:zero_points". `dtype` is then
    #: the other factor's type, or bf16 if both are packed.
    packed_a: str = ""
    packed_b: str = ""


@dataclass(frozen=True)
class Kernel:
    """A spec, built and ready to run."""

    name: str
    #: Queues the product on a stream. It may be called from several threads at once. One that is a
    #: `gemm.native.NativeRun` also offers a native entry, so that a caller in C++ needs no Python.
    run: Callable[[Operands, int], None]
    #: The names of the declared variants that it goes through.
    variants: frozenset[str] = frozenset()
    scratch_bytes: int = 0
    #: Packed factors start on 16 bytes. For a type of code that needs more, how many. The core copies others.
    code_alignments: tuple[tuple[DType, int], ...] = ()


@dataclass(frozen=True)
class Quantization:
    """The work of `gemm.quantize` or `gemm.pack`. Each array has up to two batch axes, and none is empty."""

    #: `Operands.a`: fp16, bf16 or fp32, with any strides.
    x: Operand
    #: `Operands.d`: FP8 of the same shape, or a packed matrix, every byte of which must be written.
    values: Operand
    #: The rows and columns that share a scale. It may be larger than the matrix.
    block: Block
    #: `Operands.scale_a`: fp32, one for each block. A packed matrix holds its own instead.
    scales: Operand | None = None


@dataclass(frozen=True)
class NoConfig:
    """The configuration of a backend that has no choices to make."""


class Backend(Protocol):
    """A family of kernels. A backend subclasses this, and so inherits whatever the contract gains."""

    name: str
    #: The `CONTRACT_VERSION` that it was written for, as a literal.
    contract: int
    capabilities: Capabilities
    description: str = ""
    aliases: tuple[str, ...] = ()
    #: The kinds of device that it runs on, its own hardware first: such as "cpu", "cuda" or "emulator".
    device_kinds: tuple[str, ...] = ("cpu",)
    #: With no backend named, the highest priority that accepts the job runs it. None is never chosen.
    priority: int | None = None
    #: The best evidence that stands behind it. With "emulated" or "other hardware", it must pass a
    #: self-check before its first product on a device for which `is_native` holds.
    evidence: Evidence | None = None
    #: A frozen dataclass, whose fields are of type int, bool or str.
    config_type: type = NoConfig
    variants: Sequence[Variant] = ()

    def open(self, device: str) -> Device:
        """The device of that name, or `Unsupported` with the reason why this backend cannot run on it."""
        return HOST

    def is_native(self, device: Device) -> bool:
        """Whether `device` is the hardware that the kernels were written for."""
        return not device.emulated

    def capabilities_on(self, device: Device) -> Capabilities:
        """The part of `capabilities` that this device has. `configs` refuses the rest, with the reason."""
        return self.capabilities

    def plane_orders(self, packing: Packing, device: Device) -> Mapping[str, PlaneOrder]:
        """The planes of such a matrix that its kernels read in an order of their own, whatever the product.

        A `Packed` takes this order when it comes to the device. A spec always has it.
        """
        return {}

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> Sequence[Any]:
        """The configurations for `spec` that have the `fixed` fields, best first, or `Unsupported`."""
        return [self.config_type(**fixed)]

    def build(self, spec: Spec, config: Any, device: Device) -> Kernel:
        """Compile and prepare one of those configurations."""

    def quantizer(self, job: Quantization, device: Device) -> Kernel:
        """A kernel that gives exactly the host's bits. Without one, the array's own library does the work."""
        raise Unsupported(f"{self.name} has no kernel that quantises")

    def build_routing(self, step: RoutingStep, device: Device) -> Kernel:
        """A step of a layer of experts, with no scratch memory. A GPU's rows are only fp16 or bf16."""
        raise Unsupported(f"{self.name} does not support routing")

    def catalogue(self, spec: Spec, device: Device) -> Iterable[Callable[[], object]]:
        """The kernels that it can choose for products like `spec` at any size, the likeliest first.

        Each is a function that compiles the kernel into the cache, and equals any other for the same kernel.
        It is pickled, to be called in another process. The device may be a data sheet.
        """
        return ()

    def build_native(self) -> None:
        """Build any library that its kernels' native entries need, without touching a device."""
        return

    def lag(self, spec: Spec, device: Device) -> str | None:
        """Why it is known to be slower at `spec` than the vendor's library, which PyTorch then keeps."""
        return None

    def gives_way(self, spec: Spec, device: Device) -> str | None:
        """Why the device's other backends should be asked first, when the caller has named none."""
        return None

    def is_timed_on(self, device: Device) -> bool:
        """Whether its speed has been measured on a card like this one."""
        return False

    def fingerprint(self) -> str:
        """A hash that changes when the kernels do. Tuning files and certificates are keyed by it.

        By default it covers the package that defines the backend. Extend it for sources that lie elsewhere.
        """
        return source_digest(type(self))


#: Each plan asks for the cache, and a `Path` is slow to make.
_path = functools.lru_cache(maxsize=1)(Path)


def cache_folder() -> Path:
    """Where a backend keeps what it can make again, such as compiled kernels. It may not exist yet."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    return _path(os.path.expanduser(os.environ.get("GEMM_CACHE_DIR") or os.path.join(caches, "gemm")))


hookimpl = pluggy.HookimplMarker("gemm")
hookspec = pluggy.HookspecMarker("gemm")


class Hooks(Protocol):
    """The hooks. The first two may start no driver, since every listing calls them."""

    @hookspec
    def gemm_backends(self) -> Iterable[Backend]:
        """The plugin's backends."""

    @hookspec
    def gemm_commands(self) -> Mapping[str, Callable[..., None] | str]:
        """Subcommands for `gemm`, by name: Typer functions, or "module:function" to import one on demand."""

    @hookspec
    def gemm_arrays(self, array_type: type) -> ArrayLibrary | None:
        """The library of arrays of this type, if it is one of the plugin's. It is asked once a type."""

    @hookspec
    def gemm_stream(self, library: str, device: str) -> Callable[[], int] | None:
        """A reader of the current stream of another's library, such as "PyTorch", on the plugin's device."""
