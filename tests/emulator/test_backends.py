"""The NVIDIA kernels on the emulator: every variant, against a card, and with their waits taken out."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest

import gemm
import gemm_kit
import gemm_nvidia_common
import gemm_nvidia_sm80
import gemm_nvidia_sm90
import gemm_nvidia_sm100
from gemm.runtime.registry import find_backend
from gemm.verification.example import examples
from gemm_emulator import Hazard
from gemm_emulator.ptx import Instruction, parse
from gemm_nvidia_common.emulated import EmulatedDevice

PACKAGES = {"sm80": gemm_nvidia_sm80, "sm90": gemm_nvidia_sm90, "sm100": gemm_nvidia_sm100}


def examples_of(name):
    """Column-major scales are copied by a loop of their own, which the kernel chooses as it runs."""
    backend = find_backend(name)
    found = examples(backend, backend.open("emulator"))
    return found + [replace(each, scale_order="c") for each in found if "block-scales" in each.variants]


def every_example(*backends):
    return [
        pytest.param(name, example, id=f"{name}-{example.recipe.name}" + "-c" * (example.scale_order == "c"))
        for name in backends
        for example in examples_of(name)
    ]


def resized(example, *, columns=1, k=None):
    """With more tiles across, or another K."""
    (m, n, own_k), variant = example.shape, example.recipe
    # Stream-K cuts the last tiles up, and every warp of a consumer should have sums in them.
    m += 64 if variant.config.get("stream_k") else 0
    return replace(example, shape=(m, n + (columns - 1) * max(variant.n_edges), k or own_k))


def watched(example, sm_count, execute):
    """The example on a device of its own, whose launches go through `execute(run, entry, ptx)`."""

    class Watched(EmulatedDevice):
        def execute(self, launch, ptx, operands):
            run = super().execute
            return execute(lambda text: run(launch, text, operands), launch.program.entry, ptx)

    device = Watched(example.backend.open("emulator").card.capability, sm_count)

    class OnThatDevice(type(example.backend)):
        def open(self, name):
            return device

    return replace(example, backend=OnThatDevice())


def cluster_size(variant):
    return math.prod(variant.config.get(field, 1) for field in ("cluster_m", "cluster_n", "split"))


@pytest.mark.parametrize(("backend", "example"), every_example(*PACKAGES))
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow_unless(
    lambda seed, example: (
        seed == 0 and bool(example.recipe.packed_a or example.recipe.packed_b in ("", "int4"))
    )
)
def test_every_variant_is_exact_and_free_of_hazards_and_bank_conflicts(backend, example, seed, monkeypatch):
    launches, variant = {}, example.recipe
    sm_count = cluster_size(variant) * (4 if variant.config.get("stream_k") else 2)
    example = watched(
        resized(example, columns=2), sm_count, lambda run, entry, ptx: launches.update({entry: run(ptx)})
    )
    monkeypatch.setenv("GEMM_EMULATOR_SEED", str(seed))
    plan = example.plan("emulator")
    assert example.verify(example.run(plan))
    statistics = launches[plan.kernel]
    assert (statistics.cancelled_clusters > 0) == (backend == "sm100" and variant.config["split"] == 1)
    # sm90's narrowest slices, and sm80's staging, have conflicts outside their main loops. So have
    # its thin and tiny kernels, whose pitches depend on the sizes, and which wait for global memory.
    allowed = {"sm90": ("slices.cuh", "split_sum.cuh"), "sm80": ("output.cuh", "thin.cu", "tiny.cu")}
    assert [
        place for place in statistics.bank_conflicts if not any(map(place.count, allowed.get(backend, ())))
    ] == []


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "example"), every_example("sm80", "sm90"))
def test_a_card_and_the_emulator_give_the_same_bits(backend, example):
    example = resized(example)
    results = [example.run(example.plan(device)) for device in ("emulator", "cuda:0")]
    assert example.verify(results[0])
    assert results[0].tobytes() == results[1].tobytes()


# ---- Mutation

SYNCHRONISES = re.compile(r"bar\.|barrier\.|membar|mbarrier\.arrive|.*(fence|wait|commit)")


def sources(backend):
    folders = (Path(package.__file__).parent for package in (gemm_kit, gemm_nvidia_common, PACKAGES[backend]))
    return {path.name: path for folder in folders for path in folder.glob("kernels/**/*.cu*")}


# The start of an opcode, text from a line that it is inlined into, and why its removal does no harm here.
HARMLESS = {
    "sm80": [("bar.warp.sync", "find_job", "it only brings a warp's lanes together, which share no data")]
}
HARMLESS["sm100"] = [
    ("bar.warp.sync", "", "the emulator orders a proxy fence for the whole warp"),
    ("bar.sync", "allocate only once", "the next meeting also comes before any use of a barrier"),
    (
        "bar.sync",
        "their last sums",
        "the cluster's barrier follows, and a lone block's multiplier has drained",
    ),
    (
        "mbarrier.try_wait",
        "accumulators.drain",
        "the emulator takes the last meeting to deliver all arrivals",
    ),
    ("mbarrier.try_wait", "jobs have been read", "the same"),
    ("mbarrier.try_wait", "started().wait", "it only keeps a cluster from taking jobs early"),
    ("fence.proxy.async", "while (next", "the other roles' fences pass the scheduler's own read on"),
    (
        "tcgen05.wait::ld",
        "slice_groups, false",
        "registers wait for their loads, and the last slice's wait covers all",
    ),
    ("tcgen05.fence::after", "before the freeing", "freeing is synchronous, and the fence is a precaution"),
]
HARMLESS["sm90"] = [
    ("griddepcontrol.wait", "consume<", "a consumer also hears of the producer's wait, through a barrier"),
    ("griddepcontrol.wait", "consume_split(", "the same"),
    ("griddepcontrol.wait", "GatherWarp(", "it also hears of the wait of the warp that writes the table"),
    ("bar.warp.sync", "", "it only brings a warp's lanes together, which share no data"),
    (
        "bar.red",
        "arrivals(found)",
        "it decides only for pieces that finish together, which have a test below",
    ),
    ("bar.", "turn_barrier", "it staggers the consumers for speed, and guards no data"),
    (
        "barrier.cluster.wait",
        "split_sum.watch",
        "the producer's warps only have to arrive, and read nothing after",
    ),
    ("mbarrier.try_wait", "split_sum.watch", "it only puts a time limit on the consumers' wait"),
    (
        "cp.async.commit_group",
        "ptx::commit_copies();",
        "a scale warp only outlives copies that the consumers wait for",
    ),
    ("cp.async.wait_group", "ptx::wait_for_copies<0>();", "the same"),
]
IDLE_WARPS = ("barrier.cluster.wait", "has no scales to copy", "with no block scales, these warps only exit")
LAST_SLICES = ("cp.async.bulk", "flush();\n  output.close();", "the stores that follow a block's last tile")


@dataclass(frozen=True)
class Mutant:
    """One of a product's kernels, without one instruction."""

    sources: dict
    multiply: object
    ptx: str
    instruction: Instruction

    @property
    def calls(self):
        """The files and lines that the instruction is inlined into, beyond its wrapper."""
        frames = [frame.split(":") for frame in self.instruction.source.split(" < ")]
        return [
            (self.sources[file], int(line))
            for file, line in frames
            if file in self.sources and self.sources[file].parent.name != "ptx"
        ]

    def is_excused(self, excuses):
        lines = "\n".join(
            path.read_text(encoding="utf-8").splitlines()[line - 1] for path, line in self.calls
        )
        return any(self.instruction.opcode.startswith(start) and text in lines for start, text, _ in excuses)

    def is_reported(self, stand_in=None):
        """Without a hazard the result must be exact, so a wrong one fails the test. Only a vote carries
        data, and its loss may show in the result alone."""
        opcode, operands, *_ = self.instruction
        stand_in = stand_in or (f"mov.pred {operands[0]}, 1;" if "try_wait" in opcode else "nanosleep.u32 0;")
        try:
            exact = self.multiply(self.replaced(stand_in))
        except gemm.DeviceError as error:
            if isinstance(error.__cause__, Hazard):
                return True
            raise
        assert exact or self.is_vote
        return not exact

    @property
    def is_vote(self):
        return self.instruction.opcode.startswith("bar.red")

    def replaced(self, stand_in):
        """The same kernel with a stand-in for the instruction."""
        lines, at = self.ptx.split("\n"), self.instruction.line - 1
        lines[at], count = re.subn(rf"{re.escape(self.instruction.opcode)}[^;]*;", stand_in, lines[at])
        assert count == 1
        return "\n".join(lines)


