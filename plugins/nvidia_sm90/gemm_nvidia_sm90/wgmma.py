"""The text of a kernel's one wgmma instruction. Inline assembly needs each register spelled out."""

from __future__ import annotations

from gemm import DType
from gemm_nvidia_common import mma_types
from gemm_nvidia_sm90.traits import Traits

_K_BYTES = 32


def wgmma_parameters(traits: Traits, tile_n: int) -> dict[str, str]:
    """The macros of `wgmma.cuh`. The operands are the sums, A, B, and whether to accumulate."""
    tile_n //= traits.halves if traits.weights else 1
    count = tile_n // 2
    a = [f'"r"(a[{i}])' for i in range(4)] if traits.weights else ['"l"(a)']
    b = count + len(a)
    is_integer = traits.a_type is DType.int8
    shape = f"m64n{tile_n}k{_K_BYTES // traits.a_type.itemsize}"
    types = ".".join(mma_types(traits.a_type, traits.b_type))
    operands = [_vector(0, count), _vector(count, b) if traits.weights else f"%{count}", f"%{b}", "p"]
    if not is_integer:
        operands += ["1", "1"]  # neither operand is negated
    if traits.a_type.itemsize == 2:
        in_memory = [traits.b_k_major] if traits.weights else [traits.a_k_major, traits.b_k_major]
        operands += [str(int(not k_major)) for k_major in in_memory]
    instruction = f"wgmma.mma_async.sync.aligned.{shape}.{types} {', '.join(operands)};"
    constraint = "+r" if is_integer else "+f"
    return {
        "GEMM_WGMMA_TEXT": f'"{{ .reg .pred p; setp.ne.u32 p, %{b + 1}, 0; {instruction} }}"',
        "GEMM_WGMMA_SUMS(sums)": ", ".join(f'"{constraint}"(sums[{i}])' for i in range(count)),
        "GEMM_WGMMA_A(a)": ", ".join(a),
    }


def _vector(first: int, end: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(first, end)) + "}"
