"""What NVIDIA backends share: NVRTC, the devices, TMA and kernel headers, with the kit's commonest names."""

from gemm_kit import (
    Address,
    Launch,
    Product,
    Program,
    Scalar,
    Struct,
    batch_axes,
    ceil_div,
    check_count,
    epilogue_arguments,
    epilogue_parameters,
    round_up,
    schedule_argument,
    sum_type,
)
from gemm_nvidia_common.backend import CAPABILITIES, Design, NvidiaBackend
from gemm_nvidia_common.card import Card, NvidiaDevice, wait_parameters
from gemm_nvidia_common.compiler import Binary, compile_cubin, compile_ptx
from gemm_nvidia_common.cuda_device import CudaDevice, open_cuda
from gemm_nvidia_common.devices import open_emulator, open_nvidia
from gemm_nvidia_common.emulation_limit import check_emulable
from gemm_nvidia_common.experts import (
    EXPERT_FEATURES,
    check_groups,
    expert_parameters,
    experts_argument,
    likely_depth,
    likely_load,
    likely_loads,
    likely_strides,
    most_jobs,
    table_bytes,
    table_entries,
)
from gemm_nvidia_common.finish import finish_launch
from gemm_nvidia_common.limbs import (
    LIMB_PRODUCTS,
    LIMBS,
    as_limbs,
    is_true_fp32,
    originals_argument,
)
from gemm_nvidia_common.listings import resources
from gemm_nvidia_common.lowering import PLAIN_FIELDS, Lowered, filling_parts, lower, lower_in_place
from gemm_nvidia_common.panels import SWIZZLE_BYTES, Panel
from gemm_nvidia_common.ptx_types import mma_types
from gemm_nvidia_common.repack import Repacking
from gemm_nvidia_common.scale_lines import check_block_scales, scale_arguments, scale_parameters
from gemm_nvidia_common.slices import (
    SLICE_BYTES,
    Store,
    output_maps,
    output_order,
    saved_maps,
    shared_store_paths,
    store_paths,
)
from gemm_nvidia_common.tensor_maps import MapElement, TensorMap, input_map, output_map, storable_order
from gemm_nvidia_common.weights import (
    WEIGHT_FEATURES,
    WEIGHT_PAIRS,
    WEIGHT_RECIPES,
    Weights,
    packed_input,
    weight_orders,
)

__all__ = [
    "CAPABILITIES",
    "EXPERT_FEATURES",
    "LIMBS",
    "LIMB_PRODUCTS",
    "PLAIN_FIELDS",
    "SLICE_BYTES",
    "SWIZZLE_BYTES",
    "WEIGHT_FEATURES",
    "WEIGHT_PAIRS",
    "WEIGHT_RECIPES",
    "Address",
    "Binary",
    "Card",
    "CudaDevice",
    "Design",
    "Launch",
    "Lowered",
    "MapElement",
    "NvidiaBackend",
    "NvidiaDevice",
    "Panel",
    "Product",
    "Program",
    "Repacking",
    "Scalar",
    "Store",
    "Struct",
    "TensorMap",
    "Weights",
    "as_limbs",
    "batch_axes",
    "ceil_div",
    "check_block_scales",
    "check_count",
    "check_emulable",
    "check_groups",
    "compile_cubin",
    "compile_ptx",
    "epilogue_arguments",
    "epilogue_parameters",
    "expert_parameters",
    "experts_argument",
    "filling_parts",
    "finish_launch",
    "input_map",
    "is_true_fp32",
    "likely_depth",
    "likely_load",
    "likely_loads",
    "likely_strides",
    "lower",
    "lower_in_place",
    "mma_types",
    "most_jobs",
    "open_cuda",
    "open_emulator",
    "open_nvidia",
    "originals_argument",
    "output_map",
    "output_maps",
    "output_order",
    "packed_input",
    "resources",
    "round_up",
    "saved_maps",
    "scale_arguments",
    "scale_parameters",
    "schedule_argument",
    "shared_store_paths",
    "storable_order",
    "store_paths",
    "sum_type",
    "table_bytes",
    "table_entries",
    "wait_parameters",
    "weight_orders",
]
