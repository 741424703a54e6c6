"""The sm90 kernels on the emulator: every variant, against a card, and with their waits taken out."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import gemm
import gemm_nvidia_common
import gemm_nvidia_sm90
from gemm_emulator import Hazard
from gemm_emulator.ptx import Instruction, parse
from gemm_nvidia_common.emulated import EmulatedDevice
from gemm_nvidia_sm90.variants import VARIANTS


def recipe_of(variant):
    return (
        variant.dtype,
        variant.out_dtype,
        variant.precision,
        variant.layout,
        variant.aligned,
        str(variant.config),
    )


# Several variants share a recipe. The first of them names it.
RECIPES = {
    variant.name: variant
    for variant in VARIANTS
    if variant is next(other for other in VARIANTS if recipe_of(other) == recipe_of(variant))
}


def problem(variant, *, columns=1, k=None):
    """Small integers, in a shape that ends just past the variant's every edge."""
    ragged = 0 if variant.aligned else 1
    m, n = max(variant.m_edges) + 16 + ragged, columns * max(variant.n_edges) + 16 + ragged
    k = (k or max(variant.k_edges) + 48) + ragged
    rng = np.random.default_rng(0)
    return [
        rng.integers(-2, 3, shape).astype(variant.dtype.numpy, order="C" if order == "r" else "F")
        for shape, order in zip([(m, k), (k, n)], variant.layout, strict=True)
    ]


def plan(variant, a, b, device, backend="sm90"):
    options = {"precision": variant.precision, "out_dtype": variant.out_dtype, "config": variant.config}
    return gemm.plan(a, b, backend=backend, device=device, **options)


def is_exact(d, a, b):
    return d.tobytes() == (a.astype(float) @ b.astype(float) + 0).astype(d.dtype).tobytes()


