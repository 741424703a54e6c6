"""The cases of a backend's quantiser. They multiply nothing, and each names its example in `about`."""

from __future__ import annotations

from gemm import InvalidInput
from gemm.contract import Backend, Device, Quantization
from gemm.runtime.quantizers import built
from gemm.verification.quantizers import difference, hard_values, jobs
from gemm_conformance.case import Case
from gemm_conformance.catalogue.scope import Cases, Scope
from gemm_conformance.certificate import Failure


def cases(scope: Scope) -> Cases:
    for name, job in jobs(scope.backend, scope.device):
        layout = job.x.layout
        yield Case(
            "quantizers", layout.rows, 1, layout.columns, job.x.dtype, procedure="quantize", about=name
        )


def job_of(case: Case, backend: Backend, device: Device) -> Quantization:
    if not (job := dict(jobs(backend, device)).get(case.about)):
        raise InvalidInput(f"no example of quantising is called {case.about!r}; copy the case from a report")
    return job


def run(case: Case, scope: Scope) -> str:
    """Raises `Failure`, or gives the kernel's name."""
    job = job_of(case, scope.backend, scope.device)
    kernel = built(job, scope.backend, scope.device)
    x = hard_values(job.x.layout.shape, job.x.dtype, case.seed)
    if detail := difference(job, kernel, scope.device, x):
        raise Failure("wrong", detail)
    return kernel.name
