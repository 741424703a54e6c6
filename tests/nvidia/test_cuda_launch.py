"""What the driver is given on each call. A stand-in records it, so this needs the bindings and no GPU."""

import contextlib
import ctypes
import struct
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import gemm
from gemm.contract import Operands
from gemm_nvidia_common import (
    Address,
    CudaDevice,
    Launch,
    Program,
    Scalar,
    Struct,
    TensorMap,
    cuda_launch,
    driver,
    open_cuda,
)

bindings = pytest.importorskip("cuda.bindings.driver")

OK = bindings.CUresult.CUDA_SUCCESS
OWN_CONTEXT = 7
FIELDS = struct.Struct("=Q120xQfi")  # the map's address, D, alpha and a constant


class StandIn:
    """The real types, and the calls of a launch."""

    def __init__(self):
        self.context, self.launched, self.during_launch = OWN_CONTEXT, [], []
        self.capturing = 0

    def __getattr__(self, name):
        return getattr(bindings, name)

    @contextlib.contextmanager
    def current(self):
        before, self.context = self.context, OWN_CONTEXT
        yield
        self.context = before

    def cuCtxGetCurrent(self):
        return OK, bindings.CUcontext(self.context)

    def cuTensorMapEncodeTiled(self, *description):
        return OK, bindings.CUtensorMap()

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        assert tensor_map.getPtr() % 64 == 0
        if address % 16:
            return (bindings.CUresult.CUDA_ERROR_INVALID_VALUE,)
        ctypes.c_uint64.from_address(tensor_map.getPtr()).value = address
        return (OK,)

    def cuStreamIsCapturing(self, stream):
        return OK, bindings.CUstreamCaptureStatus(self.capturing)

    def cuGetErrorString(self, status):
        return OK, b"invalid argument"

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        if self.during_launch:
            self.during_launch.pop()()
        argument = ctypes.string_at(ctypes.c_uint64.from_address(pointers).value, FIELDS.size)
        self.launched.append((*FIELDS.unpack(argument), int(config.hStream), self.context))
        return (OK,)


def launcher(stand_in, offset=32, target="sm_90a", early=False):
    tensor_map = TensorMap(Address("a", offset), "uint16", (64, 64), (128,), (64, 64))
    argument = Struct.of(tensor_map, Address("d", 2), Scalar("alpha"), np.int32(5))
    launch = Launch(
        Program(Path("k.cu"), "k", target), (1, 1, 1), (32, 1, 1), (argument,), starts_early=early
    )
    device = SimpleNamespace(context=OWN_CONTEXT, for_launch=stand_in.current)
    run = cuda_launch.Launcher(device, [(launch, None)])
    return lambda a, d, alpha, stream: run(Operands(a, 0, d, 0, 0, 0, 0, 0, alpha, 0.0), stream)


