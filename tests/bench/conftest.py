"""A toy card whose clock is moved by its kernels, so that every time in these tests is known in advance."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

from gemm import BackendInfo, DType, Unsupported
from gemm.contract import Backend, Capabilities, Kernel
from gemm.host import HostDevice
from gemm.runtime.registry import registry
from gemm.verification import round_to


class ToyCard(HostDevice):
    name = "cuda:0"
    driver = "Toy 1.0"
    cache_bytes = 8192

    def __init__(self):
        self.description = "Toy card"
        self.clock = 0.0
        #: The calls of each replay, as (backend, speed, operands).
        self.replays = []
        self.calls = []
        #: The milliseconds that its small kernel takes, or None if it has none.
        self.small_kernel = None

    def queue_small_kernel(self):
        if self.small_kernel is None:
            return super().queue_small_kernel()
        self.clock += self.small_kernel / 1000
        self.calls.append(("small", None, None))
        return True

    def record(self, work):
        def replay():
            start, self.calls = self.clock, []
            work()
            self.replays.append(self.calls.copy())
            return self.clock - start

        return replay


@dataclass(frozen=True)
class ToyConfig:
    gear: int = 0


@dataclass(eq=False)
class Toy(Backend):
    name: str
    card: ToyCard
    #: The milliseconds that a call takes in each gear.
    gears: tuple[float, ...]
    priority: int | None = None
    #: By gear: a function that is given (a, b, d) in place of the right kernel.
    faults: dict = field(default_factory=dict)
    source: str = "one"

    contract = 1
    device_kinds = ("cuda",)
    config_type = ToyConfig
    capabilities = Capabilities(
        {dtype: (dtype.default_output,) for dtype in DType if dtype is not DType.e5m2}, frozenset({"tf32"}), 1
    )

    def open(self, device):
        return self.card

    def fingerprint(self):
        return self.source

    def configs(self, spec, device, fixed):
        if spec.m == 13 and self.name == "toy":
            raise Unsupported("toy takes no 13 rows")
        if spec.n == 13 and self.name != "toy":
            raise Unsupported("the peer takes no 13 columns")
        return [ToyConfig(gear) for gear in range(len(self.gears)) if fixed.get("gear", gear) == gear]

    def build(self, spec, config, device):
        def run(operands, stream):
            self.card.clock += self.gears[config.gear] / 1000
            self.card.calls.append((self.name, config.gear, operands))
            views = spec.a.view(operands.a), spec.b.view(operands.b), spec.d.view(operands.d)
            self.faults.get(config.gear, multiply)(*views)

        return Kernel(f"{self.name}_gear{config.gear}", run)


def multiply(a, b, d):
    d[...] = round_to(a.astype(np.float64) @ b.astype(np.float64), DType.parse(d.dtype))


@pytest.fixture(autouse=True)
def tuning_file(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    monkeypatch.setenv("GEMM_TUNING_FILE", str(path))
    return path


@pytest.fixture
def toys(monkeypatch):
    """Installs `toy`, and a peer in cuBLAS's place whose fastest gear is beyond its first 16."""
    card = ToyCard()
    toy = Toy("toy", card, (0.5, 0.4, 0.25, 1.0), priority=1)
    peer = Toy("cublas", card, (0.8, *[1.0] * 10, 0.6, *[1.0] * 4, 0.1))
    entries = [BackendInfo(backend.name, backend.name, "1", backend=backend) for backend in (toy, peer)]
    monkeypatch.setattr(registry(), "entries", entries)
    return SimpleNamespace(card=card, toy=toy, peer=peer, multiply=multiply)
