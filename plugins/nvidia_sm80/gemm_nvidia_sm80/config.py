"""The choices that make one sm80 kernel and its launch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from gemm_kit import ceil_div, rule_checker

require = rule_checker("sm80")


@dataclass(frozen=True)
class Config:
    """A field that the chosen kernel does not use keeps its default."""

    #: A block's tile, whose sides are powers of two from 16 to 256. In the other two kernels, a thread's.
    tile_m: int
    tile_n: int
    #: The block's warps, down and across.
    warps_m: int = 0
    warps_n: int = 0
    #: How deep a stage is, in bytes of K: 32, 64 or 128.
    step_bytes: int = 0
    #: The length of the ring. In the thin kernel, the loads that a thread has in flight for each line.
    stages: int = 0
    #: Blocks that must fit on one SM, which bounds their registers and shared memory.
    blocks_per_sm: int = 0
    #: Parts that K is cut into. Their sums go to scratch memory, and a second launch adds them.
    parts: int = 1
    #: For true FP32, the rows of a warp's grid of lanes: 4 or 8. The tensor cores have 8.
    lanes_m: int = 0
    #: Through shared memory in 16-byte vectors, or straight from registers.
    store: Literal["vector", "direct"] = "direct"
    #: The width of a band of tiles, and whether bands run down M instead of along N. In the thin kernel,
    #: `down` says that A is the matrix and B the vectors.
    band: int = 0
    down: bool = False
    #: Copy A and B to aligned scratch memory even where cp.async could read them as they are.
    repack: bool = False
    #: Programmatic dependent launch, on the cards that have it.
    start_early: bool = True
    #: For true FP32, the K-major factors to transpose into scratch memory first.
    turn: Literal["none", "a", "b", "ab"] = "none"
    #: Multiply true FP32 on the tensor cores, as bf16 limbs.
    limbs: bool = False
    #: The general kernel, that for a matrix times a few vectors, or that for a batch of tiny matrices.
    kernel: Literal["tiled", "thin", "tiny"] = "tiled"
    #: Of a block of the thin or the tiny kernel.
    threads: int = 0
    #: The threads of the thin kernel that share a sum.
    team: int = 0
    #: The products that a block of the tiny kernel takes.
    products: int = 0


_DEFAULTS = {field.name: field.default for field in fields(Config)}


def check_unused(given: Mapping[str, Any], kernel: str, used: Collection[str]) -> None:
    """Refuse a field that the kernel would ignore, unless it has its default."""
    for name in sorted(given.keys() - {"kernel", "start_early", "tile_m", "tile_n", *used}):
        require(given[name] == _DEFAULTS[name], f"the {kernel} kernel has no use for {name}")


def check_parts(parts: int, k: int, step_k: int) -> None:
    require(not k or parts <= ceil_div(k, step_k), f"K = {k} is too short for {parts} parts")
