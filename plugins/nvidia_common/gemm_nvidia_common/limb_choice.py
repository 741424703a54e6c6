"""Whether true fp32 can be multiplied in limbs, and whether that beats FMAs, by the card's rates."""

from __future__ import annotations

import math

from gemm import DType, Spec
from gemm.contract import Roofline
from gemm_kit import round_up
from gemm_nvidia_common.limbs import LIMB_BYTES, LIMB_PRODUCTS, LIMB_STEP, limb_bytes
from gemm_nvidia_common.sections import MOST_LIMB_BYTES, Sections

#: The shares of the peaks that kernels reach on an H200: of the tensor cores, the FMA units and memory.
_TENSOR_SHARE, _FMA_SHARE, _MEMORY_SHARE = 0.72, 0.72, 0.8
#: By how many seconds the two launches' fixed costs exceed those of the FMA kernel.
_START = 2e-6
#: The shortest side of a tile.
_SIDE = 64

_TOO_SMALL = "splitting fp32 for the tensor cores does not pay at this size"


def obstacle_to_limbs(spec: Spec) -> str | None:
    if spec.offsets or spec.pairs_columns or spec.block_a or spec.block_b:
        return "it takes no experts, gates or block scales in true fp32"
    if not Sections(spec).fit:
        return f"at this K, the limbs of fp32 would take over {MOST_LIMB_BYTES >> 30} GiB of scratch memory"
    return None


def case_for_fmas(spec: Spec, roofline: Roofline | None) -> str | None:
    """Why a kernel that uses FMAs should have this product."""
    if spec.batch_invariant:
        return "under batch_invariant, the way in which fp32 is multiplied cannot depend on M"
    if not roofline:
        return "this device has no rates by which to tell that splitting fp32 pays"
    if not _pays(spec, roofline):
        return _TOO_SMALL
    return obstacle_to_limbs(spec) or (None if _pays(Sections(spec).largest, roofline) else _TOO_SMALL)


def _pays(spec: Spec, roofline: Roofline) -> bool:
    return _in_limbs(spec, roofline) < _by_fmas(spec, roofline)


def _in_limbs(spec: Spec, roofline: Roofline) -> float:
    padded = math.prod(
        (*spec.batch, round_up(spec.m, _SIDE), round_up(spec.n, _SIDE), round_up(spec.k, LIMB_STEP))
    )
    multiplying = 2 * LIMB_PRODUCTS * padded / (_TENSOR_SHARE * roofline.flops["bf16"])
    limbs, bandwidth = limb_bytes(spec), _MEMORY_SHARE * roofline.bytes_per_second
    splitting = limbs * (1 + DType.fp32.itemsize / LIMB_BYTES) / bandwidth
    return _START + splitting + max(multiplying, (limbs + spec.d.nbytes) / bandwidth)


def _by_fmas(spec: Spec, roofline: Roofline) -> float:
    moved = spec.a.nbytes + spec.b.nbytes + spec.d.nbytes
    multiplying = spec.flops / (_FMA_SHARE * roofline.flops["fp32"])
    return max(multiplying, moved / (_MEMORY_SHARE * roofline.bytes_per_second))
