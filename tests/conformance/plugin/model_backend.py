"""A right backend made of small steps, each of which a test can replace with a wrong one.

It has a fast and a plain kernel. Left to itself it takes the fast one only at sizes that the quick level
never tries, so a fault in the fast kernel alone is seen only if the suite forces it.
"""

import itertools
import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from gemm import DType, Unsupported
from gemm.codec.planes import split
from gemm.contract import Backend, Capabilities, Kernel, PlaneOrder, Variant
from gemm.epilogue import GATES
from gemm.host import HOST, HostDevice
from gemm.verification import activate, evaluate, round_to, widen

TILE, DEPTH, FAST_FROM_ROWS = 32, 32, 200_000


def rounded(values, dtype):
    return widen(round_to(values, dtype), values.dtype)


def slabs(a, b, depth):
    """The product of each stretch of K."""
    return (a[..., k : k + depth] @ b[..., k : k + depth, :] for k in range(0, max(1, a.shape[-1]), depth))


class Steps:
    """One kernel, built for one spec."""

    #: The input types of the backend that it goes into. The variants' recipes use the first.
    dtypes = (DType.bf16,)
    precision = None
    device = HOST

    def __init__(self, spec):
        self.spec = spec
        self.working = np.float64 if spec.a.dtype is DType.fp64 else np.float32

    def launch(self, operands, stream):
        self.run(operands)

    def run(self, operands):
        with np.errstate(all="ignore"):
            a, b = self.load("a", operands), self.load("b", operands)
            self.store(self.view("d", operands), self.epilogue(self.product(a, b), operands))

    def view(self, slot, operands):
        return getattr(self.spec, slot).view(getattr(operands, slot))

    def load(self, slot, operands):
        return widen(self.view(slot, operands), self.working)

    def product(self, a, b):
        return widen(a) @ widen(b) if self.spec.a.dtype is DType.int8 else a @ b

    def scaled(self, product, operands):
        z = self.working(operands.alpha) * product
        for slot in ("scale_a", "scale_b"):
            z = z * self.load(slot, operands) if getattr(self.spec, slot) else z
        return z

    def c_term(self, operands):
        return self.working(operands.beta) * self.load("c", operands) if self.spec.c and operands.beta else 0

    def bias(self, operands):
        return self.load("bias", operands) if self.spec.bias else 0

    def epilogue(self, product, operands):
        z = self.scaled(product, operands) + self.c_term(operands) + self.bias(operands)
        return activate(z, self.spec.activation)

    def store(self, d, z):
        d[...] = round_to(z, self.spec.d.dtype)


class BlockSteps(Steps):
    dtypes = (DType.e4m3,)
    features = ("block_scale",)

    def load(self, slot, operands):
        """A block's scale goes on its operand, and leaves nothing for the epilogue."""
        values, block = super().load(slot, operands), getattr(self.spec, f"block_{slot[-1]}", None)
        if block and slot in ("a", "b"):
            return values * self.spread(super().load(f"scale_{slot}", operands), block, values.shape[-2:])
        return 1 if block and slot.startswith("scale") else values

    def spread(self, scales, block, shape):
        return scales.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[0], : shape[1]]


class GroupSteps(Steps):
    """Every matrix multiplies every row, and each row keeps its own group's result."""

    features = ("grouped",)

    def run(self, operands):
        self.ends = self.spec.offsets and self.clamped(self.view("offsets", operands).ravel())
        super().run(operands)

    def clamped(self, offsets):
        return np.maximum.accumulate(offsets.clip(0, self.spec.m))

    def owners(self, rows):
        return np.searchsorted(self.ends, rows, "right")

    def spare(self, d):
        return 0

    def store(self, d, z):
        if self.spec.offsets:
            rows = np.arange(self.spec.m)
            owners = self.owners(rows)
            d, z = d[0], np.broadcast_to(z, d.shape)[owners % len(d), rows]
            z = np.where(owners[:, None] < len(self.ends), z, self.spare(d))
        super().store(d, z)


