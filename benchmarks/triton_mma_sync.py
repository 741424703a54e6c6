"""The peer of sm80's 16-bit kernels on a card that has wgmma: Triton, held to mma.sync, at its best tile."""

import os

os.environ["DISABLE_MMA_V3"] = "1"

import itertools
import statistics

import torch
import triton
import triton.language as tl

import gemm

SIZES = (4096, 8192)
#: Rows, columns, depth and warps.
TILES = ((128, 256, 64, 8), (256, 128, 64, 8), (128, 128, 64, 4), (128, 128, 32, 4), (128, 256, 32, 8))
STAGES = (3, 4)
ROUNDS = 12


@triton.jit
def square_product(
    a, b, d, size: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr
):
    """Row-major A times column-major B, with tiles in bands of eight."""
    band, place = tl.program_id(0) // (8 * size // columns), tl.program_id(0) % (8 * size // columns)
    m = (band * 8 + place % 8) * rows + tl.arange(0, rows)
    n = place // 8 * columns + tl.arange(0, columns)
    a += m[:, None] * size + tl.arange(0, depth)[None, :]
    b += n[None, :] * size + tl.arange(0, depth)[:, None]
    sums = tl.zeros((rows, columns), tl.float32)
    for k in range(0, size, depth):
        sums = tl.dot(tl.load(a + k), tl.load(b + k), sums)
    tl.store(d + m[:, None] * size + n[None, :], sums.to(tl.bfloat16))


def with_triton(tile, stages):
    def multiply(a, b, d):
        size, (rows, columns, depth, warps) = len(a), tile
        kernel = square_product[(size * size // (rows * columns),)](
            a, b, d, size, rows, columns, depth, num_warps=warps, num_stages=stages
        )
        if "wgmma" in kernel.asm["ptx"]:
            raise SystemExit("this Triton ignores DISABLE_MMA_V3")

    return multiply


def times(contestants, size):
    """Each one's median in ms, from one race. The sets of operands together exceed twice an H100's L2."""
    sets = [[torch.randn(size, size, device="cuda").bfloat16() for _ in "ab"] for _ in range(4)]
    graphs = []
    for multiply in contestants:
        d, graph = torch.empty_like(sets[0][0]), torch.cuda.CUDAGraph()
        multiply(sets[0][0], sets[0][1].T, d)
        with torch.cuda.graph(graph):
            for a, b in sets * (2 if size <= 4096 else 1):
                multiply(a, b.T, d)
        graphs.append((graph, d.fill_(torch.nan), []))
    for turn in range(ROUNDS):
        for graph, _, samples in graphs[:: (-1) ** turn]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record(), graph.replay(), end.record(), end.synchronize()
            samples.append(start.elapsed_time(end) / (8 if size <= 4096 else 4))
    wanted = sets[-1][0].float() @ sets[-1][1].T.float()
    for _, d, _ in graphs:
        if not torch.allclose(d.float(), wanted, rtol=2**-7, atol=0.05):
            raise SystemExit("a timed output is wrong")
    return [statistics.median(samples) for _, _, samples in graphs]


def main() -> None:
    print(torch.cuda.get_device_name(), "and Triton", triton.__version__)
    peers = list(itertools.product(TILES, STAGES))
    for size in SIZES:
        contestants = [lambda a, b, d: gemm.matmul(a, b, out=d, backend="sm80")]
        ours, *theirs = times(contestants + [with_triton(*peer) for peer in peers], size)
        best, peer = min(zip(theirs, peers, strict=True))
        rate, peer_rate = (2 * size**3 / time / 1e9 for time in (ours, best))
        print(f"{size}³: {rate:.0f} TFLOPS, against {peer_rate:.0f} at {peer}: {best / ours:.3f}×")


if __name__ == "__main__":
    main()
