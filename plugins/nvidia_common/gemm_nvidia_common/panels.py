"""The host's side of `panel.cuh`."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from gemm import Layout, Operand
from gemm_kit import Address, Struct, StructType, batch_axes, round_up
from gemm_nvidia_common.compiler import KERNELS
from gemm_nvidia_common.tensor_maps import input_map

SWIZZLE_BYTES = 128

_INPUT = StructType(KERNELS / "panel.cuh", "Input")


@dataclass(frozen=True)
class Panel:
    """One operand's part of a slab, in one block."""

    #: The lines that the block multiplies.
    needed: int
    k_major: bool
    #: Blocks that need the same lines, and that each load a share.
    sharers: int
    itemsize: int
    #: False if a tile may start at any line, so that none is known to be the one at the edge.
    on_grid: bool = True
    #: At 2, the first half of its lines are a gate's, and the second half are the same lines of up.
    halves: int = 1
    #: Whether it is loaded through `PanelShare::window`, for which it must be MN-major.
    in_windows: bool = False

    @property
    def slab_k(self) -> int:
        return SWIZZLE_BYTES // self.itemsize

    @property
    def lines(self) -> int:
        """Each block's share of a K-major panel is whole swizzle atoms. An MN-major one is whole boxes."""
        return round_up(self.needed, 8 * self.sharers if self.k_major else self.slab_k)

    @property
    def half(self) -> Panel:
        """What is loaded from each `Input`."""
        return self if self.halves == 1 else replace(self, needed=self.needed // 2, halves=1)

    @property
    def is_gapless(self) -> bool:
        """Whether the up half starts right after the needed lines of the gate's, as an MMA takes them."""
        return self.halves == 1 or 2 * self.half.lines == self.needed

    @functools.lru_cache(maxsize=1024)  # noqa: B019 - a panel is a value. A weight's is the same for most M
    def argument(self, by_k: Operand, address: Address, readers: int = 1) -> Struct:
        """An `Input`, for A or for B transposed. A box is one block's share, as `PanelShare` walks it."""
        lines = by_k.layout.rows
        box_rows = (self.lines if self.k_major else self.slab_k) // self.sharers
        edge_lines = ((lines - 1) % self.needed + 1) % box_rows if self.k_major and self.on_grid else 0
        operand = by_k if self.k_major else by_k.transposed()
        if self.in_windows:
            layout, pitch = operand.layout, operand.layout.pitch("r") or 0
            windows = Layout((layout.rows, self.slab_k, lines), (pitch, pitch, 1), layout.alignment)
            operand = replace(operand, layout=windows)
        return _INPUT(
            map=input_map(operand, address, (self.slab_k, box_rows)),
            edge_map=input_map(operand, address, (self.slab_k, edge_lines)),
            lines=lines,
            edge_lines=edge_lines,
            batched=[stride != 0 for stride in batch_axes(by_k.layout.strides[:-2], 0)],
            readers=readers,
        )
