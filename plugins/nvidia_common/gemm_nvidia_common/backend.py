"""The part of a backend that is the same for every NVIDIA architecture."""

from __future__ import annotations

import abc
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from gemm import DType, GemmError, Spec, Unsupported
from gemm.contract import Backend, Capabilities, Device, Kernel, Quantization, RoutingStep
from gemm.diagnostics import Explanation, Finding, Tiling
from gemm.epilogue import ACTIVATIONS
from gemm_kit import FLOATS, Address, Launch, Product, Program, fingerprint_with_kit
from gemm_nvidia_common import background, lags, native_launch
from gemm_nvidia_common.card import NvidiaDevice
from gemm_nvidia_common.catalogue import Compilation, programs
from gemm_nvidia_common.compiler import idle_program, is_cached
from gemm_nvidia_common.data_sheets import SHEETS, NvidiaSheet
from gemm_nvidia_common.devices import open_nvidia
from gemm_nvidia_common.emulation_limit import check_emulable
from gemm_nvidia_common.finish import finish_launch
from gemm_nvidia_common.limb_choice import case_for_fmas, obstacle_to_limbs
from gemm_nvidia_common.limbs import is_true_fp32
from gemm_nvidia_common.listings import resources
from gemm_nvidia_common.quantize import quantize_launches
from gemm_nvidia_common.relocation import relocated
from gemm_nvidia_common.routing import routing_launch
from gemm_nvidia_common.sections import Sections
from gemm_nvidia_common.wide_sums import Runs, has_wide_sums, main_spec

#: What the tensor cores of every architecture take, with the shared epilogue.
CAPABILITIES = Capabilities(
    dtypes={
        **dict.fromkeys((*FLOATS, DType.e4m3, DType.e5m2), FLOATS),
        DType.int8: (DType.int32, DType.int64, *FLOATS),
    },
    features=frozenset({"c", "bias", "scale", *ACTIVATIONS, "mixed_fp8", "tf32", "fast", "wide_int8"}),
    batch_axes=2,
)

_UNSEEN = "its true fp32 should be faster here, but has run on no card, so it must be named"

#: The programs that this process has built, which need no second look in the cache.
_built: set[Program] = set()


@dataclass(frozen=True)
class Design:
    """What a configuration comes to for one spec, before anything is compiled."""

    name: str
    launches: Sequence[Launch]
    variants: frozenset[str]
    scratch_bytes: int
    tiling: Tiling


