"""`gemm run` on random data: where it runs, what it checks and what it reports."""

import copy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import gemm
from gemm.contract import Backend, Capabilities, Kernel, Roofline
from gemm.host import HOST

SMALL = "run --shape 24x40x56"


class Card(Backend):
    """fp32 on a pretended card, whose clock gives a millisecond a call. `fault` may spoil each result."""

    name, contract, priority = "card", 1, 1000
    capabilities = Capabilities({gemm.DType.fp32: [gemm.DType.fp32]})
    device_kinds = ("card", "emulator")

    def __init__(self, is_present=True, fault=None, free_bytes=2**30):
        self.is_present, self.fault, self.free_bytes = is_present, fault, free_bytes
        self.calls, self.devices = 0, {}

    def open(self, name):
        if name != "emulator" and not self.is_present:
            raise gemm.Unsupported("no card is plugged in")
        if name not in self.devices:
            self.devices[name] = device = copy.copy(HOST)
            device.name, device.emulated, device.record = name, name == "emulator", self.record
            device.roofline, device.free_bytes = Roofline({"fp32": 1e9}, 1e8), lambda: self.free_bytes
        return self.devices[name]

    def record(self, work):
        def replay():
            before = self.calls
            work()
            return (self.calls - before) * 1e-3

        return replay

    def build(self, spec, config, device):
        def run(operands, stream):
            self.calls += 1
            a, b, d = spec.a.view(operands.a), spec.b.view(operands.b), spec.d.view(operands.d)
            d[...] = self.fault(a, b, d, self.calls) if self.fault else a @ b

        return Kernel("pretended", run)


@pytest.fixture
def card(install):
    def plug_in(**traits):
        backend = Card(**traits)
        install("card", gemm_backends=lambda: [backend])
        return backend

    return plug_in


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"dtype": "bf16", "out_dtype": "bf16", "layout": "rc", "shape": [24, 40, 56]}),
        ("--dtype fp16 --layout cr --out-dtype float32", {"layout": "cr", "out_dtype": "fp32"}),
        ("--dtype tf32 --layout cc", {"dtype": "fp32", "precision": "tf32"}),
        ("--dtype e4m3 --precision fast", {"out_dtype": "bf16", "precision": "fast"}),
        ("--dtype int8 --batch 3", {"out_dtype": "int32", "batch": [3], "error": 0}),
        ("--dtype fp64 --alpha 0.3 --c random --beta -2", {"alpha": 0.3, "beta": -2}),
        ("--bias random --c random --activation gelu-tanh", {"activation": "gelu_tanh", "beta": 1}),
        ("--activation relu2", {"activation": "relu2"}),
        ("--shape 0x8x8", {"tflops": None}),
    ],
)
def test_options_reach_the_product(cli, line, expected):
    outcome = cli(f"{SMALL} --backend reference --json {line}")
    assert outcome.status == 0
    assert outcome.json.items() >= (expected | {"verified": True, "emulated": False, "device": "cpu"}).items()


def test_the_seed_alone_decides_the_data(cli):
    for name, line in {"a": "--seed 1", "b": "--seed 1 --layout cr", "c": "--seed 2"}.items():
        cli(f"{SMALL} --backend reference --dtype int8 --out {name}.npy {line}")
    assert np.array_equal(np.load("a.npy"), np.load("b.npy"))
    assert not np.array_equal(np.load("a.npy"), np.load("c.npy"))


@pytest.mark.parametrize(
    ("shape", "limit", "share"),
    [("100x100x100", "compute", 2e6 / 1e9 / 1e-3), ("1x100x100", "memory", 4 * 10200 / 1e8 / 1e-3)],
)
def test_speed_follows_from_the_devices_clock_and_peaks(cli, card, shape, limit, share):
    card()
    report = cli(f"run --backend card --dtype fp32 --shape {shape} --json").json
    assert report["seconds"] == pytest.approx(1e-3)
    assert report["tflops"] == pytest.approx(2 * np.prod(report["shape"]) / 1e-3 / 1e12)
    assert (report["roofline_limit"], report["roofline_share"]) == (limit, pytest.approx(share))
    assert (
        f"{share:.0%} of the {limit} roofline" in cli(f"run --backend card --dtype fp32 --shape {shape}").out
    )


def test_with_no_backend_hardware_that_takes_the_job_runs_it(cli, card):
    card()
    assert cli(f"{SMALL} --dtype fp32 --json").json["backend"] == "card"
    outcome = cli(f"{SMALL} --dtype fp64 --json")
    assert outcome.json["backend"] == "reference"
    assert "card does not multiply fp64" in outcome.err
    assert "card does not multiply fp64" in cli(f"{SMALL} --dtype fp64 --backend card").refusal


def test_a_named_backend_is_emulated_without_its_hardware_and_shows_no_speed(cli, card):
    backend = card(is_present=False)
    outcome = cli("run --backend card --dtype fp32 --json")
    assert "card is emulated on the CPU: no card is plugged in" in outcome.err
    expected = {"emulated": True, "verified": True, "tflops": None, "seconds": None, "roofline_share": None}
    assert outcome.json.items() >= expected.items()
    assert backend.calls == 2
    text = cli("run --backend card --dtype fp32").out
    assert "verified, emulated" in text
    assert "FLOP" not in text


def test_nothing_is_emulated_unless_a_backend_is_named_and_no_device(cli, card):
    card(is_present=False)
    assert not cli(f"{SMALL} --dtype fp32 --json").json["emulated"]
    assert "--device emulator" in cli(f"{SMALL} --dtype fp32 --backend card --device card:0").refusal


