"""`gemm run` on files, as people really save them."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from gemm import InvalidInput
from gemm.plumbing.array_files import find_array

# Whole numbers that every input type holds, with products that every output type holds.
A = np.random.default_rng(0).integers(-3, 4, (5, 7)).astype(np.float32)
B = np.random.default_rng(1).integers(-3, 4, (7, 6)).astype(np.float32)


@pytest.fixture
def run(cli):
    np.save("a.npy", A)
    np.save("b.npy", B)
    return lambda line, *words: cli(f"run --backend reference {line}", *words)


@pytest.fixture
def product(run):
    def saved(line, *words):
        outcome = run(f"--out d.npy {line}", *words)
        assert outcome.status == 0, outcome.err
        return np.load("d.npy").tolist()

    return saved


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def npz(save=np.savez, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def tensors(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


SPELLINGS = {
    "fortran.npy": npy(np.asfortranarray(A)),
    "big-endian.npy": npy(A.astype(">f4")),
    "version2.npy": npy(A, (2, 0)),
    "version3.npy": npy(A, (3, 0)),
    "python2.npy": npy(A).replace(b"(5, 7), }  ", b"(5L, 7L), }"),
    "UPPER.NPY": npy(A),
    "no suffix": npy(A),
    "C:\\data\\a.npy": npy(A),
    "[bold]é.npy": npy(A),
    "only.npz": npz(x=A),
    "named.NPZ:x": npz(x=A, y=B),
    "compressed.npz:x": npz(np.savez_compressed, x=np.asfortranarray(A), y=B),
    "tensorflow.npz:dense/kernel:0": npz(**{"dense/kernel:0": A, "y": B}),
    "C:\\model.safetensors:h.0.w": safetensors.numpy.save({"a": B, "h.0.w": A}, {"format": "pt"}),
}


@pytest.mark.parametrize("argument", SPELLINGS)
def test_a_file_reads_the_same_however_it_was_saved(product, argument):
    Path(argument[:2] + argument[2:].partition(":")[0]).write_bytes(SPELLINGS[argument])
    assert product("", argument, "b.npy") == (A @ B).tolist()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "float64"])
@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_every_input_type_is_read_from_every_format(product, suffix, name):
    arrays = {"a": A.astype(getattr(ml_dtypes, name, name)), "b": B.astype(getattr(ml_dtypes, name, name))}
    Path(f"m.{suffix}").write_bytes(npz(**arrays) if suffix == "npz" else safetensors.numpy.save(arrays))
    unrecorded = "--dtype e4m3" if (suffix, name) == ("npz", "float8_e4m3fn") else ""
    assert product(f"m.{suffix}:a m.{suffix}:b {unrecorded}") == (A @ B).tolist()


def test_bytes_of_no_stated_type_are_not_guessed_at(run):
    np.save("a.npy", A.astype(ml_dtypes.float8_e4m3fn))
    assert "pass --dtype e4m3" in run("a.npy random --dtype bf16").refusal


@pytest.mark.parametrize("layout", ["", "--layout rr", "--layout cc"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_stored_transposes_and_batches_multiply_as_in_numpy(product, order, layout):
    batch = np.stack([A, -A, A[::-1]])
    np.save("at.npy", np.array(batch.swapaxes(1, 2), order=order))
    np.save("w.npy", np.array(B.T, order=order))
    assert product(f"at.npy w.npy --transpose-a --transpose-b {layout}") == (batch @ B).tolist()


@pytest.mark.parametrize(
    ("a", "b"), [(A[0], B), (A, B[:, 0]), (A[0], B[:, 0]), (A[:0], B), (A[:, :0], B[:0])]
)
def test_vectors_and_empty_matrices_multiply_as_in_numpy(product, a, b):
    np.savez("m.npz", a=a, b=b)
    assert product("m.npz:a m.npz:b") == (a @ b).tolist()


def test_the_epilogue_comes_from_files(product):
    c, bias = A[:, :6].astype(np.float64), B[0].astype(np.float16)
    np.savez("m.npz", c=c, bias=bias)
    line = "a.npy b.npy --alpha 2 --c m.npz:c --beta -3 --bias m.npz:bias --activation ReLU"
    assert product(line) == np.maximum(2 * A @ B - 3 * c + bias, 0).tolist()


def test_a_weight_is_multiplied_by_random_rows(run):
    np.save("w.npy", B.T.copy())
    report = run("random:33 w.npy --transpose-b --json").json
    assert (report["shape"], report["dtype"], report["layout"]) == ([33, 6, 7], "fp32", "rc")


def test_nan_and_infinity_in_a_file_come_through(product):
    a = A.copy()
    a[0, 0], a[1, 1] = np.nan, np.inf
    np.save("a.npy", a)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(product("a.npy b.npy --dtype bf16"), a @ B)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, bool])
def test_other_types_need_dtype_and_then_convert(run, product, dtype):
    a = np.abs(A).astype(dtype)
    np.save("a.npy", a)
    assert f"a.npy holds {a.dtype}" in run("a.npy b.npy").refusal
    assert product("a.npy b.npy --dtype int8") == (a @ B).tolist()


def test_mixed_types_need_dtype(run):
    np.save("a.npy", A.astype(np.float16))
    assert "a.npy is fp16 and b.npy is fp32; pass --dtype" in run("a.npy b.npy").refusal


def test_a_conversion_says_what_it_did(run):
    np.save("a.npy", np.array([1, 1.0001, 1e-30, 0, 0, 0, 0]))
    out = run("a.npy b.npy --dtype fp16").out
    assert "converted from fp64 to fp16, rounding 2 of 7 values (1 to zero)" in out
    assert "converted from fp32 to fp16, exactly" in out


@pytest.mark.parametrize(
    ("value", "dtype"), [(1e5, "fp16"), (500, "e4m3"), (np.inf, "e4m3"), (128, "int8"), (0.5, "int8")]
)
def test_a_conversion_that_would_destroy_a_value_is_refused(run, value, dtype):
    np.save("a.npy", np.full(7, value))
    assert f"a.npy holds {value:g}" in run(f"a.npy b.npy --dtype {dtype}").refusal


def entry(dtype="F32", shape=(5, 7), offsets=(0, 140)):
    return {"x": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"1,2,3\n4,5,6\n", "not a .npy"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (npy(A)[:-1], "truncated"),
        (npy(A).replace(b"(5, 7), }" + b" " * 12, b"(5000000000000, 7), }"), "truncated"),
        (npy(A).replace(b"(5, 7)", b"(-5,7)"), "damaged"),
        (npy(A.astype(np.complex64)), "complex"),
        (npy(np.array(["1"])), "text"),
        (npy(np.zeros(2, "f4,f4")), "records"),
        (npy(np.ones((), np.float32)), "single number"),
        (npz(x=A)[:-30], "truncated"),
        (npz(x=A).replace(A.tobytes(), (A + 1).tobytes()), "CRC"),
        (npz(), "no arrays"),
        (npz(x=A, y=A), "as in bad:x; it holds x, y"),
        (tensors(entry(), bytes(139)), "truncated"),
        (tensors(entry(offsets=(0, 70)), bytes(140)), "disagree"),
        (tensors(entry(offsets=(-8, 132)), bytes(140)), "damaged"),
        (tensors(entry("F4"), bytes(140)), "x is F4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(run, content, cause):
    Path("bad").write_bytes(content)
    message = run("bad b.npy").refusal
    assert "bad" in message
    assert cause in message


@pytest.mark.parametrize(
    "content",
    [npy(A), npz(np.savez_compressed, x=A), safetensors.numpy.save({"x": A})],
    ids=["npy", "npz", "st"],
)
def test_any_cut_or_changed_byte_gives_an_array_or_a_clear_error(tmp_path, content):
    path, random = tmp_path / "file", np.random.default_rng(0)
    for index in range(len(content)):
        path.write_bytes(content[:index])
        with pytest.raises(InvalidInput, match="cannot read"):
            find_array(str(path)).read()
        path.write_bytes(content[:index] + random.bytes(1) + content[index + 1 :])
        try:
            stored = find_array(str(path))
            array = stored.read()
        except InvalidInput:
            continue
        assert array.shape == stored.shape


class Witness:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_pickle_is_never_loaded(run):
    objects = np.array([Witness()])
    Path("plain.npy").write_bytes(pickle.dumps(Witness()))
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Witness()))
    for name in ("plain.npy", "objects.npy", "objects.npz:x", "model.pt:x"):
        assert "never loads a pickle" in run(f"{name} b.npy").refusal
    assert not Path("unpickled").exists()


def test_a_wrong_name_lists_the_near_ones(run):
    names = [f"transformer.h.{layer}.{part}.weight" for layer in range(12) for part in ("attn", "mlp")]
    safetensors.numpy.save_file(dict.fromkeys(names, B), "m.safetensors")
    for typed in ("h.7.mlp", "transformer.h.7.mpl.weight"):
        assert "the nearest: transformer.h.7.mlp.weight" in run(f"a.npy m.safetensors:{typed}").refusal


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("missing.npz:x b.npy", "cannot read missing.npz: No such file"),
        (". b.npy", "folder"),
        ("a.npy:x b.npy", "leave off :x"),
        ("b.npy", "random:512 b.npy"),
        ("a.npy a.npy", "A has 7 columns and B has 5 rows; try --transpose-b"),
        ("a.npy b.npy --transpose-b", "leave off --transpose-b"),
        ("a.npy b.npy --shape 5x6x8", "make it 5x6x7"),
        ("a.npy b.npy --batch 2", "--batch is for random data"),
        ("a.npy b.npy --bias a.npy", "bias has shape (5, 7)"),
        ("a.npy b.npy --out ./b.npy", "it is an input"),
    ],
)
def test_arguments_that_do_not_fit_the_files_are_refused(run, line, cause):
    assert cause in run(line).refusal


@pytest.mark.parametrize("name", ["d.npy", "D.NPY", "d.npz", "d.safetensors"])
def test_a_bf16_result_is_readable_by_others_and_by_gemm(run, product, name):
    assert run(f"a.npy b.npy --dtype bf16 --out {name}").status == 0
    if name == "d.safetensors":
        saved = safetensors.numpy.load_file(name)["d"]
        assert saved.dtype == ml_dtypes.bfloat16
    else:
        saved = np.load(name)["d"] if name == "d.npz" else np.load(name)
        assert saved.dtype == np.float32
    assert saved.tolist() == (A @ B).tolist()
    np.save("eye.npy", np.eye(6))
    os.rename(name, "again")
    assert product("again eye.npy --dtype bf16") == (A @ B).tolist()


@pytest.mark.parametrize("name", ["d.npy", "d.npz", "d.safetensors"])
def test_a_write_that_runs_out_of_room_says_so_and_keeps_the_old_file(run, name):
    resource = pytest.importorskip("resource")
    Path(name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        outcome = run(f"--shape 512x512x1 --dtype fp32 --out {name}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {name}: File too large" in outcome.refusal
    assert sorted(os.listdir()) == ["a.npy", "b.npy", name]
    assert Path(name).read_text() == "old"


@pytest.mark.slow
def test_a_weight_of_distilgpt2_is_multiplied(product):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    names = ("transformer.wpe.weight", "transformer.h.0.mlp.c_fc.weight", "transformer.h.0.mlp.c_fc.bias")
    with safetensors.safe_open(path, "numpy") as model:
        x, weight, bias = (model.get_tensor(name) for name in names)
    x, weight = (array.astype(ml_dtypes.bfloat16).astype(np.float64) for array in (x, weight))
    a, b, added = (f"{path}:{name}" for name in names)
    d = product("--dtype bf16 --out-dtype fp32", a, b, "--bias", added)
    np.testing.assert_allclose(d, x @ weight + bias, atol=1e-4)
