"""The check that needs no tolerance: poison the output, multiply exact integers, and verify.

`gemm run`, the self-check and a variant's example make an `ExactCall`. The benchmark and the conformance
suite keep their arrays in memory of their own, and take its parts.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemm.arrays.device_array import DeviceArray
from gemm.contract import Device
from gemm.epilogue import Activation
from gemm.formats import Scale
from gemm.host import HostBuffer
from gemm.layout import Layout
from gemm.packing import PackedBytes
from gemm.runtime.built_plan import Plan
from gemm.spec import Operand, Precision
from gemm.verification.data import exact_operands
from gemm.verification.expectation import verify
from gemm.verification.packed_data import as_planned, packed_data
from gemm.verification.verdict import Verdict

#: A byte that makes a NaN in every floating type, so that an element which a kernel fails to write is wrong.
POISON = 0xFF
#: Powers of two other than 1, so that no scale can be left out unseen.
SCALES = (0.25, 2.0, 4.0)

_LARGEST_ADDEND = 8


@dataclass(frozen=True)
class ExactCall:
    """A call that has only one right result."""

    #: Host arrays by their names in `matmul`, as from `exact_arrays`.
    arrays: Mapping[str, Any]
    activation: Activation | None = None
    precision: Precision | None = None

    def run(self, plan: Plan, device: Device) -> NDArray[Any]:
        """The result, from fresh copies of the arrays. The plan's own alpha and beta might round."""
        copies = {name: uploaded(array, plan, device) for name, array in self.arrays.items()}
        result: DeviceArray = plan(**copies, alpha=1.0, beta=1.0 if "c" in copies else None)
        return result.to_numpy()

    def verify(self, result: NDArray[Any]) -> Verdict:
        arrays = dict(self.arrays)
        if "rows" in arrays:
            arrays["a"] = arrays["a"][arrays.pop("rows")]
        return verify(result, **arrays, activation=self.activation, precision=self.precision, bound="exact")


def exact_arrays(operands: Mapping[str, Operand], seed: int = 0) -> dict[str, Any]:
    """Values for dense operands, by their names in `matmul`. `out` is among them, and is all poison."""
    arrays = dict(zip("ab", exact_factors(operands["a"], operands["b"], operands["out"], seed), strict=True))
    random = np.random.default_rng(seed)
    for name, operand in operands.items():
        if name not in arrays:
            arrays[name] = array = poisoned(operand)
            if name.startswith("scale"):
                array[...] = random.choice(SCALES, array.shape)
            elif name != "out":
                array[...] = random.integers(-_LARGEST_ADDEND, _LARGEST_ADDEND + 1, array.shape, np.int8)
    return arrays


def exact_factors(a: Operand, b: Operand, out: Operand, seed: int = 0) -> tuple[Any, Any]:
    """Signs for a dense A and B, among which one lost term shows. Either may be a vector, or have a batch."""
    if a.packing or b.packing:
        return _alone(a, seed, is_b=False), _alone(b, seed, is_b=True)
    a_shape, b_shape = a.layout.shape, b.layout.shape
    (m, k), n = (1, *a_shape)[-2:], b_shape[-1] if len(b_shape) > 1 else 1
    layout = "".join("r" if x.strides == Layout.dense(x.shape).strides else "c" for x in (a.layout, b.layout))
    kind: dict[str, Any] = {"b_dtype": b.dtype, "out_dtype": out.dtype, "layout": layout, "seed": seed}
    # One at a time, since each has batch axes of its own.
    return (
        exact_operands("signs", m, 0, k, a.dtype, batch=a_shape[:-2], **kind)[0].reshape(a_shape),
        exact_operands("signs", 0, n, k, a.dtype, batch=b_shape[:-2], **kind)[1].reshape(b_shape),
    )


def _alone(operand: Operand, seed: int, is_b: bool) -> Any:
    """A factor of a product that has a packed one."""
    if operand.packing:
        return packed_data(operand, "exact", seed, is_b=is_b)
    signs = poisoned(operand)
    signs[...] = np.random.default_rng(seed).integers(0, 2, signs.shape, np.int8) * 2 - 1
    return signs


def poisoned(operand: Operand) -> NDArray[Any]:
    """A host array in a dense operand's layout, full of poison."""
    memory = HostBuffer(operand.byte_span[1]).bytes
    memory.fill(POISON)
    return np.ndarray(operand.layout.shape, operand.dtype.numpy, memory, 0, operand.byte_strides)


def poison(array: DeviceArray) -> None:
    """Queue the poisoning of an array, and of any gaps in it."""
    low, high = array.operand.byte_span
    if high > low:
        array.device.fill(array.address + low, POISON, high - low)


def uploaded(array: Any, plan: Plan, device: Device) -> Any:
    """A copy of one of the plan's arguments."""
    if isinstance(array, Scale):
        return replace(array, array=uploaded(array.array, plan, device))
    if isinstance(array, PackedBytes):
        matrix = as_planned(array, plan)
        return PackedBytes(DeviceArray.from_numpy(matrix.data, device), matrix.packing, matrix.is_transposed)
    return DeviceArray.from_numpy(array, device)
