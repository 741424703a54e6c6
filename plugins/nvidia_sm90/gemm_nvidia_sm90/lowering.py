"""From the caller's product to the one that the kernel sees. All NVIDIA backends share this."""

from gemm_nvidia_common.lowering import MAX_PARTIAL_BYTES, Lowered, lower, partial_bytes

__all__ = ["MAX_PARTIAL_BYTES", "Lowered", "lower", "partial_bytes"]