@pytest.fixture
def gpu(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(driver, "_start", lambda: stand_in)
    stand_in.run = launcher(stand_in)
    return stand_in


def test_each_launch_has_its_own_addresses_scalars_and_stream(gpu):
    calls = [(256 * (i % period + 1), 64 * i, i / 2, i % 3) for period in (5, 300) for i in range(700)]
    for call in calls:
        gpu.run(*call)
    assert gpu.launched == [(a + 32, d + 2, alpha, 5, stream, OWN_CONTEXT) for a, d, alpha, stream in calls]


def test_whatever_alone_differs_from_the_last_call_is_rewritten(gpu):
    calls = [(256, 0, 0.0, 0), (256, 0, 0.0, 0), (256, 0, -0.0, 0), (256, 8, -0.0, 0), (512, 8, -0.0, 0)]
    for call in (calls := [*calls, (512, 8, -0.0, 1), *calls]):
        gpu.run(*call)
    wanted = [(a + 32, d + 2, alpha, 5, stream, OWN_CONTEXT) for a, d, alpha, stream in calls]
    assert repr(gpu.launched) == repr(wanted)  # which tells the zeros apart


def test_two_maps_of_one_address_are_not_confused(gpu):
    for run in [gpu.run, launcher(gpu, offset=64)] * 2:
        run(256, 0, 1.0, 0)
    assert [address for address, *_ in gpu.launched] == [288, 320, 288, 320]


@pytest.mark.parametrize(("target", "bit"), [("sm_90a", 1), ("sm_100a", 0)])
def test_blackwell_gets_a_corrected_map_whatever_the_driver_does_to_it(gpu, target, bit):
    def set_every_bit(tensor_map, address):
        ctypes.memset(tensor_map.getPtr(), 0xFF, 128)
        return (OK,)

    def read_bit(config, function, pointers, extra):
        tensor_map = ctypes.string_at(ctypes.c_uint64.from_address(pointers).value, 128)
        gpu.launched.append(int.from_bytes(tensor_map, "little") >> 85 & 1)
        return (OK,)

    gpu.cuTensorMapReplaceAddress, gpu.cuLaunchKernelEx = set_every_bit, read_bit
    run = launcher(gpu, target=target)
    for address in (256, 512, 256):
        run(address, 0, 1.0, 0)
    assert gpu.launched == [bit] * 3


@pytest.mark.parametrize(("capturing", "wanted"), [(0, [1, 1, 1, 0, 1]), (1, [0, 1, 0, 0, 0])])
def test_in_a_graph_a_kernel_starts_early_only_after_one_that_allows_it(gpu, monkeypatch, capturing, wanted):
    nodes = ["the caller's"]

    def launch(config, function, pointers, extra):
        assert int(config.hStream) == 9
        gpu.launched.append(config.numAttrs)
        nodes.append("ours")
        return (OK,)

    gpu.capturing, gpu.cuLaunchKernelEx = capturing, launch
    monkeypatch.setattr(cuda_launch, "capture_end", lambda stream: (id(nodes), len(nodes)))
    early, plain = launcher(gpu, early=True), launcher(gpu)
    for run in (early, early, None, early, plain, early):
        run(256, 0, 1.0, 9) if run else nodes.append("the caller's")
    assert gpu.launched == wanted


def test_many_kernels_on_ever_new_addresses_hold_little_memory(gpu):
    runs = [launcher(gpu) for _ in range(200)]
    tracemalloc.start()
    try:
        for call in range(40_000):
            runs[call % len(runs)](256 * call, 0, 1.0, 0)
            assert gpu.launched.pop()[0] == 256 * call + 32
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_call_that_interrupts_another_leaves_its_arguments_alone(gpu):
    gpu.run(256, 0, 1.0, 0)
    gpu.during_launch.append(lambda: gpu.run(1024, 20, 3.0, 2))  # as another thread might
    gpu.run(512, 10, 2.0, 1)
    assert gpu.launched[1:] == [(1056, 22, 3.0, 5, 2, OWN_CONTEXT), (544, 12, 2.0, 5, 1, OWN_CONTEXT)]


@pytest.mark.parametrize("other", [0, 9], ids=["no context", "another GPU's"])
def test_a_launch_is_made_in_its_own_context_and_restores_the_callers(gpu, other):
    gpu.context = other
    gpu.run(256, 0, 1.0, 0)
    assert (gpu.launched[0][-1], gpu.context) == (OWN_CONTEXT, other)


@pytest.mark.parametrize(
    ("context", "stream", "questions"), [(OWN_CONTEXT, 0, 1), (OWN_CONTEXT, 1, 1), (0, 0, 2), (0, 50, 2)]
)
def test_a_call_on_a_null_stream_asks_once_and_any_call_is_launched_in_its_context(
    gpu, context, stream, questions
):
    asked = []

    def context_of(stream):
        asked.append(stream)
        return OK, bindings.CUcontext(gpu.context if stream <= 2 else OWN_CONTEXT)

    gpu.cuCtxGetCurrent, gpu.context = lambda: context_of(0), context
    card = object.__new__(CudaDevice)
    vars(card).update(_whole=card, _context_of=context_of, context=OWN_CONTEXT, for_launch=gpu.current)
    card._current_context = gpu.cuCtxGetCurrent
    launch = Launch(
        Program(Path("k.cu"), "k", "sm_90a"), (1, 1, 1), (32, 1, 1), (Struct.of(*[Address("d")] * 20),)
    )
    run = cuda_launch.Launcher(card, [(launch, None)])
    card.share(stream).shortcut(run)(Operands(0, 0, 64, 0, 0, 0, 0, 0, 1.0, 0.0), stream)
    assert (len(asked), gpu.launched[0][-1], gpu.context) == (questions, OWN_CONTEXT, context)


def test_an_address_that_the_driver_refuses_launches_nothing(gpu):
    for _ in range(2):
        with pytest.raises(gemm.DeviceError, match="cuTensorMapReplaceAddress failed: invalid argument"):
            gpu.run(258, 0, 1.0, 0)
    assert gpu.launched == []


@pytest.mark.gpu
def test_memory_may_be_freed_while_pytorch_captures_a_graph():
    torch = pytest.importorskip("torch")
    device = open_cuda("cuda:0")
    x, graph = torch.ones(8, device="cuda") + 1, torch.cuda.CUDAGraph()
    buffer = device.allocate(1 << 20)
    with torch.cuda.graph(graph):
        y = x + 1
        del buffer
    graph.replay()
    assert (y == 3).all()
