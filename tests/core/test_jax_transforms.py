"""Products under JAX's jit, grad, vmap and shard_map, against the same formulas in JAX's own operations."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest

import gemm
from gemm.epilogue import FORMULAS
from gemm.verification import normal

jax = pytest.importorskip("jax")
jnp = jax.numpy

ACTIVATIONS = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "relu2": lambda z: jax.nn.relu(z) ** 2,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "swiglu": lambda z: jax.nn.silu(z[..., : z.shape[-1] // 2]) * z[..., z.shape[-1] // 2 :],
    "geglu": lambda z: ACTIVATIONS["gelu"](z[..., : z.shape[-1] // 2]) * z[..., z.shape[-1] // 2 :],
    "geglu_tanh": lambda z: jax.nn.gelu(z[..., : z.shape[-1] // 2]) * z[..., z.shape[-1] // 2 :],
}


@pytest.fixture(autouse=True, params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield request.param


def arrays(*shapes, dtype=np.float32):
    return [jnp.asarray(normal(shape, dtype, seed=seed)) for seed, shape in enumerate(shapes)]


def assert_same(ours, theirs, *arguments, tolerance=1e-4):
    """In shape, type and value, for every result."""
    found, wanted = (jax.tree.leaves(function(*arguments)) for function in (ours, jax.jit(theirs)))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
    for one, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(np.float64(one), np.float64(other), rtol=tolerance, atol=tolerance)


def with_gradients(function):
    def both(*arguments):
        result, pull_back = jax.vjp(function, *arguments)
        # These are exact in bf16. On a GPU, XLA would skip a rounding that a widening follows.
        upstream = jnp.round(64 * jnp.cos(jnp.arange(result.size))) / 64
        return result, pull_back(upstream.reshape(result.shape).astype(result.dtype))

    return both


def assert_same_gradients(ours, theirs, *arguments, **tolerance):
    assert_same(jax.jit(with_gradients(ours)), with_gradients(theirs), *arguments, **tolerance)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 7), (7, 3), (5, 3)],
        [(2, 1, 5, 7), (4, 7, 3), (4, 1, 3)],
        [(7,), (2, 7, 3), (3,)],
        [(2, 5, 7), (7,), (5,)],
        [(7,), (7,), ()],
        [(2, 5, 7), (7, 3), ()],
        [(5, 0), (0, 3), (5, 1)],
        [(0, 5, 7), (7, 3), (3,)],
    ],
    ids=str,
)
@pytest.mark.slow_unless(lambda shapes: shapes[0] in [(2, 1, 5, 7), (7,)])
def test_shapes_broadcast_as_in_numpy_and_so_do_their_gradients(shapes):
    assert_same_gradients(
        lambda a, b, c: gemm.matmul(a, b, c=c, alpha=0.5, beta=-2.0),
        lambda a, b, c: 0.5 * a @ b - 2 * c,
        *arrays(*shapes),
    )


@pytest.mark.parametrize("activation", FORMULAS)
@pytest.mark.slow_unless(lambda activation: activation == "swiglu")
def test_a_layer_has_the_value_and_the_gradients_of_its_formula(activation):
    def ours(x, w, bias):
        return gemm.matmul(x, w.T, bias=bias, activation=activation)

    def theirs(x, w, bias):
        return ACTIVATIONS[activation](x @ w.T + bias)

    arguments = arrays((2, 5, 7), (6, 7), (6,))
    assert_same(jax.jit(ours), theirs, *arguments)
    assert_same_gradients(ours, theirs, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("output", [jnp.bfloat16, jnp.float32])
def test_gradients_have_the_type_of_their_inputs(output):
    assert_same_gradients(
        lambda a, b: gemm.matmul(a, b, out_dtype=output),
        lambda a, b: (a.astype("float32") @ b.astype("float32")).astype(output),
        *arrays((24, 40), (40, 16), dtype=jnp.bfloat16),
        tolerance=2**-7,
    )


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.hessian, jax.jacfwd, lambda f: jax.grad(jax.checkpoint(f))])
def test_transforms_compose_outside_jit(transform):
    x, w = arrays((3, 4), (4, 4))
    assert_same(
        transform(lambda w: gemm.matmul(gemm.matmul(x, w, activation="silu"), w).sum()),
        transform(lambda w: (jax.nn.silu(x @ w) @ w).sum()),
        w,
    )


@pytest.mark.parametrize(
    "axes",
    [
        (0, None, None, None),
        (None, 2, None, None),
        (None, None, 0, None),
        (1, 0, 1, None),
        (0, None, None, 0),
    ],
)
@pytest.mark.slow_unless(lambda axes: axes[0] == 1)
def test_vmap_takes_any_operand_along_any_axis(axes):
    shapes = [(2, 5, 7), (7, 3), (3,), (3,)]
    shapes = [x if axis is None else (*x[:axis], 4, *x[axis:]) for x, axis in zip(shapes, axes, strict=True)]
    assert_same_gradients(
        jax.vmap(lambda a, b, c, bias: gemm.matmul(a, b, c=c, bias=bias), axes),
        jax.vmap(lambda a, b, c, bias: a @ b + c + bias, axes),
        *arrays(*shapes),
    )


def test_a_matrix_times_mapped_vectors_is_one_product():
    ours, theirs = (jax.vmap(function, (None, 0)) for function in (gemm.matmul, jnp.matmul))
    a, vectors = arrays((5, 7), (4, 7))
    assert_same(ours, theirs, a, vectors)
    assert "f32[4,5] = gemm" in str(jax.make_jaxpr(ours)(a, vectors))


def test_no_transposed_copy_is_made_for_a_layer_or_its_gradients():
    x, w = arrays((5, 7), (3, 7))
    for function in (lambda x, w: gemm.matmul(x, w.T), with_gradients(gemm.matmul)):
        text = jax.jit(function).lower(x, w if function.__name__ == "<lambda>" else w.T).compile().as_text()
        assert "custom-call(" in text
        assert " transpose(" not in text


@pytest.mark.slow
def test_experts_have_gradients_and_so_have_those():
    ends = jnp.asarray([2, 2, 7])
    chosen = jax.nn.one_hot(jnp.asarray([0, 0, 2, 2, 2, 2, 2, 3, 3]), 3)

    def ours(a, b, bias):
        return gemm.grouped_matmul(a, b, ends, bias=bias, activation="silu")

    def theirs(a, b, bias):
        return jax.nn.silu(jnp.einsum("mg,mk,gkn->mn", chosen, a, b) + chosen @ bias)

    def second(function):
        return jax.grad(lambda *x: function(*x).sum(), 1)

    arguments = arrays((9, 8), (3, 8, 4), (3, 4))
    assert_same_gradients(ours, theirs, *arguments)
    assert_same_gradients(second(ours), second(theirs), *arguments)


@pytest.mark.slow
def test_quantised_arrays_and_lists_of_offsets_are_traced():
    def layer(x, weights):
        (a, scale_a), (b, scale_b) = gemm.quantize(x), gemm.quantize(weights, (128, 128))
        return gemm.grouped_matmul(a, b, [1, 4], scale_a=scale_a, scale_b=scale_b)

    assert jax.jit(layer)(jnp.ones((5, 256)), jnp.ones((2, 256, 16)))[:, 0].tolist() == [256] * 4 + [0]


@pytest.mark.slow
def test_a_kernel_with_scratch_memory_runs_in_a_loop(platform):
    where = {"backend": "sm80", "config": "parts=2"} | ({"device": "emulator"} if platform == "cpu" else {})

    def power(multiply):
        return lambda x, w: jax.lax.fori_loop(0, 3, lambda _, y: multiply(y, w.T) / 8, x)

    ours = jax.jit(power(functools.partial(gemm.matmul, **where)))
    assert_same(ours, power(jnp.matmul), *arrays((17, 67), (67, 67)))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: gemm.matmul(x, x[:1]), gemm.InvalidInput, "a has 4 columns and b has 1 rows"),
        (lambda x: gemm.matmul(x, x, out=x), gemm.InvalidInput, "out is read-only"),
        (lambda x: gemm.matmul(x, np.ones((4, 4), "f4")), gemm.InvalidInput, "b is a NumPy one"),
        (lambda x: gemm.matmul(x, x, alpha=x[0, 0]), gemm.InvalidInput, "alpha must be a real number"),
        (lambda x: gemm.matmul(x > 0, x), gemm.InvalidInput, "a: "),
        (lambda x: gemm.matmul(x, x, config="tiling=3"), gemm.GemmError, "tiling"),
        (lambda x: gemm.matmul(*[x.astype("int8")] * 2, out_dtype="int64"), gemm.Unsupported, "x64"),
        (lambda x: gemm.matmul(x, gemm.pack(np.ones((4, 4)), "int4").T), gemm.Unsupported, "no packed"),
        (lambda x: gemm.plan(x, x), gemm.Unsupported, "has no memory yet"),
        (jax.grad(lambda x: gemm.matmul(x, x, scale_a=x[0]).sum()), gemm.Unsupported, "has no gradient"),
    ],
)
def test_a_bad_call_is_refused_before_anything_runs(function, error, message):
    with pytest.raises(error, match=message):
        jax.jit(function).lower(jax.ShapeDtypeStruct((4, 4), "float32"))


@pytest.mark.slow
def test_sharded_arrays_give_the_whole_gradient():
    script = """if True:
        import gemm, jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        mesh = Mesh(jax.devices("cpu"), ["rows"])
        x, w, bias = (np.arange(np.prod(s), dtype="f4").reshape(s) % 5 - 2 for s in [(4, 3), (3, 2), (2,)])
        x = jax.device_put(x, NamedSharding(mesh, P("rows")))
        def ours(x, w, bias): return gemm.matmul(x, w, bias=bias, activation="relu2")
        def theirs(x, w, bias): return jax.nn.relu(x @ w + bias) ** 2
        by_hand = jax.shard_map(ours, mesh=mesh, in_specs=(P("rows"), P(), P()), out_specs=P("rows"))
        layers = theirs, ours, by_hand
        for at in range(3):
            found = [jax.jit(jax.grad(lambda *xs: f(*xs).sum(), at))(x, w, bias) for f in layers]
            assert found[0].any() and found[0].tolist() == found[1].tolist() == found[2].tolist()
        with jax.set_mesh(jax.make_mesh((2,), ("typed",))):
            x = jax.device_put(np.asarray(x), P("typed"))
            found = [jax.grad(lambda x: f(x, w, bias).sum())(x) for f in (theirs, jax.jit(ours))]
        assert found[0].tolist() == found[1].tolist()
    """
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
