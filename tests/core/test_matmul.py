"""`gemm.matmul` on NumPy arrays: what the core does between the caller and any backend."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gemm
from gemm import InvalidInput, Unsupported


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def scattered(random, shape):
    """Small integers behind random strides: permuted, reversed, stepped or broadcast."""
    order = random.permutation(len(shape)) if random.random() < 0.5 else np.arange(len(shape))
    steps = random.choice([1, 1, 1, -1, 2], len(shape))
    stored = random.integers(-4, 5, [shape[axis] * abs(steps[axis]) for axis in order])
    array = np.array(stored, np.float32).transpose(np.argsort(order))
    return array[(*(slice(None, None, step) for step in steps), ...)]


def random_call(random):
    """Keywords for `matmul`, and the result that NumPy gives."""
    m, n, k = random.choice([0, 1, 1, 2, 3, 4, 5, 5, 6, 7], 3)
    batch = tuple(random.integers(1, 4, random.integers(4)))

    def some_of(shape):
        return tuple(size if random.random() < 0.7 else 1 for size in shape)[
            random.integers(len(shape) + 1) :
        ]

    a = scattered(random, (k,) if random.random() < 0.15 else (*some_of(batch), m, k))
    b = scattered(random, (k,) if random.random() < 0.15 else (*some_of(batch), k, n))
    call = {"a": a, "b": b, "alpha": random.choice([1, -2, 0.5])}
    for name, axis in (("a", -2), ("b", -1)):
        operand, kind = call[name], random.integers(5)
        if operand.ndim > 1 and kind < 2:
            block = tuple(random.integers(1, 4, 2)) if kind else (1, 99) if name == "a" else (99, 1)
            counts = [-(-size // side) for size, side in zip(operand.shape[-2:], block, strict=True)]
            if kind:
                scale = scattered(random, (*some_of(operand.shape[:-2]), *counts))
                call[f"scale_{name}"] = gemm.Scale(scale, block)
                scale = scale.repeat(block[0], -2).repeat(block[1], -1)
                scale = scale[..., : operand.shape[-2], : operand.shape[-1]]
            else:
                call[f"scale_{name}"] = scale = scattered(random, (operand.shape[axis],))
                scale = scale[:, None] if name == "a" else scale
            a, b = (a * scale, b) if name == "a" else (a, b * scale)
    want = call["alpha"] * np.matmul(a, b)
    if random.random() < 0.4:
        call |= {"c": scattered(random, some_of(want.shape)), "beta": 2}
        want = want + 2 * call["c"]
    if b.ndim > 1 and random.random() < 0.4:
        call["bias"] = scattered(random, (n,))
        want = want + call["bias"]
    if random.random() < 0.3:
        call["activation"], want = "relu", np.maximum(want, 0)
    if random.random() < 0.6:
        call["out"] = scattered(random, want.shape)
    return call, np.asarray(want, np.float32)


@pytest.mark.parametrize("kind", [None, {"batch_axes": 0}, {"batch_axes": 1}, {"staged": True}], ids=str)
def test_any_shapes_strides_and_epilogue_give_what_numpy_gives(kind, toy):
    backend = kind and toy(**kind)
    for seed in range(400):
        call, want = random_call(np.random.default_rng(seed))
        d = gemm.matmul(**call, backend=backend)
        assert d is call.get("out", d)
        assert (d.shape, d.dtype, d.tolist()) == (want.shape, want.dtype, want.tolist()), seed
    if backend:
        assert max(len(spec.batch) for spec in backend.specs) == kind.get("batch_axes", 0)
        assert all(spec.d.layout.size for spec in backend.specs)


@pytest.mark.parametrize("every_element", [True, False])
def test_verify_reads_any_call_as_numpy_does(every_element):
    for seed in range(250):
        random = np.random.default_rng(seed)
        call, want = random_call(random)
        assert gemm.verify(want, **call, bound="exact", every_element=every_element), seed
        if want.size:
            where = tuple(random.integers(want.shape)) if want.ndim else ()
            want[where] += 1
            verdict = gemm.verify(want, **call, every_element=every_element or "activation" in call)
            assert (verdict.ok, verdict.index) == (False, where), seed


def test_a_batch_that_shares_one_weight_is_one_tall_product():
    spec = gemm.plan(ones(2, 3, 4, 5), ones(6, 5).T).spec
    assert (spec.batch, spec.m, spec.n, spec.k) == ((), 24, 6, 5)


def test_a_column_major_out_is_the_transposed_product():
    spec = gemm.plan(ones(3, 5), ones(5, 4), out=ones(4, 3).T).spec
    assert (spec.m, spec.n, spec.d.layout.order) == (4, 3, "r")


def test_an_empty_k_writes_the_epilogue_over_a_dirty_out():
    out = np.full((2, 3), np.nan, np.float32)
    assert (gemm.matmul(ones(2, 0), ones(0, 3), out=out) == 0).all()
    assert (gemm.matmul(ones(2, 0), ones(0, 3), bias=ones(3), out=out) == 1).all()


def test_beta_is_one_by_default_and_c_is_unread_at_zero():
    assert (gemm.matmul(ones(8, 8), ones(8, 8), c=ones(8, 8)) == 9).all()
    assert (gemm.matmul(ones(8, 8), ones(8, 8), c=ones(8, 8) * np.nan, beta=0) == 8).all()


@pytest.mark.parametrize("staged", [False, True])
def test_out_may_be_c(staged, toy):
    c = ones(4, 4)
    gemm.matmul(ones(4, 4), ones(4, 4), c=c, beta=2, out=c, backend=toy(staged=staged))
    assert (c == 6).all()


@pytest.mark.parametrize(
    "overlap",
    [
        lambda x: {"a": x},
        lambda x: {"b": x.T},
        lambda x: {"c": x.T},
        lambda x: {"c": x[0]},
        lambda x: {"bias": x[3]},
        lambda x: {"scale_a": x[:, 1]},
    ],
)
def test_any_other_overlap_is_refused_and_nothing_is_written(overlap):
    out = ones(4, 4)
    with pytest.raises(Unsupported, match="out overlaps"):
        gemm.matmul(**{"a": ones(4, 4), "b": ones(4, 4)} | overlap(out), out=out)
    assert (out == 1).all()


def test_out_may_interleave_with_an_input():
    both = ones(4, 8)
    gemm.matmul(both[:, :4], ones(4, 4), out=both[:, 4:])
    assert both.tolist() == [[1] * 4 + [4] * 4] * 4


def test_foreign_byte_order_and_misaligned_elements_are_read_correctly():
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    packed = np.zeros((3, 2), [("flag", "u1"), ("value", "f4")])
    packed["value"] = values.T
    assert gemm.matmul(values.astype(">f4"), packed["value"]).tolist() == [[5, 14], [14, 50]]


def test_a_scale_may_be_a_number():
    assert gemm.matmul(ones(1, 2), ones(2, 1), scale_a=3, scale_b=np.float32(0.5)).item() == 3


def test_threads_do_not_see_each_other():
    def multiply(t):
        return all((gemm.matmul(ones(500, 3) * t, np.eye(3, dtype="f4").T) == t).all() for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(multiply, range(8)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"b": ones(4, 3)}, "transpose b"),
        ({"a": ones(2, 2, 3), "b": ones(3, 3, 4)}, "do not broadcast"),
        ({"a": ones()}, "at least one axis"),
        ({"a": [[1.0]]}, "a: expected a NumPy"),
        ({"b": None}, "not None"),
        ({"a": np.ma.ones((2, 3))}, "mask"),
        ({"b": ones(3, 4, dtype=np.int64)}, "b: .*int64"),
        ({"b": ones(3, 4, dtype=np.float64)}, "a is fp32 and b is fp64"),
        ({"c": ones(3, 4)}, "c has shape"),
        ({"bias": ones(2)}, "N = 4"),
        ({"beta": 2}, "no c"),
        ({"alpha": "2"}, "real number"),
        ({"alpha": np.complex64(1j)}, "real number"),
        ({"alpha": ones(1)}, "real number"),
        ({"activation": ["relu"]}, "activation cannot be a list"),
        ({"scale_a": ones(3)}, "each row of a"),
        ({"scale_b": gemm.Scale(ones(1, 1), (2, 2))}, r"need \(2, 2\)"),
        ({"out": ones(4, 2)}, "out has shape"),
        ({"out": ones(2, 4), "out_dtype": "fp16"}, "out_dtype asks for fp16"),
        ({"out": np.broadcast_to(ones(4), (2, 4))}, "read-only"),
        ({"out": np.lib.stride_tricks.as_strided(ones(8), (2, 4), (4, 4))}, "share memory"),
        ({"out_dtype": "fp4"}, "unknown dtype"),
        ({"backend": "sm9"}, "unknown backend .* reference"),
        ({"backend": 90}, "must be a name"),
        ({"device": "cuda:x"}, "unknown device"),
        ({"device": 0}, "unknown device"),
        ({"config": "tile=1"}, "nothing to configure"),
        ({"a": ones(2, 3, dtype="i1"), "b": ones(3, 4, dtype="i1"), "alpha": 2}, "floating out_dtype"),
    ],
)
@pytest.mark.parametrize("function", [gemm.matmul, gemm.plan])
def test_bad_input_is_refused_with_its_cause(function, changes, message):
    with pytest.raises(InvalidInput, match=message):
        function(**{"a": ones(2, 3), "b": ones(3, 4)} | changes)


def test_a_result_too_large_for_memory_is_refused():
    tall = np.broadcast_to(np.float32(1), (1 << 29, 1))
    with pytest.raises(gemm.OutOfMemory):
        gemm.matmul(tall, tall.T)
