"""The product inside a compiled program. XLA calls back with its own buffers and stream."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from gemm.arrays import dlpack
from gemm.arrays.dlpack_arrays import DlpackLibrary
from gemm.arrays.traced.primitive import Settings, operands_of
from gemm.contract import Allocator, Description
from gemm.device import BUFFER_ALIGNMENT
from gemm.errors import Unsupported
from gemm.layout import MAX_ALIGNMENT, Layout, alignment_of
from gemm.operands import POSITIONS, ROLES, Operand
from gemm.runtime.binding import Binding
from gemm.runtime.call import Call
from gemm.runtime.libraries import Arrays
from gemm.runtime.planning import new_binding


class _Lent(threading.local):
    """What XLA has lent to the product that this thread is queueing."""

    stream = 0
    scratch = 0
    scratch_bytes = 0


_lent = _Lent()


class _XlaBuffers(DlpackLibrary):
    """A kernel is queued on XLA's stream, with XLA's scratch memory, and nothing waits for it."""

    name = "XLA"

    def __init__(self) -> None:
        self.ordering = None

    def stream(self, like: Description) -> Callable[[], int]:
        return lambda: _lent.stream

    def scratch(self, size: int, like: Description) -> Allocator:
        def lent() -> tuple[None, int]:
            if size > _lent.scratch_bytes:
                raise Unsupported(
                    f"on {like.device}, this product needs more scratch memory than was compiled in"
                )
            return None, _lent.scratch + -_lent.scratch % BUFFER_ALIGNMENT

        return lent


_BUFFERS = _XlaBuffers()


class _Callback:
    """It builds its kernel at once, so that a refusal is raised where the program is compiled."""

    def __init__(self, operands: dict[str, Operand], settings: Settings, device: str) -> None:
        """`operands` has the inputs and then D."""
        self._operands, self._options = operands, settings.options
        present: dict[str, Any] = {ROLES[name].argument: operand for name, operand in operands.items()}
        self._call = Call(**present, alpha=settings.alpha, beta=settings.beta)
        #: By device and alignments. A program may run on several devices.
        self._bindings: dict[tuple[str, tuple[int, ...]], Binding] = {}
        self.scratch_bytes = (
            self._binding(device, (MAX_ALIGNMENT,) * len(operands)).offer.build().scratch_bytes
        )

    def __call__(self, context: Any, results: Sequence[Any], *inputs: Any) -> None:
        result, *scratch = results
        found = [dlpack.address_of(buffer) for buffer in (*inputs, result)]
        device = dlpack.device_name_of(result)
        binding = self._binding(device, tuple(map(alignment_of, found)))
        addresses = [0] * len(ROLES)
        for name, address in zip(self._operands, found, strict=True):
            addresses[POSITIONS[name]] = address
        _lent.stream = 0 if device == "cpu" else context.stream
        _lent.scratch, _lent.scratch_bytes = dlpack.address_of(*scratch) if scratch else 0, self.scratch_bytes
        binding.run(self._call, addresses)

    def _binding(self, device: str, alignments: tuple[int, ...]) -> Binding:
        if (key := (device, alignments)) not in self._bindings:
            operands = {
                name: replace(operand, layout=replace(operand.layout, alignment=alignment))
                for (name, operand), alignment in zip(self._operands.items(), alignments, strict=True)
            }
            like = Description(operands["a"], device, place=(None, None))
            arrays = Arrays(_BUFFERS, like, device, operands)
            self._bindings[key] = new_binding(arrays, self._options)
        return self._bindings[key]


def lowering(context: Any, *values: Any, names: tuple[str, ...], settings: Settings) -> Any:
    (result,), (platform,) = context.avals_out, context.platforms or context.module_context.platforms
    types, stored = dict(zip(names, context.avals_in, strict=True)), dict(zip(names, values, strict=True))
    operands = operands_of(types | {"d": result})
    for name in "ab":  # a kernel takes either order, so XLA need not make the transposed copy
        stored[name], is_turned = _before_transposes(stored[name])
        if is_turned:
            layout = Layout.dense(types[name].shape, "c")
            operands[name] = replace(operands[name], layout=layout)
            types[name] = jax.core.ShapedArray(layout.transposed().shape, types[name].dtype)
    callback = _Callback(operands, settings, _first_device(platform))
    results = [jax.ShapeDtypeStruct(result.shape, result.dtype)]
    if callback.scratch_bytes:
        results.append(jax.ShapeDtypeStruct((callback.scratch_bytes + BUFFER_ALIGNMENT,), np.int8))
    call = buffer_callback(callback, results, command_buffer_compatible=True)
    inner = context.replace(avals_in=list(types.values()))
    return mlir.lower_fun(lambda *arrays: call(*arrays)[0], multiple_results=False)(inner, *stored.values())


def _before_transposes(value: Any) -> tuple[Any, bool]:
    """The value as it was before any exchanges of its last two axes, and whether their number is odd."""
    if isinstance(maker := getattr(value.owner, "opview", None), stablehlo.TransposeOp):
        rank = len(maker.permutation)
        if list(maker.permutation) == [*range(rank - 2), rank - 1, rank - 2]:
            source, is_turned = _before_transposes(maker.operand)
            return source, not is_turned
    return value, False


def _first_device(platform: str) -> str:
    return "cpu" if platform == "cpu" else f"cuda:{jax.local_devices(backend=platform)[0].local_hardware_id}"
