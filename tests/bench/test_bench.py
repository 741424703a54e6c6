"""`gemm bench`: its method, and what it does about wrong results and refusals."""

import itertools

import numpy as np
import pytest

import gemm
from gemm_tools.bench.case import Case
from gemm_tools.bench.race import race, record
from gemm_tools.bench.results import Row, Timing
from gemm_tools.bench.rotation import Rotation

approx = pytest.approx

SHAPE = ("--shape", "24x40x32")


def test_it_reports_the_time_of_one_call_against_the_best_of_the_peers_first_16(toys, command):
    result = command("bench", *SHAPE, "--json")
    [row] = result.json["rows"]
    assert (result.status, result.json["against"], result.json["card"]) == (0, "cublas", "Toy card")
    assert (row["ours"]["kernel"], row["ours"]["runs"]) == ("toy_gear0", [approx(0.5e-3)])
    assert (row["peer"]["config"], row["peer_first"]["config"]) == ("gear=11", "gear=0")
    assert (row["ratio"], row["ratio_to_first"], row["noise"]) == approx((1.2, 1.6, 0), abs=1e-9)
    assert row["tflops"] == approx(2 * 24 * 40 * 32 / 0.5e-3 / 1e12)


def test_the_race_follows_the_method(toys, command):
    command("bench", *SHAPE, "--runs", 2)
    timed = toys.card.replays[-3 - 2 * 12 * 4 : -3]  # the last three are on exact data
    turn = [("toy", 0), ("cublas", 11), ("cublas", 0), ("cublas", 11)]
    assert [calls[0][:2] for calls in timed] == (turn + turn[::-1]) * 12
    for calls in timed:
        assert len(calls) * toys.toy.gears[0] >= 3
        a, b, d = ({getattr(operands, slot) for *_, operands in calls} for slot in "abd")
        assert 2 * (len(a) * 24 * 32 + len(b) * 32 * 40 + len(d) * 24 * 40) > 2 * toys.card.cache_bytes


def test_by_default_a_small_kernel_follows_every_contestants_products_and_counts(toys, command):
    toys.card.small_kernel = 0.1
    result = command("bench", *SHAPE, "--json")
    [row] = result.json["rows"]
    assert (result.json["race"], row["ours"]["runs"]) == ("interleaved", [approx(0.6e-3)])
    assert (row["ratio"], row["ratio_to_first"]) == approx((0.7 / 0.6, 0.9 / 0.6))
    assert "with a small kernel after each product" in result.err
    for calls in toys.card.replays:  # the peer's screening too
        assert [name == "small" for name, *_ in calls] == [False, True] * (len(calls) // 2)


@pytest.mark.parametrize(("small_kernel", "words"), [(0.1, ["--chain"]), (None, [])])
def test_the_chain_runs_when_asked_for_or_with_no_small_kernel_and_says_so(
    toys, command, small_kernel, words
):
    toys.card.small_kernel = small_kernel
    result = command("bench", *SHAPE, *words, "--json")
    assert (result.json["race"], result.json["rows"][0]["ours"]["runs"]) == ("chain", [approx(0.5e-3)])
    assert "with products back to back" in result.err


def test_the_small_kernel_is_loaded_before_anything_is_recorded(toys):
    toys.card.small_kernel = 0.1
    Rotation(Case("g", 8, 8, 8), toys.card)
    assert [name for name, *_ in toys.card.calls] == ["small"]


def test_timed_calls_are_on_normal_data_in_every_set(toys, command):
    spreads = []

    def spy(a, b, d):
        spreads.append((a.astype(float).std(), len(np.unique(b.astype(float)))))
        toys.multiply(a, b, d)

    toys.toy.faults[0] = spy
    command("bench", *SHAPE, "--against", "none")
    timed = spreads[: -len(toys.card.replays[-1])]
    assert all(0.9 < spread < 1.1 and distinct > 100 for spread, distinct in timed)


def test_a_race_gives_medians_which_one_stall_does_not_move():
    times = iter([9.0, *[1.0] * 11])
    assert race([lambda: next(times), lambda: 2.0]) == [1.0, 2.0]


def test_recording_work_that_takes_no_time_comes_to_an_end(toys):
    assert record(toys.card, [lambda: None])[0]() == 0


def test_a_peers_first_choice_that_beats_the_screenings_leader_is_the_one_to_beat():

    ours, leader, first = (Timing("k", "", (seconds,)) for seconds in (1.0, 1.1, 0.9))
    assert Row(Case("g", 1, 1, 1), ours, leader, first, leader).ratio == approx(0.9)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "e4m3", "int8", "tf32", "fp32", "fp64"])
