"""What a kernel's shape depends on in the product that it sees, whatever the configuration."""

from __future__ import annotations

from dataclasses import dataclass

from gemm import DType, Operand, Spec
from gemm.contract import Order
from gemm.epilogue import sigmoid
from gemm_kit import by_family, half, outputs, terms
from gemm_nvidia_common import (
    LIMBS,
    SLICE_BYTES,
    SWIZZLE_BYTES,
    Store,
    Weights,
    is_true_fp32,
    output_order,
    shared_store_paths,
    storable_order,
    table_entries,
)

WARPGROUP_THREADS = 128
SLICE_REGISTERS = SLICE_BYTES // WARPGROUP_THREADS // 4
PLAIN_REGISTERS = 28  # beside the sums, with no epilogue


@dataclass(frozen=True)
class Traits:
    """Products with equal traits share their kernels' shapes, whatever their sizes."""

    a_type: DType
    b_type: DType
    output: DType
    a_k_major: bool
    b_k_major: bool
    #: Whether the tensor cores sum only a short run of K at a time, which is then added in fp32.
    promoted: bool
    #: D's order if it has one, and the paths that can write it, fastest first.
    d_order: Order | None
    stores: tuple[Store, ...]
    #: Registers that a consumer needs beside its sums, for addresses and for the epilogue.
    working_registers: int
    #: For A and for B, the lines and the slabs of a block that has one scale, if there are such.
    blocks: tuple[tuple[int, int] | None, ...] = (None, None)
    #: The room in the table of a grouped product's experts.
    most_experts: int = 0
    #: What the epilogue needs beyond `working_registers` in a tile of 192 or 256 rows.
    tall_tile_registers: int = 0
    #: The sums behind each element, which are 2 for a gate, and the matrices that the epilogue writes.
    halves: int = 1
    outputs: int = 1
    #: Whether it is a gate's gradient, and whether TMA can then load `z_in` in slices like D's.
    reads_saved: bool = False
    can_load_saved: bool = False
    #: For an A that is packed. `a_type` is then what it is converted to.
    weights: Weights | None = None
    #: Whether the experts' tokens are K, and whether the rows of A are taken by index.
    groups_along_k: bool = False
    gathers: bool = False
    #: For true fp32, the bf16 limbs of each value. A step then fills as many stages.
    limbs: int = 1

    @property
    def has_row_groups(self) -> bool:
        return bool(self.most_experts) and not self.groups_along_k

    @property
    def slab_k(self) -> int:
        return SWIZZLE_BYTES // self.a_type.itemsize


@by_family
def traits_of(spec: Spec, swapped: bool) -> Traits:
    """For a spec whose A and B are ready to load. `swapped` says that it is the transpose of the caller's."""
    blocks = (spec.block_a, spec.block_b and spec.block_b[::-1])
    d_order = output_order(outputs(spec)[0])
    # An expert's tokens start anywhere, so a staged store needs each token to be a line of D.
    is_stageable = not spec.has_row_groups or d_order == ("c" if swapped else "r")
    weights = Weights.of(spec)
    in_limbs = is_true_fp32(spec)
    b_type = DType.bf16 if in_limbs else spec.b.dtype
    return Traits(
        b_type if weights or in_limbs else spec.a.dtype,
        b_type,
        spec.d.dtype,
        a_k_major=bool(weights) or (not spec.groups_along_k and _is_read_in("r", spec.a)),
        b_k_major=not spec.groups_along_k and _is_read_in("c", half(spec, "b")),
        promoted=in_limbs or (spec.b.dtype.is_fp8 and (spec.precision != "fast" or any(blocks))),
        d_order=d_order,
        stores=shared_store_paths(spec) if is_stageable else ("direct",),
        working_registers=_working_registers(spec),
        blocks=tuple(block and (block[0], block[1] // SWIZZLE_BYTES) for block in blocks),
        most_experts=table_entries(spec),
        tall_tile_registers=_tall_tile_registers(spec),
        halves=spec.halves,
        outputs=len(spec.epilogue.outputs),
        reads_saved=bool(spec.z_in),
        can_load_saved=d_order == "r" and not weights and _is_saved_like_d(spec),
        weights=weights,
        groups_along_k=spec.groups_along_k,
        gathers=bool(spec.rows),
        limbs=LIMBS if in_limbs else 1,
    )


def _is_read_in(order: Order, operand: Operand) -> bool:
    """A vector is in both orders, and may be aligned in only one."""
    layout, itemsize = operand.layout, operand.dtype.itemsize
    if layout.is_direct(order, itemsize):
        return True
    return layout.pitch(order) is not None and not layout.direct_order(itemsize)


def _is_saved_like_d(spec: Spec) -> bool:
    """Whether `z_in` can be loaded in slices that match those of D."""
    if not spec.z_in or spec.z_in.dtype.itemsize != 2 or storable_order(half(spec, "z_in")) != "r":
        return False
    if any(term and term.layout.strides[-1] for term in terms(spec).values()):  # these would spill beside it
        return False
    return spec.z_in.layout.unbroadcast().shape == spec.d.layout.unbroadcast().shape


def _working_registers(spec: Spec) -> int:
    """Enough that ptxas does not spill."""
    converts = spec.a.dtype is DType.int8 and spec.d.dtype is not DType.int32
    return PLAIN_REGISTERS + _term_registers(spec) + 8 * (bool(spec.activation) + converts)


def _term_registers(spec: Spec) -> int:
    """For c, and for the vectors: the bias and the scales. A vector costs most if it runs along the row."""
    vectors = [term for slot, term in terms(spec).items() if term and slot != "c"]
    if not vectors and not spec.c:
        return 0
    count = sum(12 * spec.halves if vector.layout.strides[-1] else 2 for vector in vectors)
    if spec.c:
        count += 32 * spec.halves
    if all(terms(spec).values()) and len(spec.epilogue.functions) > 1:
        count += 12  # beside every term, there is just enough for an activation that calls one function
    if len(vectors) > 1 and "tma" not in shared_store_paths(spec):
        count += 16  # threads address D too
    # The terms stay loaded until every output has been rounded.
    return count + SLICE_REGISTERS * (len(spec.epilogue.outputs) - 1)


def _tall_tile_registers(spec: Spec) -> int:
    """By ptxas's logs, these three kinds of epilogue spill without them."""
    has_wide_sigmoid = sigmoid in spec.epilogue.functions and spec.d.dtype.itemsize == 4
    has_many_terms = bool(spec.c) and sum(map(bool, terms(spec).values())) > 2
    has_gated_terms = spec.halves == 2 and any(terms(spec).values())
    return 32 * has_wide_sigmoid + 8 * has_many_terms + 16 * has_gated_terms
