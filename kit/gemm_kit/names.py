"""What a kernel is called, and the macros that tell it of A and B."""

from __future__ import annotations

from collections.abc import Mapping

from gemm import Spec


def kernel_name(
    backend: str, spec: Spec, k_major: tuple[bool, bool], tile: tuple[int, int, int], *marks: str
) -> str:
    """What profilers show, such as sm90_bf16_fp32_rc_128x256x64_s4: types, orders, tile and any marks.

    `k_major` says for A and for B whether the kernel takes K as the contiguous axis.
    """
    a, b = spec.a.dtype, spec.b.dtype
    inputs = "tf32" if spec.precision == "tf32" else f"{a}" if a is b else f"{a}{b}"
    if bool(spec.a.packing) != bool(spec.b.packing):
        inputs = "".join(spec.formats.pair)
    orders = ("r" if k_major[0] else "c") + ("c" if k_major[1] else "r")
    words = [backend, inputs, f"{spec.d.dtype}", orders, "{}x{}x{}".format(*tile), *marks]
    words += ["grouped" * spec.has_row_groups, "groupedk" * spec.groups_along_k, "gather" * bool(spec.rows)]
    if spec.pairs_columns:
        words += [spec.activation or "halves", "gradient" * bool(spec.z_in), "z" * bool(spec.z_out)]
    return "_".join(filter(None, words))


def input_parameters(spec: Spec, k_major: tuple[bool, bool]) -> dict[str, object]:
    """The macros for the traits of A and of B. An element is one of the types in `types.cuh`."""
    return {
        "GEMM_A_ELEMENT": spec.a.dtype,
        "GEMM_B_ELEMENT": spec.b.dtype,
        "GEMM_A_K_MAJOR": k_major[0],
        "GEMM_B_K_MAJOR": k_major[1],
    }


def macros(values: Mapping[str, object]) -> dict[str, object]:
    """The same values, with GEMM_ before each name."""
    return {f"GEMM_{name}": value for name, value in values.items()}