FAULTS = {
    "one element": lambda a, b, d, call: a @ b + (np.arange(d.size) == 77).reshape(d.shape),
    "narrowed inputs": lambda a, b, d, call: a.astype(np.float16) @ b,
    "no store once timed": lambda a, b, d, call: a @ b if call <= 2 else d,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_result_has_status_1_no_speed_and_no_file(cli, card, fault):
    card(fault=FAULTS[fault])
    Path("d.npy").write_text("old")
    outcome = cli(f"{SMALL} --backend card --dtype fp32 --out d.npy --json")
    assert (outcome.status, outcome.json["verified"], outcome.json["tflops"]) == (1, False, None)
    assert Path("d.npy").read_text() == "old"
    assert "WRONG" in cli(f"{SMALL} --backend card --dtype fp32").out


def test_exact_data_catches_what_the_users_data_cannot(cli, card):
    card(fault=lambda a, b, d, call: a[:, :-1] @ b[:-1])
    np.save("a.npy", np.eye(4, 9, dtype=np.float32))
    outcome = cli("run a.npy random:8 --backend card --json")
    checks = outcome.json["checks"]
    assert (outcome.status, checks["data"]["ok"], checks["exact"]["ok"]) == (1, True, False)


@pytest.mark.parametrize(
    ("out", "cause"), [("no/d.npy", "no folder no"), ("folder.npy", "is a folder"), ("d.csv", "end in .npy")]
)
def test_an_unwritable_out_is_refused_before_the_work(cli, card, out, cause):
    backend = card()
    Path("folder.npy").mkdir()
    assert cause in cli(f"{SMALL} --backend card --dtype fp32 --out {out}").refusal
    assert backend.calls == 0


@pytest.mark.parametrize("shape", ["1000000x1000000x1000", "8x8x" + "9" * 18, "0x0x" + "9" * 18])
def test_a_job_too_large_for_the_host_is_refused_before_allocating(cli, shape):
    cli(f"{SMALL} --backend reference")
    tracemalloc.start()
    message = cli(f"run --backend reference --shape {shape}").refusal
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "does not fit in memory" in message
    assert peak_bytes < 2**20


def test_a_job_too_large_for_the_card_is_refused(cli, card):
    card(free_bytes=1000)
    assert "on card:0" in cli(f"{SMALL} --dtype fp32").refusal


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--backend sm91", "unknown backend 'sm91'; installed: "),
        ("--dtype fp17", "unknown dtype 'fp17'; choose from fp16"),
        ("--dtype int32", "unknown dtype 'int32'"),
        ("--out-dtype e4m3", "not an output type"),
        ("--out-dtype wide", "unknown output dtype"),
        ("--layout nt", "choose from rc"),
        ("--activation tanh", "unknown activation"),
        ("--precision tf32", "for fp32 inputs"),
        ("--backend sm90 --dtype fp32 --activation swiglu", "backend sm80 can"),
        ("--device tpu", "no backend runs on tpu:0"),
        ("--backend reference --device cuda", "runs on cpu"),
        ("--backend reference --config tile=3", "no config field 'tile'"),
        ("--dtype int8 --alpha 2", "floating"),
        ("--beta 2", "--c"),
        ("--alpha nan", "finite"),
        ("random:x random", "random:512"),
    ],
)
def test_a_bad_option_is_named(cli, line, cause):
    assert cause in cli(f"{SMALL} {line}").refusal


def test_the_real_hopper_kernel_verifies_in_the_emulator(cli):
    report = cli("run --backend SM_90 --device emulator --json").json
    assert report.items() >= {"backend": "sm90", "emulated": True, "verified": True, "tflops": None}.items()
    again = cli("run --device emulator --json --config", report["config"]).json
    assert (again["kernel"], again["verified"]) == (report["kernel"], True)


@pytest.mark.parametrize(
    ("options", "kernel"), [("sm100", "_pair_"), ("sm80 --dtype fp32", "sm80_fp32"), ("musa", "256x256x32")]
)
@pytest.mark.slow_unless(lambda options: options == "sm100")
def test_each_other_backend_runs_its_main_kernel_in_the_emulator(cli, options, kernel):
    report = cli(f"run --backend {options} --device emulator --json").json
    assert (report["emulated"], report["verified"], kernel in report["kernel"]) == (True, True, True)


def test_a_job_too_large_to_emulate_is_refused_with_a_size_that_would_do(cli):
    assert "would do" in cli("run --backend sm90 --device emulator --shape 8k").refusal


@pytest.mark.gpu
def test_a_hopper_gpu_runs_and_times_the_default_job(cli):
    report = cli("run --json").json
    assert (report["backend"], report["emulated"], report["verified"]) == ("sm90", False, True)
    assert report["tflops"] > 0
    assert report["roofline_limit"] == "compute"


@pytest.mark.gpu
def test_files_of_odd_sizes_go_through_a_hopper_gpu(cli):
    random = np.random.default_rng(0)
    x, w, bias = (random.integers(-3, 4, shape) for shape in [(2, 131, 77), (259, 77), 259])
    np.savez("m.npz", x=x, w=w, bias=bias)
    line = "--transpose-b --bias m.npz:bias --dtype bf16 --out-dtype fp32 --backend sm90 --out d.npy"
    assert cli(f"run m.npz:x m.npz:w {line}").status == 0
    assert np.array_equal(np.load("d.npy"), x @ w.T + bias)


@pytest.mark.parametrize(
    ("options", "b_shape"),
    [(["--bias", "random", "--activation", "swiglu"], [3, 24, 32]), (["--along-k"], [24, 16])],
)
def test_experts_divide_the_rows_or_k(cli, options, b_shape):
    report = cli("run --shape 40x16x24 --experts 3 --backend reference --json", *options).json
    assert (report["verified"], report["experts"], report["inputs"]["b"]["shape"]) == (True, 3, b_shape)
