"""Each scalar instruction against exact arithmetic in Python, on the emulator and on a card."""

import math
import operator
from fractions import Fraction
from functools import reduce

import ml_dtypes
import numpy as np
import pytest

THREADS = 256
FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
ROUND = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def size_of(kind):
    return np.dtype(FLOATS[kind]).itemsize if kind in FLOATS else int(kind[1:]) // 8


def samples(kind, rng):
    """Values of a type, its corner cases among them. "n70" is the counts below 70; "d32" is never 0."""
    if kind.endswith("x2"):
        halves = np.stack([samples(kind[:-2], rng) for _ in range(2)], axis=1)
        return halves.view(f"u{2 * halves.itemsize}").ravel()
    if kind == "few":  # Every tie between two values of e2m1.
        return np.where(
            rng.random(THREADS) < 0.6, rng.integers(-56, 57, THREADS) / 8, samples("f32", rng)
        ).astype(np.float32)
    if kind[0] == "n":
        return rng.integers(0, int(kind[1:]), THREADS).astype(np.uint32)
    if kind in FLOATS:
        info = ml_dtypes.finfo(FLOATS[kind])
        values = rng.standard_normal(THREADS) * 2.0 ** rng.integers(-6, 12, THREADS)
        values[:96] = rng.integers(-4096, 4096, 96) / 8  # many ties
        corners = [0.0, -0.0, 1, -1, 0.5, 2.5, np.inf, -np.inf, np.nan, 7e4, -3e9, 1e19]
        if kind != "f64":
            corners += [
                float(info.max),
                -float(info.max),
                float(info.tiny),
                3 * float(info.smallest_subnormal),
            ]
        values[96:160] = rng.choice(corners, 64)
        with np.errstate(over="ignore", invalid="ignore"):
            return rng.permutation(values).astype(FLOATS[kind])
    bits = int(kind[1:])
    values = rng.integers(0, 2**64, THREADS, np.uint64) >> rng.integers(0, 64, THREADS, np.uint64)
    values[:64] = rng.choice(np.array([0, 1, 2**64 - 1, 2 ** (bits - 1), 2 ** (bits - 1) - 1], np.uint64), 64)
    values = rng.permutation(values).astype(f"{'u' if kind[0] == 'u' else 'i'}{bits // 8}")
    return np.where((values == 0) | (values == -1), -7, values) if kind[0] == "d" else values


def rounded(kind, value, mode="rn", *, finite=False):
    """The nearest number of a format to an exact value, by the book."""
    info = ml_dtypes.finfo(FLOATS[kind])
    largest = float(info.max)
    if not isinstance(value, Fraction):
        if math.isinf(value) and finite:
            return math.copysign(largest, value)
        if not math.isfinite(value) or value == 0:
            return value
        value = Fraction(value)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = abs(ROUND[mode](value / step) * step)
    if result > largest:
        stops = finite or mode in ("rz", "rm" if value > 0 else "rp")
        result = largest if stops else math.inf
    return float(result) if value > 0 else -float(result)


def exactly(kind, function, mode="rn"):
    def reference(*values):
        with np.errstate(all="ignore"):
            rough = float(function(*map(np.float64, values)))
        if not all(map(math.isfinite, (*values, rough))):
            return rough
        if exact := function(*map(Fraction, values)):
            return rounded(kind, exact, mode)
        return rough

    return reference


def bits_of(kind, value):
    return int(np.array(value, FLOATS[kind]).view(f"u{size_of(kind)}"))


def pair(kind, *, finite=False):
    def half(value):
        return (
            (1 << 8 * size_of(kind) - 1) - 1
            if math.isnan(value)
            else bits_of(kind, rounded(kind, value, finite=finite))
        )

    return lambda high, low: half(high) << 8 * size_of(kind) | half(low)


def to_integer(mode, low, high, nan=0):
    return lambda a: nan if math.isnan(a) else max(low, min(high, a if math.isinf(a) else ROUND[mode](a)))


def field(value, position, length, *, signed):
    taken = value >> position & (1 << length) - 1
    return taken - (taken >> length - 1 << length) if signed and length else taken


def permute(a, b, selector):
    source = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selector >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(
        bytes((source[n & 7] >> 7) * 255 if n & 8 else source[n] for n in nibbles), "little"
    )


