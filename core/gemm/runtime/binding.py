"""A built kernel, bound to one description of arrays: all that a repeated call has left to do."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gemm.codec.operations import copied
from gemm.codec.planes import reordered
from gemm.contract import Device, Operands
from gemm.dtypes import FP32, DType
from gemm.errors import InvalidInput, Unsupported
from gemm.layout import Layout
from gemm.operands import ALL_ROLES, POSITIONS, SLOTS, Operand, taking_fields
from gemm.runtime import dispatch, staging
from gemm.runtime.call import Call
from gemm.runtime.libraries import Arrays, describe
from gemm.runtime.problem import Problem
from gemm.spec import INT32_EPILOGUE, Spec

_OUT = POSITIONS["d"]
_LEAST, _MOST = FP32
#: With scratch, alpha and beta put in this empty slice, a call's addresses are the fields of `Operands`.
_SCALARS = slice(Operands._fields.index("scratch"), Operands._fields.index("scratch"))

_SPREAD = "alpha counts any scales that are numbers, so spread it over arrays of scales, or use fp64"


def check_factors(spec: Spec, alpha: float, beta: float, advice: str = _SPREAD) -> None:
    """Refuse an alpha or a beta that the product's epilogue would turn into another number."""
    if spec.d.dtype.is_integer and alpha != 1:
        raise InvalidInput(INT32_EPILOGUE)
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not FP32.holds(value) and 0 < abs(value) < math.inf and spec.a.dtype is not DType.fp64:
            raise InvalidInput(
                f"{name} is {value:g}. The epilogue of {spec.a.dtype} inputs runs in fp32, which holds 0 and "
                f"{FP32.least:.2g} to {FP32.most:.2g}; {advice}"
            )


def bind(arrays: Arrays, problem: Problem, offer: dispatch.Offer) -> Binding:
    if problem.in_order_of(offer.backend, offer.device) != problem:
        return _ReorderedBinding(arrays, problem, offer)
    if arrays.device != offer.device.name:
        return _StagedBinding(arrays, problem, offer)
    return (_OrderedBinding if arrays.library.ordering else Binding)(arrays, problem, offer)


class Binding:
    """Runs a kernel on arrays that are on its device, in the caller's stream."""

    def __init__(self, arrays: Arrays, problem: Problem, offer: dispatch.Offer) -> None:
        self.arrays, self.offer = arrays, offer
        self.problem = problem = problem.limited_to(offer.backend.capabilities.batch_axes)
        self._kernel, self._device = offer.build(), offer.device
        self._on_shares: dict[Device, Binding] = {}
        self._is_integer = problem.spec.d.dtype.is_integer
        self._is_one_launch = not (problem.loops or problem.transposed)
        #: Each packed factor that the kernel wants on more than 16 bytes, and on how many.
        self._alignments: list[tuple[str, int]] = []
        self._connect(self._kernel.scratch_bytes)
        #: Whether `run` has nothing to do but launch once, and so skips `_queue`.
        self._is_direct = type(self) is Binding and self._is_one_launch
        self._is_direct &= not (self._scratch or self._alignments)
        allocate = arrays.library.allocator(problem.result_shape, problem.spec.d.dtype, arrays.like)
        # A device that keeps the default `share` is always used whole, and so is never asked.
        has_parts = getattr(offer.device.share, "__func__", None) is not Device.share
        share = offer.device.share if has_parts else None
        #: Python unpacks a tuple more quickly than it calls attributes.
        self._steps = self._stream, share, allocate, arrays.library.written, self._launch

        # For each input, the range of (its address - out's address) in which their spans meet.
        self._danger: list[tuple[int, int, int]] = []
        if (out := arrays.operands.get("d")) and not problem.is_empty:
            out_low, out_high = out.byte_span
            for name, operand in arrays.operands.items():
                low, high = operand.byte_span
                if ALL_ROLES[name].kind != "result" and high > low:
                    self._danger.append((POSITIONS[name], out_low - high, out_high - low))

    def _connect(self, scratch_bytes: int) -> None:
        """Choose the stream, the source of scratch memory, and the way into the kernel."""
        arrays = self.arrays
        self._stream = arrays.stream()
        wanted = dict(self._kernel.code_alignments)
        self._alignments = [
            (name, wanted[x.dtype]) for name, x in arrays.operands.items() if x.dtype in wanted
        ]
        self._scratch = arrays.library.scratch(scratch_bytes, arrays.like) if scratch_bytes else None
        self._launch = (taking_fields if arrays.library.ordering else self._device.shortcut)(self._kernel.run)

    def run(self, call: Call, addresses: list[Any]) -> Any:
        """Every repeated call comes here, so its usual path is written out, and calls no other method."""
        current_stream, share, allocate, written, launch = self._steps
        stream = current_stream()
        if share and share(stream) is not self._device:
            return self.on_share().run(call, addresses)
        alpha, beta, out = call.alpha, call.beta, call.arrays[_OUT]
        if (alpha != 1.0 and (self._is_integer or not _LEAST <= abs(alpha) <= _MOST)) or (
            beta != 0.0 and not _LEAST <= abs(beta) <= _MOST
        ):
            check_factors(self.problem.spec, alpha, beta)
        if out is None:
            out, addresses[_OUT] = allocate()
        else:
            at_out = addresses[_OUT]
            for position, low, high in self._danger:
                if low < addresses[position] - at_out < high:
                    self._check_overlap(SLOTS[position], addresses[position], at_out)
            written((out,))
        if self._is_direct:
            addresses[_SCALARS] = 0, alpha, beta
            launch(addresses, stream)
        else:
            for name, alignment in self._alignments:
                if addresses[POSITIONS[name]] % alignment:
                    self._warn_of_copy(f"does not start on {alignment} bytes", "a clone of its tensor")
                    self._replace(name, call, addresses, copied)
            self._queue(call, out, addresses, stream)
        return out

    def share_of(self, device: Device) -> Device:
        """The part of a device that the calling thread is confined to."""
        return device.share(self._stream())

    def on_share(self) -> Binding:
        """The same call, for the caller's share of the device."""
        share, offer = self.share_of(self._device), self.offer
        if share is self._device:
            return self
        if share not in self._on_shares:
            if offer.fixed is None:
                offer = replace(offer, device=share)
            else:
                offer = dispatch.offer(self.problem, offer.backend, share, offer.fixed)
            self._on_shares[share] = type(self)(self.arrays, self.problem, offer)
        return self._on_shares[share]

    def _queue(self, call: Call, out: Any, addresses: list[Any], stream: int) -> None:
        # The owner keeps the scratch memory from other threads until every launch is queued.
        _owner, scratch = self._scratch() if self._scratch else (None, 0)
        if self._is_one_launch:
            addresses[_SCALARS] = scratch, call.alpha, call.beta
            self._launch(addresses, stream)
            return
        for launch in self.problem.launches(addresses):
            launch[_SCALARS] = scratch, call.alpha, call.beta
            self._launch(launch, stream)

    def _replace(self, name: str, call: Call, addresses: list[Any], change: Callable[[Any], Any]) -> None:
        """Give the call a changed copy of a packed factor's bytes."""
        data = self.arrays.library.rearranged(call.arrays[position := POSITIONS[name]], change)
        call.arrays[position], _, addresses[position] = describe(name, data)

    def _warn_of_copy(self, flaw: str, cure: str) -> None:
        if self.arrays.device != "cpu" and not self.offer.device.emulated:
            warnings.warn(
                f"a packed matrix {flaw}, so each call copies it; make that copy once, with {cure}",
                RuntimeWarning,
                stacklevel=1,
            )

    def _check_overlap(self, name: str, address: int, at_out: int) -> None:
        """Spans may interleave without sharing an element, as the two halves of each row do."""
        out, other = self.arrays.operands["d"], self.arrays.operands[name]
        if name == "c" and other == out and address == at_out:
            return
        try:  # this looks at addresses only, so they may be a device's
            shared = np.shares_memory(out.view(at_out), other.view(address), max_work=10**5)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            shared = True
        if shared:
            argument = ALL_ROLES[name].argument
            raise Unsupported(f"out overlaps {argument}; leave out= off, or pass a copy of the input")


