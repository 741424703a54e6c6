"""Kernels assemble with no spill, no stack frame and no serialised wgmma. This needs NVRTC, and no GPU."""

import contextlib
import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gemm import DType, Layout, Operand, Spec, Unsupported
from gemm.epilogue import ACTIVATIONS, GATES
from gemm.runtime.problem import Problem
from gemm.verification.example import examples
from gemm.verification.plan import Plan
from gemm_nvidia_common import Binary, Card, compile_cubin
from gemm_nvidia_common.listings import sass
from gemm_nvidia_sm80 import Sm80
from gemm_nvidia_sm90 import Sm90
from gemm_nvidia_sm100 import Sm100
from gemm_nvidia_sm100.geometry import WIDTHS
from gemm_tools.bench.case import Case
from gemm_tools.bench.suite import DEFAULT_SUITE, read_suite


class H100:
    """The limits of a real card. In place of running launches, it hands them back."""

    emulated = False
    roofline = None
    card = Card((9, 0), 132, 232448, 233472)

    def resident_clusters(self, cluster_size, blocks_per_sm):
        return sum(sms * blocks_per_sm // cluster_size for sms in (18, 18, 18, 18, 16, 16, 16, 12))

    def prepare(self, launches):
        return launches


class Other(H100):
    """A card of another architecture, with the same number of SMs."""

    def __init__(self, number):
        shared = {80: 163, 86: 99, 89: 99, 120: 99}.get(number, 227) << 10
        self.card, self.description = Card(divmod(number, 10), 132, shared, shared + 1024), f"sm_{number}"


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


def programs_of(jobs, backend, device):
    return {
        launch.program
        for spec, fixed in jobs
        if (spec.a.packing or spec.a.dtype in backend.capabilities_on(device).dtypes)
        and spec.features <= backend.capabilities.features
        for launch in backend.build(spec, backend.configs(spec, device, fixed)[0], device).run
    }


def faults(jobs, backend=Sm90, card=90):
    programs = programs_of(jobs, backend(), Other(card))
    with ThreadPoolExecutor() as pool:
        binaries = dict(zip(programs, pool.map(compile_cubin, programs), strict=True))
    assert all("registers" in binary.log for binary in binaries.values())
    return {program: binary.faults for program, binary in binaries.items() if binary.faults}


def variant_jobs(backend, device, large):
    """Each example, or the same call at a size for which the fields that it leaves open may differ."""
    for example in examples(backend, device):
        recipe = example.recipe
        if not (large or recipe.packed_a or recipe.packed_b in ("", "int4")):
            continue  # the slow run covers the other formats
        grows = large and recipe.config.get("kernel") != "tiny"
        call = replace(example, shape=(1024 + (not recipe.aligned),) * 3) if grows else example
        spec = Plan(**call.arrays, precision=recipe.precision, backend="reference").spec
        spec = Problem(spec, spec.d.layout.shape).in_order_of(backend, device).spec
        config = backend.configs(spec, device, recipe.config)[0]
        assert example.variants <= backend.design(spec, config, device).variants
        yield spec, recipe.config


def suite(*groups):
    cases = [case for case in read_suite(DEFAULT_SUITE) if case.group in groups]
    return [(case.problem().spec, {}) for case in cases]


QUICK_CARDS = [(Sm90, 90), (Sm100, 100), (Sm80, 89)]
at_both_sizes = pytest.mark.parametrize("large", [False, True], ids=["example", "large"])


@at_both_sizes
@pytest.mark.parametrize(
    ("backend", "card"),
    [
        (Sm90, 90),
        *((Sm100, card) for card in (100, 103, 110)),
        *((Sm80, card) for card in (80, 86, 89, 90, 100, 103, 120)),
    ],
)
@pytest.mark.slow_unless(lambda backend, card, large: not large and (backend, card) in QUICK_CARDS)
def test_every_variant_assembles_cleanly(backend, card, large):
    largest = suite("fp32", "fp64")[1:] if backend is Sm80 and large else []
    assert faults([*variant_jobs(backend(), Other(card), large), *largest], backend, card) == {}


@at_both_sizes
@pytest.mark.slow_unless(lambda large: not large)
def test_no_sm90_variant_takes_its_descriptors_off_the_uniform_registers(large):
    """If ptxas doubts that a warp stays together, it moves each one over with R2UR, between the wgmmas."""
    programs = list(programs_of(variant_jobs(Sm90(), H100(), large), Sm90(), H100()))
    with ThreadPoolExecutor() as pool:
        groups = [re.search(r"GMMA.*?gsb0", code, re.DOTALL) for code in pool.map(sass, programs)]
    assert any(groups)
    assert [p for p, group in zip(programs, groups, strict=True) if group and "R2UR" in group[0]] == []


@pytest.mark.slow
def test_the_choices_for_the_default_suite_assemble_cleanly():
    groups = {case.group for case in read_suite(DEFAULT_SUITE) if case.dtype not in ("fp32", "fp64")}
    assert faults(suite(*groups)) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "layout"), [("bf16", "rc"), ("bf16", "rr"), ("bf16", "cr"), ("e4m3", "rc"), ("fp32", "rc")]
)
def test_sm90s_whole_catalogue_assembles_cleanly(dtype, layout):
    spec = spec_for(256, 256, 1 << 15, dtype, layout)
    assert faults([(spec, fields) for fields in Sm90().choices(spec, Other(90))]) == {}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["rc", "rr", "cr"])
