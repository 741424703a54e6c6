"""The native entry launches what the Python launcher does. test_native_launch.py runs this on a stand-in."""

import contextlib
import ctypes
import itertools
import struct
import weakref
from ctypes import POINTER, c_int, c_uint64, c_void_p

import numpy as np
import pytest

import gemm
from gemm.contract import Operands
from gemm.runtime.registry import find_backend
from gemm.verification.example import examples
from gemm_kit import Scalar, Struct
from gemm_nvidia_common import CudaDevice, TensorMap, native_launch, open_cuda
from gemm_nvidia_common.driver import call, driver

QUEUED, DECLINED = 0, -1
PRIMARY, GREEN = 100, 1000
STAND_IN = ctypes.CDLL("libcuda.so.1")
ON_LAUNCH = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p))
CONFIG, ATTRIBUTE_BYTES = struct.Struct("7IPPI"), 72


class Card:
    """It keeps each launcher that is made, and all that the driver is given. It compiles nothing."""

    def __init__(self, monkeypatch):
        self.launchers, self.launched, self.failures = [], [], []
        self._sizes, self._callback, self._handles = {}, ON_LAUNCH(self._record), {}
        c_void_p.in_dll(STAND_IN, "on_launch").value = ctypes.cast(self._callback, c_void_p).value
        prepare = CudaDevice.prepare

        def prepared(device, launches):
            for launch in launches:
                sizes = [len(span) for span in Struct(launch.arguments).spans]
                self._sizes[int(self._function(launch.program))] = sizes
            self.launchers.append((launcher := prepare(device, launches), launches))
            return launcher

        monkeypatch.setattr(CudaDevice, "_function", lambda _, program: self._function(program))
        monkeypatch.setattr(CudaDevice, "prepare", prepared)

    def _function(self, program):
        return driver().CUfunction(self._handles.setdefault(program, 1 + len(self._handles)))

    def _record(self, config, function, arguments):
        *sizes, stream, attributes, count = CONFIG.unpack(ctypes.string_at(config, CONFIG.size))
        self.launched.append(
            {
                "function": function,
                "context": int(call("cuCtxGetCurrent")),
                "stream": stream,
                "sizes": sizes,
                "attributes": ctypes.string_at(attributes, count * ATTRIBUTE_BYTES) if count else b"",
                "arguments": [
                    *map(ctypes.string_at, arguments[: len(self._sizes[function])], self._sizes[function])
                ],
            }
        )
        return self.failures.pop(0) if self.failures else 0

    def launches_of(self, run, *arguments):
        self.launched = []
        assert not run(*arguments)
        return self.launched


@pytest.fixture(scope="module")
def card():
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Card(monkeypatch)


@pytest.fixture(scope="module")
def repacking(card):
    """A launcher on the H100 that has several launches."""
    gemm.plan(np.ones((64, 63), "f2"), np.ones((63, 64), "f2"), backend="sm90", config="load=tma")
    launcher, launches = card.launchers[-1]
    assert len(launches) > 1
    return launcher


def natively(launcher):
    entry = launcher.native_entry()
    function = ctypes.CFUNCTYPE(c_int, c_void_p, ctypes.c_char_p, c_void_p)(entry.run)

    def run(operands, stream):
        words = b"".join(struct.pack("d" if isinstance(x, float) else "Q", x) for x in operands)
        return function(entry.context, words, stream)

    return run


def operands(seed, alpha=0.1, beta=-0.0):
    addresses = np.random.default_rng(seed).integers(1, 2**40, len(Operands._fields)) * 256
    return Operands._make(addresses.tolist())._replace(alpha=alpha, beta=beta)


@contextlib.contextmanager
def current(context):
    call("cuCtxPushCurrent", context)
    yield
    assert int(call("cuCtxPopCurrent")) == context