def test_every_type_and_layout_passes_when_right(toys, command, tmp_path, dtype):
    suite = tmp_path / "suite.toml"
    groups = [("rc", 1), ("rr", 3), ("cr", 1), ("cc", 2)]
    text = '[{0}]\ndtype = "{2}"\nlayout = "{0}"\nbatch = {1}\nshapes = [[1, 70, 65], [90, 1, 47]]\n'
    suite.write_text("".join(text.format(layout, batch, dtype) for layout, batch in groups))
    result = command("bench", suite, "--against", "none", "--json")
    assert result.status == 0
    assert [row["case"]["layout"] for row in result.json["rows"] if row["tflops"]] == [
        layout for layout, _ in groups for _ in range(2)
    ]


def skips_a_corner(multiply):
    def fault(a, b, d):
        corner = d[-1, -1]
        multiply(a, b, d)
        d[-1, -1] = corner

    return fault


def works_once_for_each_output(multiply):
    seen = set()

    def fault(a, b, d):
        if d.ctypes.data not in seen:
            seen.add(d.ctypes.data)
            multiply(a, b, d)

    return fault


def replays_its_first_answer(multiply):
    answers = []

    def fault(a, b, d):
        if not answers:
            multiply(a, b, d)
            answers.append(d.copy())
        d[...] = answers[0]

    return fault


def is_wrong_in_the_second_set(multiply):
    seen = {}

    def fault(a, b, d):
        multiply(a, b, d)
        d[0, 0] += seen.setdefault(d.ctypes.data, len(seen)) == 1

    return fault


def lowers_precision(multiply):
    return lambda a, b, d: multiply(a.astype(np.float16), b, d)


@pytest.mark.parametrize(
    ("fault", "data"),
    [
        (skips_a_corner, "random data"),
        (works_once_for_each_output, "random data"),
        (is_wrong_in_the_second_set, "random data"),
        (lowers_precision, "random data"),
        (replays_its_first_answer, "exact integers"),
    ],
)
def test_a_wrong_backend_fails_and_is_given_no_speed(toys, command, fault, data):
    toys.toy.faults[0] = fault(toys.multiply)
    result = command("bench", *SHAPE, "--dtype", "fp32", "--json")
    assert result.status == 1
    assert f"toy's toy_gear0 (gear=0) is wrong on {data}" in result.err
    assert result.json["rows"][0]["tflops"] is result.json["overall"][0]["ratio"] is None


def test_a_wrong_peer_fails_too(toys, command):
    toys.peer.faults[11] = skips_a_corner(toys.multiply)
    result = command("bench", *SHAPE)
    assert result.status == 1
    assert "cublas's cublas_gear11 (gear=11) is wrong" in result.out
    assert "verified" not in result.out


def test_a_device_error_fails_its_shape_and_the_others_still_run(toys, command):
    def fault(a, b, d):
        if len(a) == 24:
            raise gemm.DeviceError("the launch failed")
        toys.multiply(a, b, d)

    toys.toy.faults[0] = fault
    result = command("bench", *SHAPE, "--shape", "32", "--json")
    assert result.status == 1
    assert [row["failures"] for row in result.json["rows"]] == [["the launch failed"], []]


def test_refused_shapes_are_listed_in_their_place_and_left_out_of_the_means(toys, command):
    shapes = ["13x32x32", "32x32x32", "32x13x32", "9000000x9000000x64"]
    result = command("bench", *itertools.chain(*(("--shape", shape) for shape in shapes)))
    rows = [line for line in result.out.splitlines() if line.startswith("custom")]
    assert result.status == 0
    assert "refused: toy takes no 13 rows" in rows[0]
    assert rows[1].split()[4:] == ["500.0", "0.000131", "600.0", "1.200", "1.600", "0.0%", "toy_gear0"]
    assert "peer refused: the peer takes no 13 columns" in rows[2]
    assert "refused: it needs" in rows[3]
    assert "1 of 4" in rows[4]


def test_when_every_shape_is_refused_it_is_an_error_and_no_file_is_replaced(toys, command, tmp_path):
    (out := tmp_path / "results.json").write_text("earlier")
    result = command("bench", "--shape", "32", "--dtype", "e5m2", "--out", out)
    assert (result.status, out.read_text()) == (2, "earlier")
    assert "does not multiply e5m2" in result.err