class _OrderedBinding(Binding):
    """Runs a kernel within the `ordering` of the arrays' library."""

    def _queue(self, call: Call, out: Any, addresses: list[Any], stream: int) -> None:
        assert self.arrays.library.ordering
        inputs = [x for position, x in enumerate(call.arrays) if x is not None and position != _OUT]
        with self.arrays.library.ordering(self._device, inputs, out):
            super()._queue(call, out, addresses, stream)


class _StagedBinding(Binding):
    """Runs a kernel on host arrays, by copying them to its device and the result back."""

    def _connect(self, scratch_bytes: int) -> None:
        self._stream, self._launch = self._device.stream, taking_fields(self._kernel.run)
        self._scratch = staging.thread_scratch(scratch_bytes, self._device) if scratch_bytes else None

    def _queue(self, call: Call, out: Any, addresses: list[Any], stream: int) -> None:
        device, inputs = self._device, dict(self.arrays.operands)
        inputs.setdefault("d", Operand(self.problem.spec.d.dtype, Layout.dense(self.problem.result_shape)))
        results = {name: inputs.pop(name) for name in list(inputs) if ALL_ROLES[name].kind == "result"}
        copies = {name: staging.copy_in(x, addresses[POSITIONS[name]], device) for name, x in inputs.items()}
        copies |= {name: staging.allocate(staging.staged(x), device) for name, x in results.items()}
        on_device = [copies[name][1] if name in copies else 0 for name in SLOTS[: len(addresses)]]
        super()._queue(call, out, on_device, stream)
        for name, result in results.items():
            values = staging.download(staging.staged(result), copies[name][1], device)
            result.view(addresses[POSITIONS[name]])[...] = values


class _ReorderedBinding(Binding):
    """Runs a kernel on packed factors that are not in its order, by making copies that are in each call."""

    def __init__(self, arrays: Arrays, problem: Problem, offer: dispatch.Offer) -> None:
        problem = problem.in_order_of(offer.backend, offer.device)
        self._changes, operands = [], dict(arrays.operands)
        for name, operand in arrays.operands.items():
            wanted = problem.spec.operands[ALL_ROLES[name].partner if problem.transposed else name].packing
            if operand.packing and wanted and wanted != operand.packing:
                self._changes.append((name, operand.packing, wanted))
                operands[name] = operand.repacked(wanted)
        self._inner = bind(replace(arrays, operands=operands), problem, offer)
        self.arrays, self.problem, self.offer = arrays, self._inner.problem, offer

    def run(self, call: Call, addresses: list[Any]) -> Any:
        backend = self.offer.backend.name
        self._warn_of_copy(f"is not in the order that {backend} reads", f".to(device, backend={backend!r})")
        for name, packing, wanted in self._changes:
            self._replace(name, call, addresses, partial(reordered, packing=packing, wanted=wanted))
        return self._inner.run(call, addresses)

    def share_of(self, device: Device) -> Device:
        return self._inner.share_of(device)

    def on_share(self) -> Binding:
        shared = copy.copy(self)
        shared._inner = self._inner.on_share()
        shared.offer = shared._inner.offer
        return shared