@pytest.mark.parametrize("name", RECIPES)
def test_every_variant_is_exact_and_free_of_hazards_under_several_schedules(name, monkeypatch):
    a, b = problem(RECIPES[name], columns=2)
    multiply = plan(RECIPES[name], a, b, "emulator")
    for seed in range(2):
        monkeypatch.setenv("GEMM_EMULATOR_SEED", str(seed))
        assert is_exact(multiply(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_card_and_the_emulator_give_the_same_bits(name):
    variant = RECIPES[name]
    a, b = problem(variant)
    results = [plan(variant, a, b, device)(a, b) for device in ("emulator", "cuda:0")]
    assert is_exact(results[0], a, b)
    assert results[0].tobytes() == results[1].tobytes()


# ---- Mutation

SYNCHRONISES = re.compile(r"bar\.|barrier\.|membar|mbarrier\.arrive|.*(fence|wait|commit_group)")
SOURCES = {
    path.name: path
    for package in (gemm_nvidia_common, gemm_nvidia_sm90)
    for path in Path(package.__file__).parent.glob("kernels/**/*.cu*")
}

# The start of an opcode, text from a line that it is inlined into, and why its removal does no harm here.
HARMLESS = [
    ("griddepcontrol.wait", "", "it orders one launch after another, and emulated launches never overlap"),
    ("bar.warp.sync", "", "it only brings the producer's lanes together, which share no data"),
    ("bar.", "turn_barrier", "it staggers the consumers for speed, and guards no data"),
    (
        "barrier.cluster.wait",
        "split_sum.watch",
        "the producer's warps only have to arrive, and read nothing after",
    ),
    ("mbarrier.try_wait", "split_sum.watch", "it only puts a time limit on the consumers' wait"),
]
# Other variants need these.
REDUNDANT_WITH_MULTICAST = [
    ("bar.sync", "__syncthreads", "the cluster's barrier follows, and orders the same"),
    (
        "barrier.cluster.wait",
        "cluster_wait",
        "a consumer reaches no peer before its producer, which waits, has loaded",
    ),
]
LAST_SLICES = ("cp.async.bulk", "flush();\n  output.close();", "the stores that follow a block's last tile")


@dataclass(frozen=True)
class Mutant:
    """One of a product's kernels, without one instruction."""

    multiply: object
    ptx: str
    instruction: Instruction

    @property
    def calls(self):
        """The files and lines that the instruction is inlined into, beyond its wrapper."""
        frames = [frame.split(":") for frame in self.instruction.source.split(" < ")]
        return [
            (SOURCES[file], int(line))
            for file, line in frames
            if file in SOURCES and SOURCES[file].parent.name != "ptx"
        ]

    def is_excused(self, excuses):
        lines = "\n".join(
            path.read_text(encoding="utf-8").splitlines()[line - 1] for path, line in self.calls
        )
        return any(self.instruction.opcode.startswith(start) and text in lines for start, text, _ in excuses)

    def is_reported(self, stand_in=None):
        """Without a hazard the result must be exact, so a wrong one fails the test."""
        opcode, operands, *_ = self.instruction
        lines, at = self.ptx.split("\n"), self.instruction.line - 1
        stand_in = stand_in or (f"mov.pred {operands[0]}, 1;" if "try_wait" in opcode else "nanosleep.u32 0;")
        lines[at], count = re.subn(rf"{re.escape(opcode)}[^;]*;", stand_in, lines[at])
        assert count == 1
        try:
            self.multiply(lambda ptx: "\n".join(lines) if ptx == self.ptx else ptx)
        except gemm.DeviceError as error:
            if isinstance(error.__cause__, Hazard):
                return True
            raise
        return False


def mutants(variant, k=None):
    """On as few SMs as will hold a cluster, so that a persistent block takes several tiles.

    A last wave needs more.
    """
    kernels, rewrites = {}, []

    class Rewriting(EmulatedDevice):
        def execute(self, launch, ptx, operands):
            kernels[launch.program.entry] = ptx
            return super().execute(launch, rewrites[-1](ptx), operands)

    blocks = math.prod(variant.config[field] for field in ("cluster_m", "cluster_n", "split"))
    device = Rewriting((9, 0), blocks * (3 if variant.config["stream_k"] else 1))

    class OnThatDevice(gemm_nvidia_sm90.Sm90):
        def open(self, name):
            return device

    a, b = problem(variant, k=k)
    product = plan(variant, a, b, "emulator", OnThatDevice())

    def multiply(rewrite):
        rewrites.append(rewrite)
        assert is_exact(product(a, b), a, b)

    multiply(str)
    return [
        Mutant(multiply, ptx, instruction)
        for entry, ptx in kernels.items()
        for instruction in parse(ptx, entry).instructions
        if SYNCHRONISES.match(instruction.opcode)
    ]


def check_reported(groups, excuses):
    """Some mutant of each group must be reported. One that is excused must leave the result exact."""
    reported, missed = 0, []
    for group in groups:
        if group[0].is_excused(excuses):
            group[0].is_reported()
        elif any(mutant.is_reported() for mutant in group):
            reported += 1
        else:
            missed.append(str(group[0].instruction))
    assert not missed, "\n".join(["neither reported nor listed as harmless:", *missed])
    assert reported > 20


# With one step of K, a tile ends before the slices held from the last one have all been written.
SHORT_K = 16
MAIN = VARIANTS[0]


def test_removing_any_wait_barrier_or_fence_of_the_source_is_reported_in_some_variant():
    copies = defaultdict(list)
    for variant, k in [*((variant, None) for variant in RECIPES.values()), (MAIN, SHORT_K)]:
        for mutant in mutants(variant, k):
            copies[(mutant.instruction.opcode, *mutant.calls[:2])].append(mutant)
    # Small kernels are the quickest to decode and run.
    check_reported([sorted(group, key=lambda mutant: len(mutant.ptx)) for group in copies.values()], HARMLESS)


@pytest.mark.slow
def test_removing_any_single_instruction_from_the_main_variant_is_reported():
    """The compiler makes several copies of some statements. Those that never run are left out,
    such as the retries of a try_wait, which here sleeps until it succeeds."""
    copies = defaultdict(list)
    for mutant in (*mutants(MAIN), *mutants(MAIN, SHORT_K)):
        if mutant.is_reported("trap;"):
            copies[mutant.instruction.line].append(mutant)
    # A block's last two slices free no buffer that is used again. So the commit of the first can be left to
    # that of the second, and the second need not wait for the first.
    last = [group for group in copies.values() if group[0].is_excused([LAST_SLICES])]
    commit, wait = (
        [group for group in last if name in group[0].instruction.opcode] for name in ("commit", "wait_group")
    )
    for group in (commit[-2], wait[-1]):
        assert not copies.pop(group[0].instruction.line)[0].is_reported()
    check_reported(copies.values(), HARMLESS + REDUNDANT_WITH_MULTICAST)
