"""What a backend for any vendor's GPU can use: launches as data, the schedule, the epilogue and choices."""

from gemm_kit import cache
from gemm_kit.choices import (
    FLOATS,
    LISTED,
    band_fields,
    cheapest,
    rule_checker,
    variants_sharing,
    with_defaults,
)
from gemm_kit.epilogue import (
    Product,
    epilogue_arguments,
    epilogue_parameters,
    strided_argument,
    sum_type,
    terms,
)
from gemm_kit.families import by_family
from gemm_kit.fingerprint import fingerprint_with_kit
from gemm_kit.halves import GATE_FEATURES, arguments_type, half, half_addresses, output_addresses, outputs
from gemm_kit.launch import Address, Argument, Descriptor, Launch, Scalar, Struct, pack
from gemm_kit.lazy_list import LazyList
from gemm_kit.names import input_parameters, kernel_name, macros
from gemm_kit.processes import in_processes, usable_cores
from gemm_kit.program import HEADERS, Program
from gemm_kit.schedule import (
    batch_axes,
    ceil_div,
    check_count,
    divisor,
    k_ranges_argument,
    round_up,
    schedule_argument,
)
from gemm_kit.structs import StructType

__all__ = [
    "FLOATS",
    "GATE_FEATURES",
    "HEADERS",
    "LISTED",
    "Address",
    "Argument",
    "Descriptor",
    "Launch",
    "LazyList",
    "Product",
    "Program",
    "Scalar",
    "Struct",
    "StructType",
    "arguments_type",
    "band_fields",
    "batch_axes",
    "by_family",
    "cache",
    "ceil_div",
    "cheapest",
    "check_count",
    "divisor",
    "epilogue_arguments",
    "epilogue_parameters",
    "fingerprint_with_kit",
    "half",
    "half_addresses",
    "in_processes",
    "input_parameters",
    "k_ranges_argument",
    "kernel_name",
    "macros",
    "output_addresses",
    "outputs",
    "pack",
    "round_up",
    "rule_checker",
    "schedule_argument",
    "strided_argument",
    "sum_type",
    "terms",
    "usable_cores",
    "variants_sharing",
    "with_defaults",
]