class RangeSteps(Steps):
    """Groups along K."""

    features = ("grouped_k",)

    def run(self, operands):
        self.ends = self.spec.offsets and self.clamped(self.view("offsets", operands).ravel())
        super().run(operands)

    def clamped(self, offsets):
        return np.maximum.accumulate(offsets.clip(0, self.spec.k))

    def product(self, a, b):
        if not self.spec.offsets:
            return a @ b
        return np.stack([self.range(a[0], b[0], *ends) for ends in itertools.pairwise([0, *self.ends])])

    def range(self, a, b, start, end):
        return a[:, start:end] @ b[start:end]


class GatherSteps(GroupSteps):
    features = ("grouped", "gathered")

    def load(self, slot, operands):
        values = super().load(slot, operands)
        is_gathered = slot == "a" and self.spec.rows
        return values[:, self.sources(self.view("rows", operands)[0, :, 0])] if is_gathered else values

    def sources(self, indices):
        return indices.clip(0, self.spec.a.layout.rows - 1)


class GateSteps(Steps):
    features = ("swiglu", "geglu", "separate_up", "gate_gradient")

    def load(self, slot, operands):
        values = super().load(slot, operands)
        if getattr(self.spec, f"{slot}_up", None):
            return np.concatenate([values, self.load_up(slot, operands)], -1)
        return values

    def load_up(self, slot, operands):
        return super().load(f"{slot}_up", operands)

    def epilogue(self, product, operands):
        if self.spec.activation not in GATES:
            return super().epilogue(product, operands)
        z = self.scaled(product, operands) + self.c_term(operands) + self.bias(operands)
        if self.spec.z_in:
            return np.concatenate(self.gradients(z, self.halves(self.load("z_in", operands))), -1)
        if self.spec.z_out:
            self.save(z, product, operands)
        return self.gate(self.halves(z))

    def halves(self, z):
        return {"z": z[..., : self.spec.n], "up": z[..., self.spec.n :]}

    def gate(self, halves):
        return evaluate(self.spec.epilogue.activation, halves)

    def save(self, z, product, operands):
        self.store(self.view("z_out", operands), z)

    def gradients(self, upstream, halves):
        return [evaluate(output, halves | {"upstream": upstream}) for output in self.spec.epilogue.outputs]


class PackedSteps(GateSteps):
    """It reads each plane at its address, in an order of its own, and rounds each weight once."""

    packed = ("int4", "nvfp4")
    features = ("swiglu", "separate_up", "zero_points", "permuted")

    def load(self, slot, operands):
        if slot != "b" or not self.spec.b.packing:
            return super().load(slot, operands)
        halves = [self.weights(name, operands) for name in ("b", "b_up") if getattr(self.spec, name)]
        return np.concatenate(halves, -2).swapaxes(-1, -2)

    def weights(self, slot, operands):
        packing = self.spec.b.packing
        planes = self.planes(slot, operands)
        elements = widen(planes["codes"].view(packing.format.element.numpy).astype(np.float32))
        if packing.format.name == "int4":
            elements -= self.spread(planes["zero_points"]) if packing.format.zero_points else 8
        scales = planes["scales"].view(packing.format.scales[0].dtype.numpy).astype(np.float32)
        if packing.format.name == "nvfp4":
            scales = scales * planes["multiplier"] / planes["divisor"]
        values = self.rounded(elements, self.spread(scales))
        return self.unpermuted(values, planes["permutation"]) if packing.format.permuted else values

    def planes(self, slot, operands):
        return split(self.view(slot, operands), self.spec.b.packing)

    def spread(self, per_block):
        _, width = self.spec.b.packing.format.scales[0].block or (1, self.spec.k)
        return per_block.repeat(width, -1)[..., : self.spec.k]

    def rounded(self, elements, scales):
        return widen(round_to(np.float32(elements * scales), self.spec.a.dtype), self.working)

    def unpermuted(self, values, permutation):
        return np.take_along_axis(values, permutation.argsort(-1), -1)


