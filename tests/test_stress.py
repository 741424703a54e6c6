"""Products stay right with no synchronisation, in graphs, threads and streams, and in little memory.

Every step here only permutes the columns of its input, so `torch.gather` gives the one right result of a
chain of any length, and a value that was read too early or overwritten is carried to the chain's end.
Each test also runs, tiny, on the CPU, where it has no streams, graphs or limit on memory.
"""

import contextlib
import gc
import itertools
import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

import gemm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.0")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:weights= found no")]

EXPERTS = 4
#: No permutation moves the first two of each 16 columns. With a peak of 7 in every block, FP8 holds all the
#: values. The 4 opens the gates: silu(8 · 4) is 32 in fp32.
PERIOD, FIXED, OPEN_GATE = 16, (7, 4), 32
#: About 0.1 s, in which the host queues a chain, so that its kernels follow each other closely.
HOLD_CYCLES = 200_000_000
MIB = 1 << 20


class Machine(NamedTuple):
    device: str
    backend: str | None
    width: int
    #: For decoding, where K is split; for ragged tiles; and for more tiles than multiprocessors.
    rows: tuple[int, ...]
    chain_steps: int
    calls: int
    #: How many shapes the first tenth of those calls has, and how many new ones each later tenth has.
    shapes: tuple[int, int]

    @property
    def is_gpu(self):
        return self.device == "cuda"

    def stream(self):
        return torch.cuda.Stream() if self.is_gpu else None

    def hold(self):
        if self.is_gpu:
            torch.cuda._sleep(HOLD_CYCLES)

    def wait(self):
        if self.is_gpu:
            torch.cuda.synchronize()


CPU = Machine("cpu", "reference", 128, (1, 9, 20), 30, 1000, (40, 0))
#: Its first shapes overfill the caches of plans and routes, which hold 4,096.
GPU = Machine("cuda", None, 2048, (5, 203, 2500), 150, 100_000, (4400, 100))


class Step(NamedTuple):
    name: str
    run: Callable
    #: Given the number of rows, the column of the input that each element of the result comes from.
    sources: Callable


class Steps:
    """Makes the steps, each with permutations of its own."""

    def __init__(self, machine):
        self.machine, self.width, self.device = machine, machine.width, machine.device

    def all(self):
        yield from (self.dense(), self.gate(), self.grouped(), self.layer("fp8"), self.layer("mxfp4"))
        yield from map(self.packed, ("int4", "nvfp4", "fp8"))
        for weights in (None, "mxfp4", "fp8"):
            yield from (self.mlp(weights), self.experts(weights))

    def order(self, *stack):
        orders = torch.arange(self.width).repeat(*stack, 1)
        moving = torch.arange(self.width) % PERIOD >= len(FIXED)
        shuffles = torch.rand(*stack, int(moving.sum())).argsort()
        orders[..., moving] = moving.nonzero()[:, 0][shuffles]
        return orders.to(self.device)

    def weight(self, order):
        """[..., N, K], by which `F.linear` takes the columns in that order."""
        return (order[..., None] == torch.arange(self.width, device=self.device)).bfloat16()

    def gate_and_up(self, order):
        gate = self.weight(torch.ones_like(order)) * (OPEN_GATE / FIXED[1])
        return gate, self.weight(order) / OPEN_GATE

    def converted(self, module, weights, **parameters):
        for name, value in parameters.items():
            owner, _, last = name.rpartition(".")
            setattr(module.get_submodule(owner), last, torch.nn.Parameter(value, requires_grad=False))
        return gemm.torch.convert(torch.nn.Sequential(module), weights=weights, backend=self.machine.backend)[
            0
        ]

    def dense(self):
        weight = self.weight(order := self.order())
        return Step("enable", lambda x: x @ weight.T, alike(order))

    def gate(self):
        weight = torch.cat(self.gate_and_up(order := self.order()))
        return Step("swiglu", lambda x: gemm.matmul(x, weight.T, activation="swiglu"), alike(order))

    def packed(self, format):
        peak, order = 15 if format == "int4" else 6, self.order()
        weight = gemm.pack(peak * self.weight(order), format, zero_points=format == "int4")
        return Step(format, lambda x: gemm.matmul(x, weight.T, alpha=1 / peak), alike(order))

    def grouped(self):
        weights = self.weight(orders := self.order(EXPERTS))
        ends = torch.tensor([3, 3, 140, 1 << 30], dtype=torch.int32, device=self.device)
        groups = torch.bucketize(torch.arange(max(self.machine.rows), device=self.device), ends, right=True)
        return Step(
            "grouped",
            lambda x: gemm.grouped_matmul(x, weights.mT, ends.clamp(max=len(x))),
            lambda rows: orders[groups[:rows]],
        )

    def layer(self, weights):
        stock, order = torch.nn.Linear(self.width, self.width, bias=False, device="meta"), self.order()
        layer = self.converted(stock, weights, weight=self.weight(order))
        return Step(f"{weights} layer", layer, alike(order))

    def mlp(self, weights):
        first, second = self.order(2)
        with torch.device("meta"):
            stock = transformers.models.llama.modeling_llama.LlamaMLP(self.config("llama"))
        names = (f"{name}_proj.weight" for name in ("gate", "up", "down"))
        values = (*self.gate_and_up(first), self.weight(second))
        mlp = self.converted(stock, weights, **dict(zip(names, values, strict=True)))
        return Step(f"{weights or 'dense'} MLP", mlp, alike(first[second]))

    def experts(self, weights):
        """Of each token's two experts, one has all the weight."""
        first, second = self.order(2, EXPERTS)
        with torch.device("meta"):
            config = self.config("mixtral", num_local_experts=EXPERTS, experts_implementation="eager")
            stock = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
        matrices = {"gate_up_proj": torch.cat(self.gate_and_up(first), 1), "down_proj": self.weight(second)}
        layer = self.converted(stock, weights, **matrices)
        assert weights or config._experts_implementation == "gemm"
        choices = torch.rand(max(self.machine.rows), EXPERTS).argsort()[:, :2].contiguous().to(self.device)
        shares = torch.rand(choices.shape).argsort().float().to(self.device)
        orders, chosen = first.gather(1, second), choices[shares == 1]
        return Step(
            f"{weights or 'dense'} experts",
            lambda x: layer(x, choices[: len(x)], shares[: len(x)]),
            lambda rows: orders[chosen[:rows]],
        )

    def config(self, family, **more):
        sizes = {"hidden_size": self.width, "intermediate_size": self.width, "num_attention_heads": 8}
        return transformers.AutoConfig.for_model(family, **sizes, **more)


