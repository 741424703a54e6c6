"""Every backend of these tests, as a plugin."""

from faulty_declarations import LIES
from faulty_kernels import FAULTS
from faulty_kernels.fatal import Crashes, ExitsQuietly, Hangs
from legitimate_kernels import LEGITIMATE, PECULIAR
from model_backend import Model

from gemm.contract import hookimpl


@hookimpl
def gemm_backends():
    kernels = (*FAULTS, Hangs, Crashes, ExitsQuietly)
    return [
        Model("Model"),
        *(Model(steps.__name__, steps) for steps in kernels),
        *(Model(f"{steps.__name__}WhenFast", steps, fast_only=True) for steps in kernels),
        *(backend(backend.__name__) for backend in LIES),
        *LEGITIMATE,
        *PECULIAR,
    ]
