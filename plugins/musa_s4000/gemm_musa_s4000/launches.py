"""The launch for a spec under a configuration."""

from __future__ import annotations

import math
from pathlib import Path

from gemm import DType, Operand, Spec
from gemm_kit import (
    Launch,
    Product,
    Program,
    arguments_type,
    ceil_div,
    check_count,
    epilogue_arguments,
    epilogue_parameters,
    half_addresses,
    input_parameters,
    kernel_name,
    schedule_argument,
    strided_argument,
)
from gemm_musa_s4000.config import STEP_K, Config, factor_lines, k_major

KERNELS = Path(__file__).parent / "kernels"
#: mcc's default, mp_21, has no MMA.
TARGET = "mp_22"

_BUILTINS = {DType.fp16: "__musa_fmma_m32n32k16_mma", DType.bf16: "__musa_bfmma_m32n32k16_mma"}


def launch_for(spec: Spec, config: Config) -> Launch:
    a, b = factor_lines(spec)
    product = Product.of(spec)
    grid = (ceil_div(spec.m, config.tile), ceil_div(spec.sum_columns, config.tile))
    orders = k_major(spec)
    arguments = arguments_type(KERNELS / "shape.muh", spec)(
        a=strided_argument(a, product.addresses["a"]),
        b=[strided_argument(b, address) for address in half_addresses(spec, product.addresses, "b")],
        epilogue=epilogue_arguments(product),
        schedule=schedule_argument(*grid, spec.batch, config.band, runs_down=False),
        k=check_count("K", spec.k),
    )
    parameters: dict[str, object] = {
        "GEMM_TILE": config.tile,
        "GEMM_WMMA": int(config.mma == "wmma"),
        "GEMM_BUILTIN": _BUILTINS[spec.a.dtype],
        "GEMM_STAGES": config.stages,
        "GEMM_SHARED_BYTES": config.shared_bytes,
        "GEMM_A_ALIGNED": is_aligned(a),
        "GEMM_B_ALIGNED": is_aligned(b),
        **input_parameters(spec, orders),
        **epilogue_parameters(spec, in_pairs=False),
    }
    name = kernel_name(
        "musa", spec, orders, (config.tile, config.tile, STEP_K), config.mma, f"s{config.stages}"
    )
    return Launch(
        Program.of(KERNELS / "gemm.mu", name, TARGET, parameters),
        grid=(check_count("the number of blocks", math.prod((*grid, *spec.batch))), 1, 1),
        block=(config.threads, 1, 1),
        arguments=(arguments,),
        shared_bytes=config.shared_bytes,
    )


def is_aligned(operand: Operand) -> bool:
    return operand.layout.direct_order(operand.dtype.itemsize) is not None
