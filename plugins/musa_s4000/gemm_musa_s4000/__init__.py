"""The MTT S4000: gemm's own kernel, and muBLAS to race it against."""

from gemm.contract import Backend, hookimpl
from gemm_musa_s4000.backend import Musa
from gemm_musa_s4000.mublas import Mublas

__all__ = ["gemm_backends"]


@hookimpl
def gemm_backends() -> list[Backend]:
    return [Musa(), Mublas()]