def extreme(choose):
    return lambda a, b: (
        b if math.isnan(a) else a if math.isnan(b) else choose(a, b, key=lambda x: (x, math.copysign(1, x)))
    )


def largest_magnitude(a, b):
    """With the sign of a product."""
    return math.copysign(extreme(max)(abs(a), abs(b)), math.copysign(1, a) * math.copysign(1, b))


def value_of(kind, bits):
    if kind == "ue8m0":
        return math.nan if bits == 255 else 2.0 ** (bits - 127)
    return float(np.array(bits, f"u{size_of(kind)}").view(FLOATS[kind]))


def on_halves(source, function, pack):
    """For an instruction on pairs of `source`. `pack` makes the bits of the high and the low result."""
    width = {"e2m1": 4, "ue8m0": 8}.get(source) or 8 * size_of(source)
    return lambda *pairs: pack(
        *(
            function(*(value_of(source, bits >> shift & 2**width - 1) for bits in pairs))
            for shift in (width, 0)
        )
    )


def packed(kind, function):
    return on_halves(kind, function, pair(kind))


def e2m1_pair(*values):
    high, low = (bits_of("e2m1", 6 if math.isnan(x) else rounded("e2m1", x, finite=True)) for x in values)
    return high << 4 | low


def ue8m0_pair(*, up, finite):
    def half(value):
        if math.isnan(value):
            return 255
        fraction, exponent = math.frexp(min(max(abs(value), 2.0**-127), 2.0**128))
        return min(exponent + 126 + (up and fraction > 0.5), 255 - finite)

    return lambda high, low: half(high) << 8 | half(low)


def fma(a, b, c):
    return a * b + c


def fma_rounding_down(a, b, c):
    """The mirror image of rounding up, even in the sign of a zero."""
    return -exactly("f32", fma, "rp")(-a, b, -c)