def mutants(backend, example, k=None):
    """On as few SMs as will hold a cluster, so that it takes several tiles. A last wave needs more."""
    kernels, rewrites, files, variant = {}, [{}], sources(backend), example.recipe

    def execute(run, entry, ptx):
        kernels[entry] = ptx
        return run(rewrites[-1].get(ptx, ptx))

    sm_count = cluster_size(variant) * (3 if variant.config.get("stream_k") else 1)
    example = watched(resized(example, k=k), sm_count, execute)
    plan = example.plan("emulator")
    right = example.run(plan)
    assert example.verify(right)

    def multiply(original, changed):
        rewrites.append({original: changed})
        return example.run(plan).tobytes() == right.tobytes()

    return [
        Mutant(files, partial(multiply, ptx), ptx, instruction)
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
    assert reported > 5


# With one step of K, a tile ends before the slices held from the last one have all been written.
SHORT_K = 16
MAIN = examples_of("sm90")[0]


@pytest.mark.parametrize("backend", PACKAGES)
@pytest.mark.slow
def test_removing_any_wait_barrier_or_fence_of_the_source_is_reported_in_some_variant(backend):
    copies, calls = defaultdict(list), examples_of(backend)
    for example, k in [*((example, None) for example in calls), (calls[0], SHORT_K)]:
        for mutant in mutants(backend, example, k):
            copies[(mutant.instruction.opcode, *mutant.calls[: 3 if backend == "sm100" else 2])].append(
                mutant
            )
    # Small kernels are the quickest to decode and run.
    groups = [sorted(group, key=lambda mutant: len(mutant.ptx)) for group in copies.values()]
    check_reported(groups, HARMLESS[backend])


def test_stream_k_adds_up_pieces_that_finish_together():
    """Emulated clusters run in turn, so the last piece always finds the others there at its first look.
    If that look fails, it must learn that it is last as it counts itself in."""
    example = next(example for example in examples_of("sm90") if "stream-k" in example.variants)
    first_look, counting_in = (mutant for mutant in mutants("sm90", example) if mutant.is_vote)
    together = first_look.replaced(f"mov.pred {first_look.instruction.operands[0]}, 0;")
    assert first_look.multiply(together)
    assert replace(counting_in, ptx=together).is_reported()


@pytest.mark.slow
def test_removing_any_single_instruction_from_the_main_variant_is_reported():
    """The compiler makes several copies of some statements. Those that never run are left out,
    such as the retries of a try_wait, which here sleeps until it succeeds."""
    copies = defaultdict(list)
    for mutant in (*mutants("sm90", MAIN), *mutants("sm90", MAIN, SHORT_K)):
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
    check_reported(copies.values(), [*HARMLESS["sm90"], IDLE_WARPS])