@dataclass(frozen=True)
class Config:
    kernel: Literal["fast", "plain"] = "plain"


class Model(Backend):
    contract = 1
    config_type = Config

    def __init__(self, name, steps=Steps, *, fast_only=False):
        self.name, self.device_kinds = name, (steps.device.name.partition(":")[0],)
        self.steps = {"fast": steps, "plain": steps}
        if fast_only:
            self.steps["plain"] = next(base for base in steps.__mro__ if base.__module__ == __name__)
        features = {"c", "bias", "relu", "gelu", "scale", *getattr(steps, "features", ())}
        features |= {steps.precision} - {None}
        self.capabilities = Capabilities(
            {dtype: list(dict.fromkeys([dtype.default_output, DType.fp32])) for dtype in steps.dtypes},
            frozenset(features),
            batch_axes=1,
            packed=[("bf16", name) for name in getattr(steps, "packed", ())],
        )
        edges = {"m_edges": (TILE,), "n_edges": (TILE,), "k_edges": (DEPTH,)}
        recipe = {
            "precision": steps.precision,
            "features": frozenset(features & {"grouped", "grouped_k", "gathered"}),
            **edges,
        }
        self.variants = (
            Variant("fast", steps.dtypes[0], config={"kernel": "fast"}, **recipe),
            Variant("plain", steps.dtypes[0], aligned=False, config={"kernel": "plain"}),
        )
        self.variants += tuple(
            replace(self.variants[0], name=name, packed_b=name) for name in getattr(steps, "packed", ())
        )

    def plane_orders(self, packing, device):
        return {"codes": PlaneOrder((2, 8), (4, 2), (3, 0, 2, 5, 1, 4))}

    def open(self, device):
        return self.steps["fast"].device

    def configs(self, spec, device, fixed):
        is_aligned = all(x.layout.direct_order(x.dtype.itemsize) for x in (spec.a, spec.b) if not x.packing)
        kernels = ["plain", "fast"][:: -1 if spec.m >= FAST_FROM_ROWS else 1] if is_aligned else ["plain"]
        if fixed.get("kernel", "plain") not in kernels:
            raise Unsupported("the fast kernel needs rows that start on 16 bytes")
        return [Config(kernel) for kernel in kernels if fixed.get("kernel", kernel) == kernel]

    def build(self, spec, config, device):
        is_own = spec.b.packing and config.kernel == "fast"
        variant = spec.b.packing.format.name if is_own else config.kernel
        return Kernel(config.kernel, self.steps[config.kernel](spec).launch, frozenset({variant}))


class QueueDevice(HostDevice):
    """Host memory with streams: nothing happens until a wait, and then the oldest stream goes first."""

    name, cache_bytes = "queue:0", 1024

    def __init__(self):
        super().__init__()
        self._queues, self._lock = defaultdict(list), threading.RLock()
        self._threads, self._handles = threading.local(), itertools.count(1)

    def stream(self):
        if not hasattr(self._threads, "stream"):
            self._threads.stream = next(self._handles)
        return self._threads.stream

    def enqueue(self, stream, work):
        with self._lock:
            self._queues[stream].append(work)

    def synchronize(self):
        with self._lock:
            for stream in sorted(self._queues):
                for work in self._queues.pop(stream):
                    work()

    def upload(self, address, data):
        self.synchronize()
        super().upload(address, data)

    def download(self, address, data):
        self.synchronize()
        super().download(address, data)

    def copy(self, destination, source, size):
        self.enqueue(self.stream(), partial(super().copy, destination, source, size))

    def fill(self, address, byte, size):
        self.enqueue(self.stream(), partial(super().fill, address, byte, size))

    def record(self, work):
        self.synchronize()
        work()
        captured = self._queues.pop(self.stream(), [])
        return super().record(lambda: [step() for step in captured])


class QueuedSteps(Steps):
    device = QueueDevice()

    def launch(self, operands, stream):
        self.device.enqueue(stream, partial(self.run, operands))
