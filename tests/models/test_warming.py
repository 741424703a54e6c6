"""After `warm`, no call compiles."""

import json
import subprocess
import sys

import numpy as np
import pytest

import gemm
from gemm_nvidia_common import compiler

ON_EMULATOR = {"backend": "sm90", "device": "emulator"}


@pytest.fixture
def compiled(monkeypatch):
    """Every program that is asked for, whether or not a cache has it."""
    from gemm_nvidia_common import emulated

    programs = set()
    monkeypatch.setattr(emulated, "compile_ptx", programs.add)
    return programs


def dense(m):
    return {"a": np.ones((m, 1001), np.float16), "b": WEIGHT.T, "bias": WEIGHT[:, 0], "activation": "silu"}


def in_blocks(m):
    a, scale_a = gemm.quantize(np.ones((m, 1001), np.float32))
    return {"a": a, "scale_a": scale_a, "b": EXPERTS[0], "scale_b": EXPERTS[1], "offsets": [0, m]}


WEIGHT = np.ones((264, 1001), np.float16)
EXPERTS = gemm.quantize(np.stack([WEIGHT, WEIGHT]).swapaxes(1, 2), (128, 128))


@pytest.mark.parametrize(("layer", "most"), [(dense, 90), (in_blocks, 280)])
@pytest.mark.slow_unless(lambda layer: layer is dense)
def test_it_builds_exactly_the_kernels_of_every_number_of_rows(compiled, layer, most):
    from gemm.runtime.dispatch import _offer

    names = gemm.warm(**layer(most), **ON_EMULATOR)
    warmed = set(compiled)
    compiled.clear()
    _offer.cache_clear()
    assert sorted({gemm.plan(**layer(m), **ON_EMULATOR).kernel for m in range(1, most + 1)}) == names
    assert compiled == warmed
    assert len(names) > 3


def test_b_may_be_a_vector():
    a, b, c = np.ones((3, 4)), np.ones(4), np.ones(3)
    assert gemm.warm(a, b, c=c, out=c) == [gemm.plan(a, b, c=c, out=c).kernel]


def test_a_refusal_comes_before_any_work():
    with pytest.raises(gemm.InvalidInput, match=r"takes a as \[M, K\]"):
        gemm.warm(np.ones((2, 3, 4)), np.ones((4, 2)))
    with pytest.raises(gemm.Unsupported, match="sm90 does not multiply fp64"):
        gemm.warm(np.ones((3, 4)), np.ones((4, 2)), **ON_EMULATOR)


@pytest.mark.slow
def test_the_command_fills_the_cache_for_another_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path))
    words = ["warm", "--shape", "12x64x64", "--bias", "--backend", "sm90", "--device", "emulator", "--json"]
    (layer,) = json.loads(subprocess.check_output([sys.executable, "-m", "gemm", *words]))["layers"]
    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("it compiled"))
    compiler.compile_ptx.cache_clear()
    weight, bias = np.ones((64, 64), gemm.DType.bf16.numpy), np.ones(64, gemm.DType.bf16.numpy)
    plans = [gemm.plan(weight[:m], weight.T, bias=bias, **ON_EMULATOR) for m in range(1, 13)]
    assert {plan.kernel for plan in plans} == set(layer["kernels"])


@pytest.mark.gpu
def test_a_warm_model_loads_no_further_kernel(monkeypatch):
    torch = pytest.importorskip("torch")
    from gemm_nvidia_common import cuda_device

    model = gemm.torch.convert(torch.nn.Linear(516, 200, device="cuda", dtype=torch.bfloat16))
    assert gemm.torch.warm(model, 80)
    monkeypatch.setattr(cuda_device, "compile_cubin", lambda *_: pytest.fail("it compiled"))
    for shape in (*((m,) for m in range(1, 81)), (1, 1), (7, 1), (4, 20)):
        x = torch.randn((*shape, 516), device="cuda").bfloat16()
        with torch.no_grad():
            assert gemm.verify(model(x), x, model.weight.T, bias=model.bias)


def test_warming_follows_autocast(compiled):
    torch = pytest.importorskip("torch")
    with torch.autocast("cpu"):
        names = gemm.warm(torch.ones(2, 8), torch.ones(8, 8), **ON_EMULATOR)
    assert {name.split("_")[1] for name in names} == {"bf16"}