@pytest.mark.parametrize("side", [258, 257], ids=["pair", "element"])
def test_sm90s_loads_by_threads_assemble_cleanly(side, layout):
    spec = spec_for(side, side, (1 << 15) + side, layout=layout, terms=("bias",))
    jobs = [(spec, fields) for fields in Sm90().choices(spec, Other(90)) if fields["load"] != "tma"]
    assert jobs
    assert faults(jobs) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "layout"), [("bf16", "rc"), ("fp16", "cr"), ("e4m3", "rc"), ("int8", "rc"), ("tf32", "rc")]
)
def test_every_sm100_configuration_assembles_cleanly(dtype, layout):
    spec, clusters = (
        spec_for(1024, 1024, 1024, dtype, layout),
        [(True, 2, 1), (True, 2, 2), (False, 1, 1), (False, 1, 2)],
    )
    jobs = [
        (spec, {"swap": swap, "pair": pair, "cluster_m": m, "cluster_n": n, "tile_n": width, "parts": 1})
        for swap, (pair, m, n), width in itertools.product((False, True), clusters, WIDTHS)
        if (dtype, pair, width) != ("int8", True, 16)
    ]
    assert faults(jobs, Sm100, 100) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "card"), [("nvfp4", 100), ("nvfp4", 107), ("mxfp4", 110), ("mxfp8", 103)])
def test_sm100s_packed_products_assemble_cleanly(name, card):
    """Card 107 stands for a later one of the B200's family."""
    cases = [
        Case("", m, n, 4096, f"{name},{name}", bias=True, activation=activation)
        for m, n, activation in ((16, 4096, None), (4096, 4096, "gelu"), (4096, 2880, "swiglu"))
    ]
    jobs = [(case.problem().in_order_of(Sm100(), Other(card)).spec, {}) for case in cases]
    assert len(programs_of(jobs, Sm100(), Other(card))) == len(jobs) + 1  # and the gate's shift
    assert faults(jobs, Sm100, card) == {}


@pytest.mark.slow
@pytest.mark.parametrize("card", [89, 90, 120])
@pytest.mark.parametrize(
    ("block_b", "activation"), [((128, 128), None), ((128, 1), None), ((128, 128), "swiglu")]
)
def test_sm80s_block_scaled_catalogue_assembles_cleanly(block_b, activation, card):
    spec = Case("", 1024, 1024, 4096, "e4m3", block_scaled=True, activation=activation).problem().spec
    if block_b != spec.block_b:
        spec = replace(spec, block_b=block_b, scale_b=Operand(DType.fp32, Layout.dense((32, 1024))))
    jobs = [(spec, fields) for fields in Sm80().choices(spec, Other(card)) if fields["parts"] == 1]
    assert jobs
    assert faults(jobs, Sm80, card) == {}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dtype": "fp64"}, {"dtype": "e4m3", "precision": "fast"}])
def test_sm80s_fp64_and_fast_fp8_do_not_spill_in_a_tile_of_four_warps(options):
    jobs = [(spec_for(*shape, **options), {}) for shape in ((1024, 1024, 1024), (128, 1024, 16384))]
    jobs.append(
        (
            spec_for(
                2100,
                4096,
                4096,
                out=None if options["dtype"] == "fp64" else "fp32",
                batch_invariant=True,
                **options,
            ),
            {},
        )
    )
    assert faults(jobs, Sm80, 90) == {}


@pytest.mark.slow
@pytest.mark.parametrize("card", [80, 90, 120])
def test_sm80s_thin_and_tiny_kernels_assemble_cleanly(card):
    heavy = {"terms": ("c", "bias", "scale_a", "scale_b"), "activation": "gelu"}
    jobs = []
    for dtype, options in itertools.product(("fp32", "fp64"), ({}, heavy)):
        sizes = itertools.product((1, 2, 4, 8), (4096, 4097), ("rc", "rr"))
        jobs += [(spec_for(m, side, side, dtype, layout, **options), {}) for m, side, layout in sizes]
        jobs += [(spec_for(side, side, side, dtype, **options), {"kernel": "tiny"}) for side in (3, 31, 32)]
    assert faults(jobs, Sm80, card) == {}


