"""mcc's tuning options: those that it knows, and of them those under which a kernel is still right."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import gemm
from gemm import DeviceArray, DeviceError, Spec
from gemm.contract import Backend, Operands, Variant
from gemm.spec import ROLES
from gemm.verification import example_of, verify_gradient
from gemm_kit import Program, cache, terms
from gemm_musa_s4000 import pymusa
from gemm_musa_s4000.config import STEP_K, Config, k_major
from gemm_musa_s4000.device import MusaDevice, compile_probe, compile_program
from gemm_musa_s4000.launches import launch_for
from gemm_musa_s4000.pymusa import compiler

#: Each follows -mllvm. They are kept or dropped by group: scheduling, loads and stores, and addressing.
OPTION_GROUPS = (
    (
        "-enable-post-misched",
        "-mtgpu-enable-postra-sched=1",
        "-mtgpu-enable-max-ilp-scheduling-strategy=1",
        "-misched=mtgpu-max-ilp",
    ),
    (
        "-mtgpu-load-store-opt",
        "-mtgpu-fold-global-ldst=1",
        "-mtgpu-load-cluster-mutation=1",
        "-mtgpu-store-cluster-mutation=1",
        "-mtgpu-memory-sched-mutation=1",
    ),
    ("-mtgpu-tiny-offset-hint=1", "-enable-ldma-index"),
)

_RIGHT, _WRONG, _UNKNOWN = b"right", b"wrong", b"unknown"


@dataclass(frozen=True)
class Trial:
    """Builds of one kernel under different options, each run on exact integers."""

    backend: Backend
    spec: Spec
    config: Config
    program: Program
    device: MusaDevice

    def checked_options(self) -> list[str]:
        """All that mcc knows, if the kernel is right with them. If not, each group that leaves it right."""
        groups = [group for group in _known_groups(compiler.find_mcc()) if group]
        every = [flag for group in groups for flag in group]
        if not every or self._is_right(every):
            return every
        kept: list[str] = []
        for group in groups:
            if self._is_right([*kept, *group]):
                kept += group
        return kept

    def _is_right(self, options: Sequence[str]) -> bool:
        try:
            binary = compile_program(self.program, options)
        except pymusa.CompileError:
            return False
        identity = repr(("verdict 1", self.device.description, self.device.driver)).encode()
        key = hashlib.sha256(identity + binary).hexdigest()
        if (verdict := cache.read(key)) not in (_RIGHT, _WRONG):
            arrays = {slot: DeviceArray.from_numpy(x, self.device) for slot, x in self._operands().items()}
            cache.write(key, _WRONG)  # which stands if the build takes the process down
            verdict = _UNKNOWN  # as after Ctrl-C, or on a full card
            try:
                verdict = _RIGHT if self._passes(options, arrays) else _WRONG
            finally:
                cache.write(key, verdict)
        return verdict == _RIGHT

    def _operands(self) -> dict[str, Any]:
        """An example with ragged tiles and a ragged K, and with the terms that this binary reads.

        Each term is constant, so it reads the same whichever of its strides the binary takes for zero.
        """
        spec, m, n = self.spec, self.config.tile + 40, self.config.tile + 24
        a_k_major, b_k_major = k_major(spec)
        layout = ("r" if a_k_major else "c") + ("c" if b_k_major else "r")
        recipe = Variant("", spec.a.dtype, spec.d.dtype, layout=layout)
        given = replace(example_of(recipe, self.backend), shape=(m, spec.halves * n, 3 * STEP_K + 8)).arrays
        values = {"a": given["a"], "b": given["b"]}
        for slot in spec.operands.keys() & ("d", "z_in", "z_out"):
            value = 2 if slot == "z_in" else np.nan
            values[slot] = np.full((m, spec.halves_in(slot) * n), value, spec.d.dtype.numpy)
        for slot, term in terms(spec).items():
            if term:
                shape = [{"m": m, "n": spec.halves * n, None: 1}[axis] for axis in ROLES[slot].axes]
                values[slot] = np.full(shape, 2, term.dtype.numpy)
        return values

    def _passes(self, options: Sequence[str], arrays: Mapping[str, DeviceArray]) -> bool:
        """It is launched directly, since a plan for the small product might ask for another binary."""
        operands: dict[str, Any] = dict.fromkeys(self.spec.operands)
        operands |= {slot: array.operand for slot, array in arrays.items()}
        stacked = replace(self.spec, **operands)
        launch = replace(launch_for(stacked, self.config), program=self.program)
        call = {slot: array.address for slot, array in arrays.items()} | {"alpha": 1.0, "beta": 1.0}
        try:
            run = self.device.prepare(launch, options)
            run(Operands._make(call.get(field, 0) for field in Operands._fields), self.device.stream())
            values: dict[str, Any] = {slot: array.to_numpy() for slot, array in arrays.items()}
        except DeviceError:
            return False
        if "bias" in values:
            values["bias"] = values["bias"][0]
        d, z_out = values.pop("d"), values.pop("z_out", None)
        if z_out is not None and not gemm.verify(z_out, **values, bound="exact"):
            return False
        check: Any = verify_gradient if self.spec.z_in else gemm.verify
        return bool(check(d, **values, activation=self.spec.activation, bound="exact"))


@functools.cache
def _known_groups(mcc: str) -> list[list[str]]:
    """`mcc` is the key of the cache."""

    def is_known(option: str) -> bool:
        try:
            compile_probe(["-mllvm", option], is_cached=True)
        except pymusa.CompileError:
            return False
        return True

    return [
        [flag for option in filter(is_known, group) for flag in ("-mllvm", option)] for group in OPTION_GROUPS
    ]