def alike(order):
    return lambda rows: order.expand(rows, -1)


def values(machine, rows):
    x = torch.randint(-7, 8, (rows, machine.width), device=machine.device).bfloat16()
    for column, value in enumerate(FIXED):
        x[:, column::PERIOD] = value
    return x


def chain_of(steps, machine, seed):
    return random.Random(seed).choices(steps, k=machine.chain_steps)


@torch.no_grad()
def through(chain, x):
    for step in chain:
        x = step.run(x)
    return x


def expected(chain, x):
    for step in chain:
        x = x.gather(1, step.sources(len(x)))
    return x


@pytest.fixture(scope="module", params=[CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def machine(request):
    return request.param


@pytest.fixture(scope="module")
def steps(machine):
    """Each is first checked alone, which names a step that is wrong in any case, and builds its kernels."""
    torch.manual_seed(0)
    made = list(Steps(machine).all())
    with gemm.torch.enable(machine.backend):
        inputs = [values(machine, rows) for rows in machine.rows]
        pairs = itertools.product(made, inputs)
        wrong = [(one.name, len(x)) for one, x in pairs if not through([one], x).equal(expected([one], x))]
    assert wrong == []
    return made


@pytest.fixture(autouse=True)
def enabled(machine, steps):
    with gemm.torch.enable(machine.backend):
        yield
        report = gemm.torch.report()
    assert (report.taken > 0, report.passed) == (True, 0), report


def test_each_call_of_a_chain_waits_for_the_one_before(machine, steps):
    """Each kind of step follows each kind."""
    chain = list(itertools.chain(*itertools.product(steps, repeat=2)))
    for rows in machine.rows:
        x = start = values(machine, rows)
        for first in range(0, len(chain), machine.chain_steps):  # a longer queue would block the host
            machine.hold()
            x = through(chain[first : first + machine.chain_steps], x)
        assert x.equal(expected(chain, start)), f"{rows} rows"


def captured(machine, chain, x):
    """A function that replays the chain on what `x` then holds, and gives the result."""
    if not machine.is_gpu:
        return lambda: through(chain, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = through(chain, x)
    return lambda: graph.replay() or result


def test_graphs_of_the_same_kernels_are_replayed_at_once(machine, steps):
    gc.collect()  # an old graph that was freed during a capture would break it
    inputs = [values(machine, rows) for rows in machine.rows * 2]
    chains = [chain_of(steps, machine, seed) for seed in range(len(inputs))]
    replays = [captured(machine, chain, x) for chain, x in zip(chains, inputs, strict=True)]
    streams = [machine.stream() for _ in replays]
    for _ in range(5):
        for x in inputs:
            x.copy_(values(machine, len(x)))
        machine.hold()
        results = []
        for stream, replay in zip(streams, replays, strict=True):
            with after_the_current_stream(stream):
                results.append(replay())
        machine.wait()
        assert all(map(torch.equal, results, map(expected, chains, inputs)))


def after_the_current_stream(stream):
    if stream is None:
        return contextlib.nullcontext()
    stream.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(stream)


def test_threads_share_the_layers_and_each_hands_its_chain_from_stream_to_stream(machine, steps):
    def work(seed):
        x = start = inputs[seed]
        chain, streams = chain_of(steps, machine, seed), [machine.stream(), machine.stream()]
        with contextlib.ExitStack() as switches:
            for first, stream in zip(range(0, len(chain), 10), itertools.cycle(streams)):
                switches.enter_context(after_the_current_stream(stream))
                if stream:
                    x.record_stream(stream)
                x = through(chain[first : first + 10], x)
            return x.equal(expected(chain, start))

    inputs, interval = [values(machine, rows) for rows in machine.rows * 3], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # so that threads interrupt each other within a call
    try:
        with ThreadPoolExecutor(len(inputs)) as pool:
            assert list(pool.map(work, range(len(inputs)))) == [True] * len(inputs)
    finally:
        sys.setswitchinterval(interval)


@contextlib.contextmanager
def only_spare(machine, nbytes):
    if not machine.is_gpu:
        yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    _, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_call_that_finds_no_memory_says_so_and_spoils_nothing(machine, steps):
    """Results are hoarded until one is refused. What is then freed is poisoned, and is handed out again."""
    x = start = values(machine, max(machine.rows))
    chain, hoard, refusals = steps * (machine.chain_steps // len(steps)), [], 0
    with only_spare(machine, 256 * MIB):
        for step in chain:
            hoard.append(x)
            while True:
                try:
                    x = through([step], hoard[-1])
                    break
                except (torch.OutOfMemoryError, gemm.OutOfMemory):
                    assert len(hoard) > 2, f"{step.name} fails with all the memory given back"
                    refusals += 1
                    hoard.pop(1).fill_(float("nan"))
    assert x.equal(expected(chain, start))
    assert (refusals > 0) == machine.is_gpu


def memory_in_use(machine):
    machine.wait()
    gc.collect()
    used = {"Python's objects": sys.getallocatedblocks()}
    if (pages := Path("/proc/self/statm")).exists():
        used["host pages"] = int(pages.read_text().split()[1])
    if machine.is_gpu:
        used["bytes of tensors"] = torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        used["bytes of the card"] = total - free
    return used


def test_memory_is_flat_over_many_calls_of_varying_shape(machine, steps):
    """One call in 50 is one of the steps, and the others are dense products of many shapes."""
    rng, (first, later), maker = random.Random(0), machine.shapes, Steps(machine)
    weight = maker.weight(order := maker.order())
    tall = [(x, x[:, order]) for x in (values(machine, 320) for _ in range(3))]
    inputs = [values(machine, rows) for rows in machine.rows]
    others = itertools.cycle([(step, x, expected([step], x)) for step in steps for x in inputs])
    shapes = list(
        itertools.product(range(1, 321 if machine.is_gpu else 41), range(64, machine.width + 1, 64))
    )
    rng.shuffle(shapes)
    is_wrong, readings = torch.zeros((), dtype=torch.bool, device=machine.device), []
    for tenth in range(10):
        end = first + tenth * later
        recent = itertools.cycle(shapes[end - (min(first, 1000) if tenth else first) : end])
        for call in range(machine.calls // 10):
            if call % 50:
                (m, n), (x, wanted) = next(recent), tall[call % 3]
                result, wanted = x[:m] @ weight[:n].T, wanted[:m, :n]
            else:
                step, x, wanted = next(others)
                result = through([step], x)
            is_wrong |= (result != wanted).any()
        del result
        assert not is_wrong, f"in tenth {tenth}"
        readings.append(memory_in_use(machine))
    # One object that leaked from each call, or a plan from each new shape, would exceed these.
    slack = {"Python's objects": machine.calls // 4, "host pages": 8192}
    slack |= {"bytes of tensors": MIB, "bytes of the card": 32 * MIB}
    growth = {name: readings[-1][name] - before for name, before in readings[2].items()}
    assert all(growth[name] <= slack[name] for name in growth), readings