def test_sm100s_machine_code_has_the_pairs_mma_and_multicast():
    fixed = {"swap": False, "pair": True, "tile_n": 256, "cluster_n": 2}
    [program] = programs_of([(spec_for(4096, 4096, 4096), fixed)], Sm100(), Other(100))
    code = sass(program)
    for instruction in (
        "UTCHMMA.2CTA",
        "UTCBAR.2CTA.MULTICAST",
        "UTMALDG.4D.MULTICAST.2CTA",
        "LDTM",
        "UGETNEXTWORKID",
    ):
        assert instruction in code


@pytest.mark.parametrize(
    ("axis", "shape"), [("M", (2**31, 1, 1)), ("N", (1, 2**31, 8)), ("K", (1, 1, 2**31))]
)
def test_a_size_beyond_32_bits_is_refused_by_name(axis, shape):
    with pytest.raises(Unsupported, match=f"{axis} is 2,147,483,648"):
        faults([(spec_for(*shape), {})])


def random_jobs(count, seed, dtypes=()):
    """Further activations add jobs, and leave the products that a seed draws as they are."""
    drawn, others = ACTIVATIONS[:4], ACTIVATIONS[4:]
    rng = random.Random(seed)
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(low, 13.5)) for low in (rng.choice([0, 9]), 9, 7))
        if rng.random() < 0.75:
            m, n, k = (-(-size // 16) * 16 for size in (m, n, k))
        dtype = rng.choice(["bf16", "bf16", "fp16", "e4m3", "int8", "tf32", *dtypes])
        spec = spec_for(
            m,
            n,
            k,
            dtype,
            rng.choice(["rc", "rc", "rr", "cr", "cc"]),
            out="fp64" if dtype == "fp64" else rng.choice(["bf16", "bf16", "fp32"]),
            terms=[term for term in ("c", "bias", "scale_a", "scale_b") if rng.random() < 0.3],
            term_dtype=rng.choice([None, "fp32"]),
            activation=rng.choice([None, None, None, *drawn]),
        )
        yield spec, {}
        if spec.activation == drawn[0]:
            yield from ((replace(spec, activation=name), {}) for name in others)


@pytest.mark.slow
def test_the_choices_for_random_block_scaled_and_grouped_products_assemble_cleanly():
    rng, cases = random.Random(0), []
    for _ in range(80):
        m, n, k = int(2 ** rng.uniform(0, 13.5)), *(128 * rng.randint(4, 64) for _ in "nk")
        dtype, experts = rng.choice([("e4m3", 0), ("e4m3", 0), ("e4m3", 32), ("bf16", 8)])
        features = {"block_scaled": dtype == "e4m3", "experts": experts, "bias": rng.random() < 0.3}
        cases.append(Case("", m, n, k, dtype, **features))
    assert faults([(case.problem().spec, {}) for case in cases]) == {}


def gated_spec(m, n, k, dtype="bf16", layout="rc", form="", gate="swiglu", **options):
    """`form` is "mlp" for separate halves that save z, or "gradient"."""
    plain = spec_for(m, n if form == "gradient" else 2 * n, k, dtype, layout, **options)
    narrow, wide = (Operand(plain.d.dtype, Layout.dense((m, columns))) for columns in (n, 2 * n))
    if form == "gradient":
        return replace(plain, activation=gate, d=wide, z_in=wide)
    b = Operand(plain.b.dtype, Layout.dense((k, n), layout[1]))
    return replace(plain, activation=gate, d=narrow, **({"b": b, "b_up": b, "z_out": wide} if form else {}))


def random_gated_jobs(count, seed, dtypes=()):
    rng = random.Random(seed)
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(low, 13.5)) for low in (rng.choice([0, 9, 11]), 9, 7))
        if rng.random() < 0.8:
            m, n, k = (-(-size // 16) * 16 for size in (m, n, k))
        dtype = rng.choice(["bf16", "bf16", "bf16", "fp16", "e4m3", "int8", "tf32", *dtypes])
        spec = gated_spec(
            m,
            n,
            k,
            dtype,
            rng.choice(["rc", "rc", "rr"]),
            rng.choice(["", "", "mlp", "gradient"]),
            rng.choice(GATES),
            out={"fp64": "fp64", "tf32": "fp32", "fp32": "fp32"}.get(dtype, "bf16"),
            terms=[term for term in ("c", "bias", "scale_a", "scale_b") if rng.random() < 0.25],
        )
        yield spec, {}


GATED_CARDS = [(Sm90, 90), (Sm100, 100), (Sm80, 89), (Sm80, 90)]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "card"), GATED_CARDS)
def test_a_large_mlps_kernels_assemble_cleanly(backend, card):
    forms = [("rc", ""), ("rc", "mlp"), ("rr", "gradient")]
    specs = [gated_spec(4096, 14336, 4096, "bf16", *form, gate) for form in forms for gate in GATES]
    assert faults([(spec, {}) for spec in specs], backend, card) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "card"), GATED_CARDS)