class NvidiaBackend(Backend):
    """A subclass lists its candidate configurations, and designs the launches for one."""

    device_kinds = ("cuda", "emulator")
    #: The cards that `takes` accepts, in words.
    needs: str
    #: The compute capability that the emulator has by default.
    emulated_capability: tuple[int, int]
    #: When it is given true fp32 as the limbs of `limbs.cuh`. Their accuracy rests on how the tensor cores
    #: round and overflow, which only a card can show, so until one has, the backend must be named.
    splits_fp32: Literal["never", "when named", "where it pays"] = "never"

    @abc.abstractmethod
    def takes(self, capability: tuple[int, int]) -> bool: ...

    def candidates(self, spec: Spec, device: NvidiaDevice, fixed: Mapping[str, Any]) -> Sequence[Any]:
        """As `configs`. Like `estimate` and `design`, it is never given int8 sums that need 64 bits."""
        return super().configs(spec, device, fixed)

    def estimate(self, spec: Spec, config: Any, device: NvidiaDevice) -> float:
        """As `cost`."""
        return math.nan

    @abc.abstractmethod
    def design(self, spec: Spec, config: Any, device: NvidiaDevice) -> Design: ...

    def choices(self, spec: Spec, device: NvidiaDevice) -> Iterable[Mapping[str, Any]]:
        """Sets of config fields, to close the catalogue: one for each kernel that `candidates` can put first.

        They stand for every size of this kind of product, so each fixes whatever field a kernel's source
        depends on and a size could change. Those that `spec` cannot take are passed over. M = 1 is asked
        about apart. With none, the catalogue holds the kernels of one N and K, for up to 16,384 rows.
        """
        return ()

    def emulation_cost(self, spec: Spec) -> int:
        """How many times as long it takes to emulate as a kernel that uses wgmma."""
        return 1

    def open(self, device: str) -> Device:
        opened = open_nvidia(device, self.emulated_capability)
        if not self.takes(opened.card.capability):
            raise Unsupported(
                f"{self.name} needs {self.needs}, and {device} ({opened.description}) is {opened.card.target}"
            )
        return opened

    def configs(self, spec: Spec, device: Device, fixed: Mapping[str, Any]) -> Sequence[Any]:
        return self.candidates(self._main_spec(spec), cast(NvidiaDevice, device), fixed)

    def cost(self, spec: Spec, config: Any, device: Device) -> float:
        return self.estimate(self._main_spec(spec), config, cast(NvidiaDevice, device))

    def build(self, spec: Spec, config: Any, device: Device) -> Kernel:
        if device.emulated:
            check_emulable(spec, self.emulation_cost(spec))
        gpu = cast(NvidiaDevice, device)
        design = self._whole_design(spec, config, gpu)
        if not device.emulated:
            self._compile_siblings(spec, config, gpu, design)
        return Kernel(
            self._named(spec, design), gpu.prepare(design.launches), design.variants, design.scratch_bytes
        )

    def quantizer(self, job: Quantization, device: Device) -> Kernel:
        gpu = cast(NvidiaDevice, device)
        launches, scratch_bytes = quantize_launches(job, gpu.card)
        return Kernel(f"{self.name}_quantize", gpu.prepare(launches), scratch_bytes=scratch_bytes)

    def build_routing(self, step: RoutingStep, device: Device) -> Kernel:
        gpu = cast(NvidiaDevice, device)
        launch = routing_launch(step, gpu.card.target)
        return Kernel(launch.program.entry, gpu.prepare([launch]))

    def catalogue(self, spec: Spec, device: Device) -> Iterator[Compilation]:
        gpu = cast(NvidiaDevice, device)

        def launches(example: Spec, fields: Mapping[str, Any]) -> Sequence[Launch]:
            return self._whole_design(example, self.configs(example, gpu, fields)[0], gpu).launches

        for program in programs(spec, lambda example: self.choices(self._main_spec(example), gpu), launches):
            yield Compilation.of(program, gpu.emulated)
        if not gpu.emulated:
            yield Compilation(idle_program(gpu.card.target))

    def build_native(self) -> None:
        native_launch.library()

    def lag(self, spec: Spec, device: Device) -> str | None:
        return None if self._splits(spec) else lags.lag(spec, cast(NvidiaDevice, device).card)

    def gives_way(self, spec: Spec, device: Device) -> str | None:
        if not self._splits(spec):
            return None
        is_unseen = self.splits_fp32 == "when named"
        return case_for_fmas(spec, device.roofline) or (_UNSEEN if is_unseen else None)

    def is_timed_on(self, device: Device) -> bool:
        return any(card in device.description for card in ("H100", "H200"))

    def fingerprint(self) -> str:
        return fingerprint_with_kit(type(self), NvidiaBackend)

    def cards(self) -> Mapping[str, Device]:
        return {name: sheet for name, sheet in SHEETS.items() if self.takes(sheet.card.capability)}

    def explain(self, spec: Spec, config: Any, device: Device) -> Explanation:
        design = self._whole_design(spec, config, cast(NvidiaDevice, device))
        launches = [resources(launch) for launch in design.launches]
        tiling = design.tiling if spec.k else None
        return Explanation(self._named(spec, design), design.variants, design.scratch_bytes, tiling, launches)

    def diagnose(self) -> Iterable[Finding]:
        from gemm_nvidia_common.doctor import findings

        return findings()

    def _compile_siblings(self, spec: Spec, config: Any, device: NvidiaDevice, design: Design) -> None:
        """A call that misses the cache with the default config will be followed by others of its kind.

        So will one that finds its kernel only because another layer's miss has had it compiled.
        """
        new = {launch.program for launch in design.launches} - _built
        _built.update(new)
        is_miss = not all(map(is_cached, new))
        if (is_miss or background.is_news(self, spec, device)) and background.is_wanted():
            with contextlib.suppress(GemmError):
                if config == self.configs(spec, device, {})[0]:
                    background.compile_catalogue(self, spec, NvidiaSheet.of(device))

    def _splits(self, spec: Spec) -> bool:
        return self.splits_fp32 != "never" and is_true_fp32(spec)

    def _main_spec(self, spec: Spec) -> Spec:
        """The product that the main kernel is configured for."""
        if not self._splits(spec):
            return main_spec(spec)
        if obstacle := obstacle_to_limbs(spec):
            raise Unsupported(f"{self.name} cannot run this product: {obstacle}; backend sm80 can")
        return Sections(spec).typical

    def _whole_design(self, spec: Spec, config: Any, device: NvidiaDevice) -> Design:
        """The subclass's design, repeated for each section of D or run of K if the product needs those."""
        if self._splits(spec) and (sections := Sections(spec)).largest is not spec:
            return self._in_sections(sections, config, device)
        if has_wide_sums(spec):
            return self._in_runs(spec, config, device)
        return self.design(spec, config, device)

    def _in_sections(self, sections: Sections, config: Any, device: NvidiaDevice) -> Design:
        listed = list(sections)
        designs = {
            one: self.design(one, self.candidates(one, device, vars(config))[0], device)  # which checks it
            for one in dict.fromkeys(one for one, _ in listed)
        }
        launches = [relocated(launch, origins) for one, origins in listed for launch in designs[one].launches]
        scratch_bytes = max(design.scratch_bytes for design in designs.values())
        return replace(designs[sections.largest], launches=launches, scratch_bytes=scratch_bytes)

    def _in_runs(self, spec: Spec, config: Any, device: NvidiaDevice) -> Design:
        runs = Runs(spec)
        designs = [self.design(run, config, device) for run in runs]
        launches = [runs.placed(index, one) for index, run in enumerate(designs) for one in run.launches]
        finish = finish_launch(Product.of(spec), launches[0].program.target, Address("scratch"), runs.count)
        return replace(
            designs[0],
            launches=[*launches, replace(finish, starts_early=launches[0].starts_early)],
            scratch_bytes=runs.scratch_bytes + max(run.scratch_bytes for run in designs),
        )

    def _named(self, spec: Spec, design: Design) -> str:
        return design.name if spec.k else f"{self.name}_finish"
