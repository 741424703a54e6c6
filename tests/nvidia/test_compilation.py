"""Kernels assemble with no spill, no stack frame and no serialised wgmma. This needs NVRTC, and no GPU."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemm import DType, Layout, Operand, Spec, Unsupported
from gemm.bench.suite import DEFAULT_SUITE, read_suite
from gemm_nvidia_common import Binary, Card, compile_cubin
from gemm_nvidia_sm90 import Sm90


class H100:
    """The limits of a real card. In place of running launches, it hands them back."""

    emulated = False
    roofline = None
    card = Card((9, 0), 132, 232448, 233472)

    def resident_clusters(self, cluster_size, blocks_per_sm):
        return sum(sms * blocks_per_sm // cluster_size for sms in (18, 18, 18, 18, 16, 16, 16, 12))

    def prepare(self, launches):
        return launches


def spec_for(m, n, k, dtype="bf16", layout="rc", out=None, terms=(), term_dtype=None, **options):
    if dtype == "tf32":
        dtype, options = "fp32", {"precision": "tf32", **options}
    dtype = DType.parse(dtype)
    out = DType.parse(out or dtype.default_output)
    shapes = {"c": (m, n), "bias": (1, n), "scale_a": (m, 1), "scale_b": (1, n)}
    for term in terms:
        kind = DType.fp32 if term.startswith("scale") else DType.parse(term_dtype or out)
        options[term] = Operand(kind, Layout.dense(shapes[term]))
    a, b = Layout.dense((m, k), layout[0]), Layout.dense((k, n), layout[1])
    return Spec(Operand(dtype, a), Operand(dtype, b), Operand(out, Layout.dense((m, n))), **options)


def faults(jobs):
    backend, device = Sm90(), H100()
    programs = {
        launch.program
        for spec, fixed in jobs
        for launch in backend.build(spec, backend.configs(spec, device, fixed)[0], device).run
    }
    with ThreadPoolExecutor() as pool:
        binaries = dict(zip(programs, pool.map(compile_cubin, programs), strict=True))
    assert all("registers" in binary.log for binary in binaries.values())
    return {program: binary.faults for program, binary in binaries.items() if binary.faults}


def test_every_variant_assembles_cleanly():
    def job(variant):
        size = 1024 + (not variant.aligned)
        spec = spec_for(size, size, size, variant.dtype, variant.layout, precision=variant.precision)
        return spec, variant.config

    assert faults(map(job, Sm90.variants)) == {}


def test_the_choices_for_the_default_suite_assemble_cleanly():
    cases = [case for case in read_suite(DEFAULT_SUITE) if case.group not in ("fp32", "fp64")]
    assert faults((spec_for(c.m, c.n, c.k, str(c.dtype), c.layout), {}) for c in cases) == {}


@pytest.mark.parametrize(
    ("axis", "shape"), [("M", (2**31, 1, 1)), ("N", (1, 2**31, 8)), ("K", (1, 1, 2**31))]
)
def test_a_size_beyond_32_bits_is_refused_by_name(axis, shape):
    with pytest.raises(Unsupported, match=f"{axis} is 2,147,483,648"):
        faults([(spec_for(*shape), {})])


def random_jobs(count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(low, 13.5)) for low in (rng.choice([0, 9]), 9, 7))
        if rng.random() < 0.75:
            m, n, k = (-(-size // 16) * 16 for size in (m, n, k))
        dtype = rng.choice(["bf16", "bf16", "fp16", "e4m3", "int8", "tf32"])
        spec = spec_for(
            m,
            n,
            k,
            dtype,
            rng.choice(["rc", "rc", "rr", "cr", "cc"]),
            out=rng.choice(["bf16", "bf16", "fp32"]),
            terms=[term for term in ("c", "bias", "scale_a", "scale_b") if rng.random() < 0.3],
            term_dtype=rng.choice([None, "fp32"]),
            activation=rng.choice([None, None, None, "relu", "gelu", "gelu_tanh", "silu"]),
        )
        yield spec, {}


def test_scratch_memory_is_at_most_a_padded_copy_of_the_inputs_and_64_mib():
    backend, device = Sm90(), H100()
    for spec, _ in random_jobs(60, seed=0):
        copies = sum((size + 128) * (spec.k + 128) * spec.a.dtype.itemsize for size in (spec.m, spec.n))
        for config in backend.configs(spec, device, {}):
            assert backend.build(spec, config, device).scratch_bytes <= copies + (64 << 20)


@pytest.mark.parametrize("count", [24, pytest.param(400, marks=pytest.mark.slow)])
def test_the_choices_for_random_products_and_epilogues_assemble_cleanly(count):
    assert faults(random_jobs(count, seed=count)) == {}


@pytest.mark.parametrize(
    "line",
    [
        "ptxas . 24 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads",
        "ptxas . 0 bytes stack frame, 10 bytes spill stores, 0 bytes spill loads",
        "ptxas info : (C7514) Potential Performance Loss: wgmma.mma_async instructions are serialized",
    ],
)
def test_a_fault_in_the_log_is_noticed(line):
    clean = "ptxas . 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
    assert Binary(b"", f"{clean}\n{line}\n").faults == [line]
