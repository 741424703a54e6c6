"""The arrays of JAX, CuPy and other DLPack producers, with the real libraries."""

import gc
import os
import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

import gemm
from gemm.host import HOST

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

A, B = (np.arange(size, dtype=np.float32).reshape(shape) % 5 for size, shape in ((24, (4, 6)), (18, (6, 3))))


class Producer:
    """Nothing but the protocol."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **keywords):
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def jax(request):
    library = pytest.importorskip("jax")
    with library.default_device(library.devices(request.param)[0]):
        yield library


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize(
    ("dtype", "result"),
    [("bfloat16", "bfloat16"), ("float8_e4m3fn", "bfloat16"), ("int8", "int32"), ("float32", "float32")],
)
def test_jax_arrays_give_a_jax_array_on_their_device(jax, dtype, result):
    a, b = (jax.numpy.asarray(x).astype(dtype) for x in (A, B))
    d = gemm.matmul(a, b)
    assert isinstance(d, jax.Array)
    assert (d.dtype, d.devices(), d.tolist()) == (result, a.devices(), (A @ B).tolist())
    assert gemm.verify(d, a, b, bound="exact")


def test_each_jax_result_has_memory_of_its_own(jax):
    vector = jax.numpy.ones(4)
    results = [gemm.matmul(vector, vector, alpha=alpha) for alpha in (1, 2)]
    assert [*map(float, results), float(jax.numpy.zeros(())), float(jax.numpy.empty(()))] == [4, 8, 0, 0]


def test_a_jax_input_that_is_still_being_computed_is_waited_for(jax):
    identity = jax.numpy.eye(256)
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: y @ identity + 1, x))
    for _ in range(2):
        assert (gemm.matmul(slow(0 * identity), identity) == 300).all()


def test_jax_arrays_are_quantized_and_grouped(jax):
    x, weights = jax.numpy.ones((5, 256)), jax.numpy.ones((2, 256, 16))
    (a, scale_a), (b, scale_b) = gemm.quantize(x), gemm.quantize(weights, (128, 128))
    d = gemm.grouped_matmul(a, b, [1, 4], scale_a=scale_a, scale_b=scale_b)
    assert d[:, 0].tolist() == [256, 256, 256, 256, 0]


def test_bad_offsets_are_refused_from_any_producer_on_the_host():
    xp = pytest.importorskip("array_api_strict")
    for offsets in (Producer(np.int32([3, 2])), xp.asarray([3, 2])):
        with pytest.raises(gemm.InvalidInput, match=r"offsets\[1\] is 2"):
            gemm.grouped_matmul(xp.asarray(A), xp.asarray(np.stack([B, B])), offsets)


def test_jax_is_refused_where_it_has_no_memory_to_give(jax):
    x = jax.numpy.ones((2, 2))
    with pytest.raises(gemm.InvalidInput, match="out is read-only"):
        gemm.matmul(x, x, out=x + 1)
    assert (jax.jit(lambda y: y + gemm.matmul(x, x))(x) == 3).all()  # constants are not traced
    (deleted := x + 1).delete()
    with pytest.raises(gemm.InvalidInput, match="a: it has been deleted"):
        gemm.matmul(deleted, x)


def test_a_library_with_the_array_api_gets_its_own_kind_back():
    strict = pytest.importorskip("array_api_strict")
    a, b = strict.asarray(A), strict.asarray(B.T.copy()).T
    d = gemm.matmul(a, b)
    assert type(d) is type(a)
    assert np.array_equal(np.from_dlpack(d), A @ B)
    with pytest.raises(gemm.Unsupported, match="has no bf16 for the result"):
        gemm.matmul(a, b, out_dtype="bf16")


@pytest.mark.parametrize("producer", [Producer, OldProducer])
def test_a_bare_producer_is_read_and_written_in_place(producer):
    a, out = A[::-1, 1::2], np.zeros((3, 4), np.float32).T
    assert np.array_equal(gemm.matmul(producer(a), producer(B[:3])), a @ B[:3])
    gemm.matmul(producer(a), producer(B[:3]), out=producer(out))
    assert np.array_equal(out, a @ B[:3])


def test_what_a_producer_cannot_give_is_refused():
    with pytest.raises(gemm.InvalidInput, match="a: gemm does not take"):
        gemm.matmul(Producer(A.astype(np.complex64)), Producer(B))
    with pytest.raises(gemm.InvalidInput, match="a: it cannot be exported"):
        gemm.matmul(Producer(A.astype(">f4")), Producer(B))
    with pytest.raises(gemm.InvalidInput, match="read"):
        gemm.matmul(Producer(A), Producer(B), out=Producer(np.broadcast_to(A @ B, (4, 3))))


def test_an_exported_device_array_outlives_its_owner():
    torch = pytest.importorskip("torch")
    tensor = torch.from_dlpack(gemm.DeviceArray.from_numpy(A.astype(gemm.DType.bf16.numpy).T, HOST))
    gc.collect()
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, A.T.tolist())


@pytest.mark.gpu
def test_cupy_arrays_run_in_place_on_the_current_stream(cupy):
    a, b, out = (cupy.ones((64, 64), cupy.float16) for _ in range(3))
    d = gemm.matmul(a[::-1], b.T, bias=b[0])
    assert isinstance(d, cupy.ndarray)
    assert gemm.verify(d, a, b, bias=b[0], bound="exact")
    gemm.matmul(a, b, out=out)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()  # work on any other stream would be missing from the graph
        gemm.matmul(a, b, out=out)
        graph = stream.end_capture()
        a *= 2
        graph.launch(stream)
        assert (out == 128).all()


@pytest.mark.gpu
def test_a_bare_producer_on_a_gpu_is_waited_for(cupy):
    torch = pytest.importorskip("torch")
    a, b = torch.ones(2, 64, 64, device="cuda", dtype=torch.float16)
    gemm.matmul(Producer(a), Producer(b))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        a.mul_(2)
        d = gemm.matmul(Producer(a), Producer(b))
    assert (cupy.from_dlpack(d) == 128).all()


@pytest.mark.parametrize("offsets", [[1, 4], Producer(np.int64([1, 4]))], ids=["list", "int64"])
def test_a_bare_producer_takes_any_offsets(offsets):
    for _ in range(2):
        d = gemm.grouped_matmul(Producer(A), Producer(np.stack([B, 2 * B])), offsets)
        assert np.array_equal(d, np.vstack([A[:1] @ B, A[1:] @ (2 * B)]))


def test_a_bare_producer_takes_a_narrow_scale():
    scale = np.float16([1, 2, 3, 4])
    d = gemm.matmul(Producer(A), Producer(B), scale_a=Producer(scale))
    assert np.array_equal(d, scale[:, None] * (A @ B))


@pytest.fixture
def cupy_library(monkeypatch):
    """gemm's side alone, which needs no GPU."""
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace())
    return runpy.run_path(f"{gemm.__path__[0]}/arrays/cupy_arrays.py")["CUPY"]


def test_a_cupy_array_that_is_not_aligned_to_its_elements_is_refused(cupy_library):
    array = SimpleNamespace(
        shape=(2,), strides=(4,), dtype=A.dtype, data=SimpleNamespace(ptr=257, device_id=0)
    )
    with pytest.raises(gemm.InvalidInput, match="not aligned to its own elements"):
        cupy_library.describe(cupy_library.inspect(array)[1])


def test_a_cupy_array_is_converted_on_its_own_device(cupy_library):
    cupy_library.converted(array := MagicMock(), gemm.DType.fp32)
    assert [name for name, *_ in array.mock_calls] == ["device.__enter__", "astype", "device.__exit__"]
