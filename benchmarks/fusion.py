"""What fusing is worth: SwiGLU and experts against `torch.compile`, a Llama's MLP, and FP8 layers.

python benchmarks/fusion.py [swiglu] [training] [fp8] [experts]
"""

import copy
import sys

import llama
import torch
from experts_layer import experts
from graph_race import is_near, race_graphs, rotating
from serving_peers import dense_sets
from transformers.models.llama.modeling_llama import LlamaMLP

import gemm.torch
from gemm_tools.bench.suite import DEFAULT_SUITE, read_suite

TOKENS = 2048
#: N and K.
FP8_LAYER = (4096, 7168)
#: The peers round the gate's arguments to bf16, as well as its result.
SHARE = 2**-5


def unfused(x, weight):
    gate, up = (x @ weight).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def fused(x, weight):
    return gemm.matmul(x, weight, activation="swiglu")


def swiglu() -> None:
    """In CUDA graphs. The last figure shows what the gate costs on top of gemm's own plain product."""
    compiled = torch.compile(unfused, dynamic=False)
    for case in (case for case in read_suite(DEFAULT_SUITE) if case.group == "gated"):
        sets = dense_sets(case)
        x, weight = (one.float() for one in sets[-1])
        checks = {case.n: is_near(unfused(x, weight), SHARE), 2 * case.n: is_near(x @ weight)}
        compiled(*sets[0])  # outside any capture
        works = [rotating(function, sets) for function in (fused, compiled, gemm.matmul)]
        ours, theirs, plain = race_graphs(works, lambda d, checks=checks: checks[d.shape[-1]](d))
        micros = 1e6 / len(sets)
        print(
            f"SwiGLU {case.shape:18}{ours * micros:8.1f} µs {theirs / ours:6.3f}× torch.compile "
            f"({theirs * micros:.1f} µs), {plain / ours:.3f}× the plain product"
        )


def training() -> None:
    """Both passes of one MLP. Its weights' gradients are checked too."""
    with torch.device("cuda"):
        stock = LlamaMLP(llama.CONFIG).bfloat16()
        x, upstream = torch.randn(2, TOKENS, llama.CONFIG.hidden_size).bfloat16()

    def step(mlp):
        dtype = mlp.up_proj.weight.dtype
        given, of_result = x.to(dtype).detach().requires_grad_(), upstream.to(dtype)
        return lambda: torch.autograd.grad(mlp(given), [given, *mlp.parameters()], of_result)

    wanted = step(copy.deepcopy(stock).float())()
    works = [step(gemm.torch.convert(copy.deepcopy(stock))), step(stock), step(torch.compile(stock))]

    def are_near(gradients):
        pairs = zip(gradients, wanted, strict=True)
        return all((found - true).norm() < 2**-6 * true.norm() for found, true in pairs)

    for work in works:
        work()
    ours, eager, compiled = llama.race_eagerly(works, are_near)
    print(
        f"one MLP trained on {TOKENS} tokens {ours * 1e3:7.3f} ms: "
        f"{eager / ours:.3f}× eager, {compiled / ours:.3f}× torch.compile"
    )


@torch.no_grad()
def fp8() -> None:
    """A layer that quantises its input and multiplies in FP8, in CUDA graphs. Its weights outgrow L2."""
    n, k = FP8_LAYER
    stocks = [torch.nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    layers = [gemm.torch.convert(copy.deepcopy(stock), weights="fp8") for stock in stocks]
    for m in (4096, 16):
        inputs = torch.randn(len(stocks), m, k, device="cuda", dtype=torch.bfloat16)
        rows = gemm.pack(inputs[-1].cpu(), "fp8", group_size=128).dequantize().cuda()
        of_ours = is_near(rows @ layers[-1].matrices()["weight"].dequantize().T)
        of_theirs = is_near(inputs[-1].float() @ stocks[-1].weight.float().T)
        checks = iter((of_ours, of_theirs))  # in the order of the works
        works = [
            rotating(lambda layer, x: layer(x), list(zip(kind, inputs, strict=True)))
            for kind in (layers, stocks)
        ]
        ours, theirs = race_graphs(works, lambda d, checks=checks: next(checks)(d))
        micros = 1e6 / len(stocks)
        print(
            f"FP8 layer {f'{m}x{n}x{k}':15}{ours * micros:8.1f} µs "
            f"{theirs / ours:6.3f}× bf16 F.linear ({theirs * micros:.1f} µs)"
        )


RACES = {"swiglu": swiglu, "training": training, "fp8": fp8, "experts": experts}

if __name__ == "__main__":
    print(torch.cuda.get_device_name(), "and PyTorch", torch.__version__)
    torch.manual_seed(0)
    for name in sys.argv[1:] or RACES:
        RACES[name]()