@pytest.mark.parametrize(("name", "device"), [("sm80", "cuda:0"), ("sm90", "cuda:0"), ("sm100", "cuda:1")])
def test_every_variant_is_launched_with_the_same_bytes(card, name, device):
    backend, first = find_backend(name), len(card.launchers)
    for example in examples(backend, backend.open(device)):
        example.plan(device)
    deep = np.ones((8, 140_000), "i1")
    gemm.plan(deep, deep.T, out_dtype="int64", backend=name, device=device)
    gemm.plan(np.ones((8, 0), "f2"), np.ones((0, 8), "f2"), backend=name, device=device)

    for launcher, launches in card.launchers[first:]:
        native = natively(launcher)
        for arguments in ((operands(1), 0), (operands(2, 1e-3, 3.0), 7), (operands(1), 0)):
            wanted = card.launches_of(launcher, *arguments)
            assert len(wanted) == len(launches)
            assert card.launches_of(native, *arguments) == wanted

    every = [launch for _, launches in card.launchers[first:] for launch in launches]
    leaves = [leaf for launch in every for _, leaf in Struct(launch.arguments).leaves()]
    assert {leaf.type for leaf in leaves if isinstance(leaf, Scalar)} >= {
        np.float32,
        *[np.float64] * (name == "sm80"),
    }
    assert any(isinstance(leaf, TensorMap) for leaf in leaves) == (name != "sm80")
    assert any(launch.cluster != (1, 1, 1) for launch in every) == (name != "sm80")


@pytest.mark.parametrize(
    ("context", "wanted"), [(0, PRIMARY), (PRIMARY, PRIMARY), (PRIMARY + 1, PRIMARY), (GREEN, GREEN)]
)
def test_it_launches_in_the_callers_context_only_if_that_is_on_its_card(card, repacking, context, wanted):
    for run in (repacking, natively(repacking)):
        with current(context):
            assert {launch["context"] for launch in card.launches_of(run, operands(3), 0)} == {wanted}


@pytest.mark.parametrize("stream", [0, 1, 2], ids=["null", "legacy", "per thread"])
def test_a_caller_with_no_context_causes_no_driver_call_to_fail(card, repacking, stream):
    entry, failed = repacking.native_entry(), c_int.in_dll(STAND_IN, "asked_without_context")
    failed.value = 0
    with current(0):
        assert open_cuda("cuda:0").share(stream).card.sm_count == 132
        assert ctypes.CFUNCTYPE(c_uint64, c_void_p, c_void_p)(entry.share)(entry.context, stream) == 0
        for run in (repacking, natively(repacking)):
            assert card.launches_of(run, operands(3), stream)
    assert failed.value == 0


def test_each_green_context_is_a_share_of_its_own(repacking):
    entry, whole = repacking.native_entry(), open_cuda("cuda:0")
    share, found = ctypes.CFUNCTYPE(c_uint64, c_void_p, c_void_p)(entry.share), {}
    for context, stream in itertools.product((0, PRIMARY, GREEN), (0, 7, GREEN + 1)):
        with current(context):
            found.setdefault(share(entry.context, stream), set()).add(whole.share(stream).card.sm_count)
    assert found.pop(0) == {132}
    assert list(found.values()) == [{16}, {16}]


def test_an_entry_owns_what_it_points_to_though_a_racing_thread_replaces_that_in_a_cache(
    card, repacking, monkeypatch
):
    def watched(make):
        def made(*arguments):
            references.append(weakref.ref(result := make(*arguments)))
            return result

        return made

    references = []
    monkeypatch.setattr(native_launch, "_forms", {})
    monkeypatch.setattr(native_launch, "_encoded", native_launch._encoded.__wrapped__)
    for name in ("_driver", "_mask"):
        monkeypatch.setattr(native_launch, name, watched(getattr(native_launch, name).__wrapped__))
    native = natively(repacking)
    references += [weakref.ref(form.starts) for form in native_launch._forms.values()]
    native_launch._forms.clear()
    assert len(references) > 3
    assert all(reference() is not None for reference in references)
    assert card.launches_of(native, operands(6), 0) == card.launches_of(repacking, operands(6), 0)


def test_a_capture_is_left_to_the_rule_in_python(card, repacking, monkeypatch):
    monkeypatch.setattr(c_int.in_dll(STAND_IN, "is_capturing"), "value", 1)
    card.launched = []
    assert (natively(repacking)(operands(4), 7), card.launched) == (DECLINED, [])


def test_a_failure_is_declined_only_if_nothing_was_queued(card, repacking):
    native = natively(repacking)
    for failures, status in (([700], DECLINED), ([0, 700], 700), ([], QUEUED)):
        card.failures = failures
        assert native(operands(5), 0) == status


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "i1"])
def test_planning_keeps_nothing_of_its_callers(card, outlives_its_caller, device, dtype):
    """On each card, one backend refuses, and the others pass over configurations."""
    a = np.ones((77, 200), dtype)
    assert not outlives_its_caller(lambda: gemm.plan(a, a.T, device=device))
