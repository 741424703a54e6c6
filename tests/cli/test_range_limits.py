"""What the commands say and do where values reach the limits of their types."""

import numpy as np
import pytest
from safetensors.numpy import load_file

RUN = "run a.npy b.npy --backend reference"


@pytest.fixture
def run(cli):
    def multiply(a, b, options=""):
        np.save("a.npy", a)
        np.save("b.npy", b)
        return cli(f"{RUN} {options}")

    return multiply


def warnings_of(outcome):
    assert (outcome.status, outcome.json["verified"]) == (0, True)
    return [(warning["kind"], warning["count"]) for warning in outcome.json["warnings"]]


@pytest.mark.parametrize(
    ("dtype", "value", "options", "trouble", "cure"),
    [
        ("float16", 300, "", "overflow", "--out-dtype fp32"),
        ("float16", 1e-5, "", "underflow", "--out-dtype fp32"),
        ("float16", 1e-3, "", "underflow", "--out-dtype fp32"),
        ("int8", 127, "--out-dtype fp16", "overflow", "--out-dtype fp32"),
        ("float32", 1e30, "--dtype bf16", "overflow", "--dtype fp64 --out-dtype fp64"),
        ("float32", 1e-30, "", "underflow", "--dtype fp64 --out-dtype fp64"),
        ("float64", 1e30, "--out-dtype fp32", "overflow", "--out-dtype fp64"),
    ],
)
def test_an_output_beyond_its_range_is_told_with_a_cure_that_works(run, dtype, value, options, trouble, cure):
    a = np.full((2, 8), value, dtype)
    *_, warning, last = run(a, a.T, options).out.splitlines()
    assert warning.endswith(f"; pass {cure}")
    assert last == f"result    verified, but the output {trouble}ed"
    assert warnings_of(run(a, a.T, f"{options} --json")) == [(trouble, 4)]

    assert warnings_of(run(a, a.T, f"{options} {cure} --json --out d.npy")) == []
    np.testing.assert_allclose(np.load("d.npy"), 8 * float(a[0, 0]) ** 2, rtol=1e-6)


@pytest.mark.parametrize(("value", "trouble"), [(1e200, "overflow"), (1e-200, "underflow")])
def test_beyond_fp64_the_cure_is_to_scale(run, value, trouble):
    [warning] = run(np.full(4, value), np.full(4, value), "--json").json["warnings"]
    assert (warning["kind"], warning["cure"]) == (trouble, "scale the inputs")


def test_overflows_that_cancel_to_nan_count_too(run):
    a, b = np.float32([[1e30, 1e30]]), np.float32([[1e30, 1], [-1e30, 1]])
    assert warnings_of(run(a, b, "--json")) == [("overflow", 1)]


def test_nans_from_an_input_are_told_apart_from_overflows(run):
    a, b = np.float16([[np.nan, 1], [300, 1], [1, 1]]), np.float16([[300, 1], [1, 1]])
    outcome = run(a, b, "--json")
    assert warnings_of(outcome) == [("overflow", 1), ("non_finite_input", 2)]
    assert outcome.json["warnings"][1]["cure"].endswith("from a")


def test_a_c_that_is_not_read_is_not_blamed(cli, run):
    np.save("c.npy", np.full((2, 2), np.nan, np.float16))
    a = np.float16([[np.inf, 1], [1, 1]])
    [warning] = run(a, np.ones_like(a), "--c c.npy --beta 0 --json").json["warnings"]
    assert warning["cure"].endswith("from a")


@pytest.mark.parametrize(("a", "options"), [([0, 0], ""), ([1, -1], ""), ([-1, -1], "--activation relu")])
def test_true_zeros_are_no_underflow(run, a, options):
    assert warnings_of(run(np.float16(a), np.float16([1, 1]), f"{options} --json")) == []


@pytest.mark.parametrize(("tiny", "expected"), [(1, []), (50, [("flushed_input", 50)])])
def test_a_conversion_that_flushes_more_than_a_few_values_is_a_warning(run, tiny, expected):
    a = np.float32([1e-4] * tiny + [1] * (200 - tiny))
    assert warnings_of(run(a, np.ones_like(a), "--dtype e4m3 --json")) == expected


@pytest.mark.parametrize("verb", ["run", "explain", "warm"])
def test_an_int32_output_that_could_overflow_is_refused_with_the_option_that_works(cli, verb):
    line = f"{verb} --backend reference --dtype int8 --shape 1x1x"
    assert cli(f"{line}131071").status == 0
    assert "pass --out-dtype int64" in cli(f"{line}131072").refusal
    assert cli(f"{line}131072 --out-dtype int64").status == 0


@pytest.mark.parametrize("file", ["d.npy", "d.npz", "d.safetensors"])
def test_an_int64_result_is_saved_whole(run, file):
    a = np.full((1, 140_001), 127, np.int8)
    assert run(a, a.T, f"--out-dtype int64 --out {file}").status == 0
    saved = (load_file if file.endswith("tensors") else np.load)(file)
    d = saved if file.endswith("npy") else dict(saved)["d"]
    assert (d.dtype, d.tolist()) == (np.int64, [[140_001 * 127**2]])


@pytest.mark.parametrize("epilogue", ["--alpha 2", "--bias random", "--c random"])
def test_an_int64_output_takes_no_epilogue(cli, epilogue):
    assert "a floating --out-dtype" in cli(f"run --shape 8 --dtype int8 --out-dtype int64 {epilogue}").refusal


@pytest.mark.parametrize(("name", "value"), [("alpha", "1e+39"), ("alpha", "1e-40"), ("beta", "-1e+39")])
def test_a_factor_beyond_fp32_is_refused_with_the_option_that_works(cli, name, value):
    line = f"run --shape 8 --c random --{name} {value}"
    refusal = cli(line).refusal
    assert refusal.startswith(f"error: {name} is {value}.")
    assert refusal.endswith("pass --dtype fp64")
    assert warnings_of(cli(f"{line} --dtype fp64 --json")) == []