# Instruction: the type of its result, those of its operands, and what it computes.
CASES = {
    "add.s32 r, ra, rb": ("s32", "s32 s32", operator.add),
    "sub.s64 l, la, lb": ("s64", "s64 s64", operator.sub),
    "mul.lo.s16 h, ha, hb": ("s16", "s16 s16", operator.mul),
    "mul.hi.s32 r, ra, rb": ("s32", "s32 s32", lambda a, b: a * b >> 32),
    "mul.hi.u32 r, ra, rb": ("u32", "u32 u32", lambda a, b: a * b >> 32),
    "mul.hi.u64 l, la, lb": ("u64", "u64 u64", lambda a, b: a * b >> 64),
    "mul.hi.s64 l, la, lb": ("s64", "s64 s64", lambda a, b: a * b >> 64),
    "mul.wide.u16 r, ha, hb": ("u32", "u16 u16", operator.mul),
    "mad.wide.s32 l, ra, rb, lc": ("s64", "s32 s32 s64", fma),
    "div.s32 r, ra, rb": ("s32", "s32 d32", lambda a, b: math.trunc(Fraction(a, b))),
    "div.u64 l, la, lb": ("u64", "u64 d64", lambda a, b: a // (b % 2**64)),
    "rem.s64 l, la, lb": ("s64", "s64 d64", lambda a, b: a - b * math.trunc(Fraction(a, b))),
    "min.s32 r, ra, rb": ("s32", "s32 s32", min),
    "min.relu.s32 r, ra, rb": ("s32", "s32 s32", lambda a, b: max(0, min(a, b))),
    "max.u32 r, ra, rb": ("u32", "u32 u32", max),
    "abs.s32 r, ra": ("s32", "s32", abs),
    "neg.s64 l, la": ("s64", "s64", operator.neg),
    "not.b16 h, ha": ("u16", "u16", operator.invert),
    "lop3.b32 r, ra, rb, rc, 0x6A": ("u32", "u32 u32 u32", lambda a, b, c: a & b ^ c),
    "shl.b32 r, ra, rb": ("u32", "u32 n70", operator.lshift),
    "shl.b64 l, la, rb": ("u64", "u64 n70", operator.lshift),
    "shr.u32 r, ra, rb": ("u32", "u32 n70", operator.rshift),
    "shr.s32 r, ra, rb": ("s32", "s32 n70", operator.rshift),
    "shr.s16 h, ha, rb": ("s16", "s16 n70", operator.rshift),
    "shf.l.wrap.b32 r, ra, rb, rc": ("u32", "u32 u32 n70", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    "shf.r.clamp.b32 r, ra, rb, rc": ("u32", "u32 u32 n70", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    "prmt.b32 r, ra, rb, rc": ("u32", "u32 u32 n65536", permute),
    "bfe.u32 r, ra, rb, rc": ("u32", "u32 n40 n40", lambda *x: field(*x, signed=False)),
    "bfe.s32 r, ra, rb, rc": ("s32", "s32 n40 n40", lambda *x: field(*x, signed=True)),
    "bfi.b32 r, ra, rb, rc, 9": ("u32", "u32 u32 n40", lambda a, b, c: b & ~(511 << c) | (a & 511) << c),
    "popc.b64 r, la": ("u32", "u64", int.bit_count),
    "clz.b32 r, ra": ("u32", "u32", lambda a: 32 - a.bit_length()),
    "bfind.u32 r, ra": ("u32", "u32", lambda a: a.bit_length() - 1),
    "brev.b32 r, ra": ("u32", "u32", lambda a: sum((a >> i & 1) << 31 - i for i in range(32))),
    "mov.b32 r, {ha, hb}": ("u32", "u16 u16", lambda a, b: b << 16 | a),
    "mov.b64 {_, r}, la": ("u32", "u64", lambda a: a >> 32),
    "setp.lt.s32 p, ra, rb": ("u32", "s32 s32", operator.lt),
    "setp.hs.u64 p, la, lb": ("u32", "u64 u64", operator.ge),
    "setp.ne.f32 p, ra, rb": ("u32", "f32 f32", lambda a, b: a < b or a > b),
    "setp.geu.f32 p, ra, rb": ("u32", "f32 f32", lambda a, b: not a < b),
    "setp.lt.s32 p, ra, 0; setp.gt.or.s32 p, rb, 9, !p": ("u32", "s32 s32", lambda a, b: b > 9 or a >= 0),
    "set.le.u32.f32 r, ra, rb": ("u32", "f32 f32", lambda a, b: -(a <= b)),
    "testp.finite.f32 p, ra": ("u32", "f32", math.isfinite),
    "cvt.s64.s32 l, ra": ("s64", "s32", int),
    "cvt.s32.s8 r, ra": ("s32", "s8", int),
    "cvt.sat.u16.s32 h, ra": ("u16", "s32", lambda a: max(0, min(a, 65535))),
    "cvt.rzi.s32.f32 r, ra": ("s32", "f32", to_integer("rz", -(2**31), 2**31 - 1)),
    "cvt.rni.u32.f32 r, ra": ("u32", "f32", to_integer("rn", 0, 2**32 - 1)),
    "cvt.rmi.s64.f64 l, la": ("s64", "f64", to_integer("rm", -(2**63), 2**63 - 1, nan=2**63)),
    "cvt.rn.f32.s32 r, ra": ("f32", "s32", lambda a: a and rounded("f32", Fraction(a))),
    "cvt.rz.f32.u64 r, la": ("f32", "u64", lambda a: a and rounded("f32", Fraction(a), "rz")),
    "cvt.rp.f32.f64 r, la": ("f32", "f64", lambda a: rounded("f32", a, "rp")),
    "cvt.rn.f16.f32 h, ra": ("f16", "f32", lambda a: rounded("f16", a)),
    "cvt.rz.bf16.f32 h, ra": ("bf16", "f32", lambda a: rounded("bf16", a, "rz")),
    "cvt.f32.f16 r, ha": ("f32", "f16", float),
    "cvt.f32.bf16 r, ha": ("f32", "bf16", float),
    "cvt.sat.f32.f32 r, ra": ("f32", "f32", lambda a: min(a, 1.0) if a > 0 else 0.0),
    "cvt.rn.f16x2.f32 r, ra, rb": ("u32", "f32 f32", pair("f16")),
    "cvt.rn.bf16x2.f32 r, ra, rb": ("u32", "f32 f32", pair("bf16")),
    "cvt.rn.satfinite.e4m3x2.f32 h, ra, rb": ("u16", "f32 f32", pair("e4m3", finite=True)),
    "cvt.rn.satfinite.e5m2x2.f32 h, ra, rb": ("u16", "f32 f32", pair("e5m2", finite=True)),
    "add.rn.f32 r, ra, rb": ("f32", "f32 f32", exactly("f32", operator.add)),
    "sub.rz.f32 r, ra, rb": ("f32", "f32 f32", exactly("f32", operator.sub, "rz")),
    "mul.rp.f32 r, ra, rb": ("f32", "f32 f32", exactly("f32", operator.mul, "rp")),
    "div.rn.f32 r, ra, rb": ("f32", "f32 f32", exactly("f32", operator.truediv)),
    "fma.rn.f32 r, ra, rb, rc": ("f32", "f32 f32 f32", exactly("f32", fma)),
    "fma.rm.f32 r, ra, rb, rc": ("f32", "f32 f32 f32", fma_rounding_down),
    "fma.rn.f64 l, la, lb, lc": ("f64", "f64 f64 f64", exactly("f64", fma)),
    "add.rn.f16 h, ha, hb": ("f16", "f16 f16", exactly("f16", operator.add)),
    "fma.rn.bf16 h, ha, hb, hc": ("bf16", "bf16 bf16 bf16", exactly("bf16", fma)),
    "min.f32 r, ra, rb": ("f32", "f32 f32", extreme(min)),
    "max.f32 r, ra, rb": ("f32", "f32 f32", extreme(max)),
    "neg.f32 r, ra": ("f32", "f32", operator.neg),
    "copysign.f32 r, ra, rb": ("f32", "f32 f32", lambda a, b: math.copysign(b, a)),
    "max.xorsign.abs.f32 r, ra, rb": ("f32", "f32 f32", largest_magnitude),
    "max.xorsign.abs.bf16x2 r, ra, rb": ("u32", "bf16x2 bf16x2", packed("bf16", largest_magnitude)),
    "sub.rn.f16x2 r, ra, rb": ("u32", "f16x2 f16x2", packed("f16", exactly("f16", operator.sub))),
    "mul.rn.bf16x2 r, ra, rb": ("u32", "bf16x2 bf16x2", packed("bf16", exactly("bf16", operator.mul))),
    "fma.rn.bf16x2 r, ra, rb, rc": ("u32", "bf16x2 bf16x2 bf16x2", packed("bf16", exactly("bf16", fma))),
    "cvt.rn.f16x2.e4m3x2 r, ha": ("u32", "u16", on_halves("e4m3", float, pair("f16"))),
    "cvt.rn.satfinite.e4m3x2.f16x2 h, ra": (
        "u16",
        "f16x2",
        on_halves("f16", float, pair("e4m3", finite=True)),
    ),
}
#: Those that only sm_100 and later cards have.
BLACKWELL = {
    "cvt.rn.satfinite.e2m1x2.f32 q0, ra, rb; cvt.u16.u8 h, q0": ("u16", "few few", e2m1_pair),
    "mov.b32 {q1, q2, q3, q0}, ra; cvt.rn.f16x2.e2m1x2 r, q1": (
        "u32",
        "u32",
        on_halves("e2m1", float, pair("f16")),
    ),
    "cvt.rp.satfinite.ue8m0x2.f32 h, ra, rb": ("u16", "f32 f32", ue8m0_pair(up=True, finite=True)),
    "cvt.rp.ue8m0x2.f32 h, ra, rb": ("u16", "f32 f32", ue8m0_pair(up=True, finite=False)),
    "cvt.rz.ue8m0x2.bf16x2 h, ra": (
        "u16",
        "bf16x2",
        on_halves("bf16", float, ue8m0_pair(up=False, finite=False)),
    ),
    "cvt.rn.bf16x2.ue8m0x2 r, ha": ("u32", "u16", on_halves("ue8m0", float, pair("bf16"))),
    "fma.rn.f32x2 l, la, lb, lc": ("u64", "f32x2 f32x2 f32x2", packed("f32", exactly("f32", fma))),
    "max.abs.f32 r, ra, rb, rc": ("f32", "f32 f32 f32", lambda *x: reduce(extreme(max), map(abs, x))),
}
WARP_EXTREMES = {
    "redux.sync.max.abs.f32 r, ra, -1": ("f32", "f32", lambda rows: np.nanmax(np.abs(rows), axis=1)),
    "redux.sync.min.NaN.f32 r, ra, -1": ("f32", "f32", lambda rows: np.min(rows, axis=1)),
}
APPROXIMATE = {
    "ex2.approx.ftz.f32 r, ra": ("f32", "f32", np.exp2),
    "rcp.approx.ftz.f32 r, ra": ("f32", "f32", np.reciprocal),
    "tanh.approx.f32 r, ra": ("f32", "f32", np.tanh),
}


def run_all(probe, cases):
    """One kernel runs every case."""
    rng = np.random.default_rng(0)
    inputs = [[samples(kind, rng) for kind in operands.split()] for _, operands, _ in cases.values()]
    operands, results = (
        np.zeros((len(cases), THREADS, 3), np.uint64),
        np.zeros((len(cases), THREADS), np.uint64),
    )
    for row, values in zip(operands, inputs, strict=True):
        for column, value in enumerate(values):
            row[:, column] = value.view(f"u{value.itemsize}")
    macros = {"CASES": " ".join(f'CASE("{instruction}")' for instruction in cases)}
    probe("scalar.run", operands, results, macros=macros, block=(THREADS,))
    return dict(zip(cases, zip(inputs, results, strict=True), strict=True))


@pytest.fixture(scope="module")
def outcomes(probe):
    return run_all(probe, CASES | APPROXIMATE)


@pytest.fixture(scope="module")
def blackwell_outcomes(blackwell):
    return run_all(blackwell, BLACKWELL | WARP_EXTREMES)


def mistakes(case, inputs, results):
    kind, _, reference = case
    wrong = []
    for *operands, result in zip(*(values.tolist() for values in (*inputs, results)), strict=True):
        expected = reference(*operands)
        if kind not in FLOATS:
            right = result == int(expected) % (1 << 8 * size_of(kind))
        elif math.isnan(expected):  # Which NaN is not promised.
            right = np.isnan(np.array(result, f"u{size_of(kind)}").view(FLOATS[kind]))
        else:
            right = result == bits_of(kind, expected)
        if not right:
            wrong.append((operands, expected, hex(result)))
    return wrong[:5]


@pytest.mark.parametrize("instruction", CASES)
def test_an_instruction_gives_the_exact_result(outcomes, instruction):
    assert mistakes(CASES[instruction], *outcomes[instruction]) == []


@pytest.mark.parametrize("instruction", BLACKWELL)
def test_a_blackwell_instruction_gives_the_exact_result(blackwell_outcomes, instruction):
    assert mistakes(BLACKWELL[instruction], *blackwell_outcomes[instruction]) == []


@pytest.mark.parametrize("instruction", WARP_EXTREMES)
def test_every_lane_gets_the_extreme_of_its_warp(blackwell_outcomes, instruction):
    (values,), results = blackwell_outcomes[instruction]
    expected = WARP_EXTREMES[instruction][2](values.reshape(-1, 32)).repeat(32)
    np.testing.assert_array_equal(results.astype(np.uint32).view(np.float32), expected)


@pytest.mark.parametrize("instruction", APPROXIMATE)
def test_an_approximate_instruction_is_close(outcomes, instruction):
    (values,), results = outcomes[instruction]
    normal = ~(np.abs(values) < 2.0**-126)
    with np.errstate(all="ignore"):
        expected = APPROXIMATE[instruction][2](values[normal])
    np.testing.assert_allclose(results.astype(np.uint32).view(np.float32)[normal], expected, 2**-10, 2**-125)


def test_a_conversion_to_fp32_flushes_a_subnormal_result_only_if_asked(emulate):
    operands, results = np.zeros((2, THREADS, 3), np.uint64), np.zeros((2, THREADS), np.uint64)
    operands[:, :2, 0] = np.array([-(2.0**-130), 2.0**-126]).view(np.uint64)
    macros = {"CASES": 'CASE("cvt.rn.ftz.f32.f64 r, la") CASE("cvt.rn.f32.f64 r, la")'}
    emulate("scalar.run", operands, results, macros=macros, block=(THREADS,))
    assert results[:, :2].tolist() == [[0x80000000, 0x00800000], [0x80080000, 0x00800000]]