def test_the_choices_for_random_gates_assemble_cleanly(backend, card):
    jobs = random_gated_jobs(40, seed=card, dtypes=("fp32", "fp32", "fp64") * (backend is Sm80))
    assert faults(jobs, backend, card) == {}


@pytest.mark.parametrize("form", ["", "mlp", "gradient"])
@pytest.mark.parametrize("dtype", ["bf16", "e4m3", "int8"])
def test_sm90_has_registers_for_a_ragged_gate_with_every_term(form, dtype):
    spec = gated_spec(
        300, 301, 512, dtype, "rc", form, "geglu", out="bf16", terms=("c", "bias", "scale_a", "scale_b")
    )
    assert Sm90().configs(spec, H100(), {})[0].tile_n >= 16


def widest_faults(spec, fixed):
    fixed |= dict.fromkeys(("cluster_m", "cluster_n", "split", "parts"), 1)
    for width in range(256, 128, -8):
        with contextlib.suppress(Unsupported):
            return faults([(spec, fixed | {"tile_n": width})])
    pytest.fail("no tile of more than 128 columns is allowed")


@pytest.mark.parametrize(
    "epilogue",
    [
        *({"activation": name} for name in ACTIVATIONS),
        {"out": "bf16", "terms": ("c", "bias", "scale_b")},
    ],
)
@pytest.mark.slow_unless(lambda epilogue: epilogue.get("activation") in (None, "gelu_tanh", "silu"))
def test_the_widest_tile_of_two_strips_leaves_room_for_its_epilogue(epilogue):
    spec = spec_for(4096, 4096, 480, "tf32", **epilogue)
    fixed = dict.fromkeys(("swap", "persistent"), "terms" in epilogue) | {"tile_m": 256, "stream_k": 0}
    assert widest_faults(spec, fixed) == {}


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_widest_tile_of_one_strip_leaves_room_for_every_term(activation):
    spec = spec_for(4096, 4096, 512, terms=("c", "bias", "scale_a", "scale_b"), activation=activation)
    fixed = {"tile_m": 128, "persistent": True, "swap": False, "stream_k": 0}
    assert widest_faults(spec, fixed) == {}


def test_block_scales_that_span_over_32_bits_are_refused():
    spec = Case("", 1024, 128, 256, "e4m3", block_scaled=True).problem().spec
    far = replace(spec, scale_a=Operand(DType.fp32, Layout((1024, 2), (1 << 22, 1))))
    with pytest.raises(Unsupported, match=r"the span of scale_. is 4,290,772,992"):
        faults([(far, {})])


@pytest.mark.parametrize("count", [10, pytest.param(60, marks=pytest.mark.slow)])
def test_scratch_memory_is_at_most_a_padded_copy_of_the_inputs_and_64_mib(count):
    backend, device = Sm90(), H100()
    for spec, _ in random_jobs(count, seed=0):
        copies = sum((size + 128) * (spec.k + 128) * spec.a.dtype.itemsize for size in (spec.m, spec.n))
        for config in backend.configs(spec, device, {}):
            assert backend.build(spec, config, device).scratch_bytes <= copies + (64 << 20)


@pytest.mark.parametrize(
    ("backend", "card", "count"),
    [(Sm90, 90, 24), (Sm90, 90, 400), (Sm100, 100, 100), (Sm80, 89, 100), (Sm80, 90, 100)],
)
@pytest.mark.slow
def test_the_choices_for_random_products_and_epilogues_assemble_cleanly(backend, card, count):
    jobs = random_jobs(count, seed=count + card - 90, dtypes=("fp32", "fp32", "fp64") * (backend is Sm80))
    assert faults(jobs, backend, card) == {}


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4", {}),
        ("mxfp4", {"activation": "swiglu"}),
        ("nvfp4", {"bias": True}),
        ("fp8:1x32", {"activation": "swiglu", "n": 264}),
        ("int4:fp16:1x32:zero_points", {"experts": 8}),
    ],
)
@pytest.mark.parametrize(("backend", "card"), [(Sm90, 90), (Sm80, 80)])
def test_every_choice_for_packed_weights_assembles_cleanly(backend, card, format, options):
    case = replace(Case("", 256, 256, 8192, dtype=f"bf16,{format}"), **options)
    spec = case.problem().in_order_of(backend(), Other(card)).spec
    legal = []
    for fields in backend().choices(spec, Other(card)):
        with contextlib.suppress(Unsupported):
            legal.append((spec, vars(backend().configs(spec, Other(card), fields)[0])))
    assert len(legal) >= 8  # a gate or experts leave only so many tilings
    assert faults(legal, backend, card) == {}
