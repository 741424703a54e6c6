"""A catalogue holds whatever its backend chooses, so nothing compiles after `gemm warm`."""

import functools
import json
import os
import random
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

import gemm
from gemm import Layout, Operand
from gemm.cli import main
from gemm.runtime.registry import find_backend
from gemm_kit import Program, cache
from gemm_nvidia_common import NvidiaBackend, compiler
from gemm_nvidia_common.catalogue import Compilation
from gemm_nvidia_common.resizing import resized
from gemm_tools import catalogue, warm
from gemm_tools.bench.case import Case
from gemm_tools.cards import places

CARDS = {"sm80": "rtx4090", "sm90": "h100", "sm100": "b200"}
LAYER = Case("", 100, 2048, 1024)
KINDS = {
    "plain": LAYER,
    "decode": replace(LAYER, m=1, bias=True, activation="gelu"),
    "input gradient": replace(LAYER, layout="rr"),
    "weight gradient": replace(LAYER, m=512, layout="cr"),
    "ragged": replace(LAYER, n=1001, k=1002),
    "batch": replace(LAYER, batch=3),
    "fp8": replace(LAYER, dtype="e4m3"),
}


def others(case, backend, count):
    """A backend that lists no choices answers only for other M."""
    rng, is_closed = random.Random(0), type(backend).choices is not NvidiaBackend.choices
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(0, bits)) for bits in (16 if is_closed else 12, 12, 11))
        sizes = {"n": 16 * n + case.n % 16, "k": 16 * k + case.k % 16} if is_closed else {}
        yield replace(case, m=m if case.layout[0] == "r" else 16 * (m // 16 + 1), **sizes)


def chosen(case, backend, card):
    spec = case.problem().spec
    return {one.program for one in backend.design(spec, backend.configs(spec, card, {})[0], card).launches}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "case"),
    [
        *(pytest.param(name, case, id=f"{name}-{kind}") for name in CARDS for kind, case in KINDS.items()),
        pytest.param("sm100", replace(LAYER, dtype="nvfp4,nvfp4"), id="sm100-nvfp4"),
        pytest.param("sm90", replace(LAYER, activation="swiglu"), id="sm90-gate"),
        *(pytest.param(name, replace(LAYER, dtype="fp32"), id=f"{name}-fp32") for name in ("sm90", "sm100")),
    ],
)
def test_it_holds_the_kernels_of_other_sizes_and_those_of_its_own_first(name, case):
    backend = find_backend(name)
    card = backend.cards()[CARDS[name]]
    listed = [one.program for one in backend.catalogue(case.problem().spec, card)]
    own = chosen(case, backend, card)
    assert (set(listed[: len(own)]), len(set(listed))) == (own, len(listed))
    lacking = {
        (other.shape, program.entry)
        for other in others(case, backend, 150)
        for program in chosen(other, backend, card) - set(listed)
    }
    assert not lacking


@pytest.mark.parametrize(
    "case",
    [
        *KINDS.values(),
        replace(LAYER, layout="cc"),
        replace(LAYER, m=300, dtype="e4m3", block_scaled=True),
        replace(LAYER, experts=4, bias=True),
    ],
    ids=lambda case: f"{case.shape} {case.kind}",
)
def test_a_resized_product_is_the_one_that_a_call_of_that_size_gives(case):
    spec, wanted = case.problem().spec, replace(case, m=777, n=392, k=520).problem().spec
    assert resized(spec, 777, 392, 520) == wanted
    if not case.experts:
        assert resized(spec.transposed(), 392, 777, 520) == wanted.transposed()


@pytest.mark.parametrize("block_scaled", [False, True])
def test_a_resized_gate_keeps_both_halves(block_scaled):
    case = replace(LAYER, dtype="e4m3", activation="swiglu", bias=True, block_scaled=block_scaled)
    before, after = (one.problem().spec for one in (case, replace(case, m=777, n=384, k=528)))
    assert resized(before, 777, 384, 528) == after
    saving = [
        replace(spec, z_out=Operand(spec.d.dtype, Layout.dense((spec.m, 2 * spec.n))))
        for spec in (before, after)
    ]
    assert resized(saving[0], 777, 384, 528) == saving[1]


def test_nothing_compiles_after_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path))
    linked = []
    monkeypatch.setattr(pytest.importorskip("gemm.torch.native"), "library", linked.append)
    monkeypatch.setattr(compiler, "_compile", lambda program: (b"code", str(os.getpid())))
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "warm",
                "--backend",
                "sm90",
                "--card",
                "h100",
                "--dtype",
                "bf16",
                "--layout",
                "rc",
                "--bias",
                "--json",
            ]
        )
    report = json.loads(capsys.readouterr().out)
    assert [kind["type"] for kind in report["kinds"]] == ["bf16 rc bias"]
    assert (report["native_module"], len(linked)) == ("built", 2)
    compilers = [cache.read(path.stem).partition(b"\0")[0] for path in tmp_path.glob("kernels/*/*")]
    assert report["kernels"] == len(compilers)
    assert str(os.getpid()).encode() not in compilers
    backend = find_backend("sm90")
    for case in others(Case("", 1, 2048, 2048, bias=True), backend, 40):
        assert all(map(compiler.is_cached, chosen(case, backend, backend.cards()["h100"]))), case


