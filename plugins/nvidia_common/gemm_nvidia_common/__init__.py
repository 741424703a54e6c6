"""What NVIDIA backends share: launches as data, NVRTC and its cache, the devices, and kernel headers."""

from gemm_nvidia_common.backend import Design, NvidiaBackend
from gemm_nvidia_common.compiler import Binary, Program, compile_cubin, compile_ptx
from gemm_nvidia_common.cuda_device import CudaDevice, open_cuda
from gemm_nvidia_common.devices import open_nvidia
from gemm_nvidia_common.epilogue import (
    Product,
    epilogue_arguments,
    epilogue_parameters,
    finish_launch,
    sum_type,
)
from gemm_nvidia_common.launch import (
    Address,
    Card,
    Launch,
    MapElement,
    NvidiaDevice,
    Scalar,
    Struct,
    TensorMap,
    wait_parameters,
)
from gemm_nvidia_common.lowering import Lowered, lower
from gemm_nvidia_common.repack import Repacking
from gemm_nvidia_common.schedule import batch_axes, ceil_div, check_count, round_up, schedule_argument
from gemm_nvidia_common.tensor_maps import input_map, output_map, storable_order

__all__ = [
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
    "Product",
    "Program",
    "Repacking",
    "Scalar",
    "Struct",
    "TensorMap",
    "batch_axes",
    "ceil_div",
    "check_count",
    "compile_cubin",
    "compile_ptx",
    "epilogue_arguments",
    "epilogue_parameters",
    "finish_launch",
    "input_map",
    "lower",
    "open_cuda",
    "open_nvidia",
    "output_map",
    "round_up",
    "schedule_argument",
    "storable_order",
    "sum_type",
    "wait_parameters",
]