def test_int8_is_refused_where_its_int32_output_could_overflow(toys, command):
    result = command("bench", "--shape", "1x1x131071", "--shape", "1x1x131072", "--dtype", "int8", "--json")
    refusal = "an int8 case gives int32, which could overflow at a K above 131,071"
    assert (result.status, [row["refusal"] for row in result.json["rows"]]) == (0, [None, refusal])


def test_config_fixes_the_backend_and_not_the_peer(toys, command):
    [row] = command("bench", *SHAPE, "--config", "gear=2", "--json").json["rows"]
    assert (row["ours"]["config"], row["ratio"]) == ("gear=2", approx(2.4))


def test_it_will_not_time_an_emulated_device(toys, command):
    toys.card.emulated = True
    result = command("bench", *SHAPE, "--backend", "toy")
    assert (result.status, toys.card.calls) == (2, [])
    assert "emulated time says nothing of speed" in result.err


def test_an_absent_card_brings_no_advice_to_time_the_emulator(command):
    error = command("bench", *SHAPE, "--backend", "sm100", "--device", "cuda:99").refusal
    assert "emulator" not in error


def test_a_missing_default_peer_is_a_remark_and_a_missing_named_one_an_error(toys, command):
    def absent(device):
        raise gemm.Unsupported("cuBLASLt was not found")

    toys.peer.open = absent
    default, named = command("bench", *SHAPE), command("bench", *SHAPE, "--against", "cublas")
    assert (default.status, named.status) == (0, 2)
    assert "cuBLASLt was not found" in default.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shape", "0x4x4"], "nothing to time"),
        (["--dtype", "fp16"], "go with --shape"),
        (["--group", "prefil"], "no group 'prefil'; choose from square"),
        ([*SHAPE, "--group", "square"], "not both"),
        ([*SHAPE, "--config", "speed=2"], "no config field 'speed'"),
        ([*SHAPE, "--config", "gear=1", "--tuned"], "not both"),
        ([*SHAPE, "--against", "mkl"], "unknown backend"),
        ([*SHAPE, "--plot", "chart.txt"], "end its name with .png"),
        ([*SHAPE, "--out", "no/such/folder/results.json"], "no folder"),
        (["suite.toml", "--out", "./suite.toml"], "a file of their own"),
        (["--from", "results.json", *SHAPE], "measures nothing"),
        (["--from", "results.json", "--chain"], "measures nothing"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(toys, command, monkeypatch, tmp_path, words, message):
    monkeypatch.chdir(tmp_path)
    result = command("bench", *words)
    assert (result.status, toys.card.calls) == (2, [])
    assert message in result.err


def test_it_runs_on_the_reference_backend_with_no_gpu(command, monkeypatch):
    monkeypatch.setattr("gemm.host.HOST.cache_bytes", 1 << 16)
    result = command("bench", "--backend", "reference", "--shape", "64", "--dtype", "fp32", "--json")
    assert (result.status, result.json["device"], result.json["against"]) == (0, "cpu", None)
    assert result.json["rows"][0]["tflops"] > 0


def test_a_long_group_on_a_cpu_first_says_how_long_it_will_take(command, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("gemm_tools.bench.command.benchmark", interrupt)
    assert " minutes. Ctrl-C stops it" in command("bench", "--backend", "reference", "--group", "square").err


@pytest.mark.parametrize("is_shrunk", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_with_no_suite_a_cpu_is_given_shapes_that_it_can_finish(command, monkeypatch, is_shrunk):
    if is_shrunk:
        monkeypatch.setattr("gemm_tools.bench.command._CPU_SHAPES", ("32", "64", "128"))
        monkeypatch.setattr("gemm_tools.bench.rotation._MOST_SETS", 2)
    result = command("bench", "--backend", "reference", "--json")
    assert "these are smaller shapes" in result.err
    assert [row["tflops"] > 0 for row in result.json["rows"]] == [True] * 3


def test_with_no_backend_named_one_that_takes_no_shape_is_passed_over(toys, command):
    toys.peer.priority = 0
    chosen = [command("bench", "--shape", f"{m}x8x8", "--against", "none", "--json").json for m in (12, 13)]
    assert [results["backend"] for results in chosen] == ["toy", "cublas"]