def test_the_command_reports_a_kernel_that_fails_and_a_process_that_is_killed():
    absent = Compilation(Program(compiler.KERNELS / "absent.cu", "absent", "sm_80"))
    with pytest.raises(gemm.DeviceError, match="no kernel source"):
        catalogue.compile_all([absent])
    with pytest.raises(gemm.DeviceError, match="was killed"):
        catalogue.compile_all([functools.partial(signal.raise_signal, signal.SIGKILL)])


def test_the_command_lists_the_products_of_a_fused_mlp(monkeypatch):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    listed, run, build = [], [], (reference := find_backend("reference")).build
    monkeypatch.setattr(catalogue, "SIDE", 24)
    monkeypatch.setattr(warm, "_warm_kinds", lambda kinds, _: (listed.extend(kinds), ""))
    monkeypatch.setattr(reference, "build", lambda spec, *rest: run.append(spec) or build(spec, *rest))
    with pytest.raises(SystemExit, match="0"):
        main(["warm", "--card", "h100"])

    config = llama.LlamaConfig(hidden_size=24, intermediate_size=24, num_attention_heads=1)
    mlp, x = gemm.torch.convert(llama.LlamaMLP(config).bfloat16()), torch.ones(24, 24).bfloat16()
    mlp(x.requires_grad_()).backward(x)
    with torch.no_grad():
        mlp(x)
    gated = {spec for spec in run if spec.activation}
    assert len(gated) == 3
    assert gated <= {kind.problem.spec for kind in listed}


@pytest.mark.parametrize(
    ("dtype", "card", "backends"),
    [("fp32", "h100", ["sm90", "sm80"]), ("fp32", "b200", ["sm80"]), ("tf32", "h100", ["sm90"])],
)
def test_a_kind_is_warmed_on_each_backend_that_serves_some_size_of_it(dtype, card, backends):
    spec = replace(LAYER, m=2048, dtype=dtype).problem().spec
    orders = catalogue.orders_at_any_size(places(None, None, card), spec)
    assert [order[0].backend.name for order in orders] == backends


def test_a_backend_with_no_gates_is_warmed_without_them(monkeypatch):
    able = (backend := find_backend("sm80")).capabilities
    monkeypatch.setattr(backend, "capabilities", replace(able, features=able.features - {"swiglu"}))
    kinds = list(catalogue.mlp_kinds([replace(LAYER, activation="swiglu")], None))
    assert len(kinds) == 3
    assert catalogue.listed(kinds, places("sm80", None, "a100")) == ([], [])


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--backend reference", "--card h100"),
        ("--card h1000", "choose from a100"),
        ("--card NVIDIA-A100 --backend sm90", "sm90 has no plans for card a100; it has for h100"),
        ("--card h100 --device cpu", "give --card for an absent card"),
        ("--shape 8x8x8 --ragged", "with no shapes"),
        ("--backend sm90 --card h100 --dtype fp64", "does not multiply fp64"),
    ],
)
def test_the_command_says_why_it_has_nothing_to_compile(capsys, line, advice):
    with pytest.raises(SystemExit, match="2"):
        main(["warm", *line.split()])
    assert advice in capsys.readouterr().err


@pytest.mark.gpu
def test_a_cache_that_was_filled_from_a_data_sheet_serves_the_card(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path))
    line = "-m gemm warm --card h100 --dtype bf16 --layout cr"
    subprocess.run([sys.executable, *line.split()], check=True)
    script = """if True:
        import gemm, torch
        from gemm_nvidia_common import compiler
        compiler._compile = None
        for m in (16, 48, 256, 1040, 4096):
            a, b = (torch.ones(2048, side, dtype=torch.bfloat16, device="cuda") for side in (m, 2048))
            assert (gemm.matmul(a.T, b) == 2048).all()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "n"), [(None, 2048), ("swiglu", 2048), ("swiglu", 2064)])
@pytest.mark.parametrize("name", ["sm80", "sm90"])
def test_it_holds_the_kernels_for_packed_weights_at_other_sizes(name, activation, n):
    backend, case = find_backend(name), replace(LAYER, dtype="bf16,int4", activation=activation, n=n)
    card = backend.cards()[CARDS[name]]
    listed = {one.program for one in backend.catalogue(case.problem().in_order_of(backend, card).spec, card)}
    for other in others(case, backend, 60):
        spec = replace(other, n=4 * other.n + n % 64).problem().in_order_of(backend, card).spec
        launches = backend.design(spec, backend.configs(spec, card, {})[0], card).launches
        assert {one.program for one in launches} <= listed, other
