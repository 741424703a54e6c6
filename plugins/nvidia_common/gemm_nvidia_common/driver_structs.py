"""A launch's configuration and its tensor maps, as the driver takes them."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from gemm_kit import Launch
from gemm_nvidia_common.driver import call, driver
from gemm_nvidia_common.tensor_maps import TensorMap


def launch_config(launch: Launch) -> Any:
    bindings = driver()
    config = bindings.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    attributes = []
    if launch.cluster != (1, 1, 1):
        attributes.append(cluster := bindings.CUlaunchAttribute())
        cluster.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster
    if launch.starts_early:
        attributes.append(early := bindings.CUlaunchAttribute())
        early.id = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def encode(description: TensorMap, address: int) -> bytes:
    element, *boxing = _boxing(
        description.element, description.box, description.swizzle_bytes, description.promotion_bytes
    )
    extents, strides = map(_wide, (description.extents, description.byte_strides))
    encoded = call("cuTensorMapEncodeTiled", element, len(extents), address, extents, strides, *boxing)
    return ctypes.string_at(encoded.getPtr(), TensorMap.size)


@functools.lru_cache(maxsize=64)
def _wide(numbers: tuple[int, ...]) -> list[Any]:
    return list(map(driver().cuuint64_t, numbers))


@functools.lru_cache(maxsize=1024)
def _boxing(element: str, box: tuple[int, ...], swizzle_bytes: int, promotion_bytes: int) -> tuple[Any, ...]:
    """The arguments that do not depend on the tensor's size."""
    bindings = driver()
    swizzle = f"{swizzle_bytes}B" if swizzle_bytes else "NONE"
    promotion = f"L2_{promotion_bytes}B" if promotion_bytes else "NONE"
    return (
        getattr(bindings.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element.upper()}"),
        [bindings.cuuint32_t(side) for side in box],
        [bindings.cuuint32_t(1) for _ in box],
        bindings.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(bindings.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        getattr(bindings.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{promotion}"),
        bindings.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
