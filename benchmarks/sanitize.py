"""Run each variant of some backends once, and their gates, routing and quantisers, for a sanitizer to watch.

compute-sanitizer --tool racecheck python benchmarks/sanitize.py sm80 musa
"""

import argparse
from dataclasses import replace

from gemm.contract import Backend, Device
from gemm.epilogue import GATES
from gemm.runtime.registry import find_backend, open_device
from gemm.verification.example import edges_of, examples, variants_on
from gemm_conformance.case import Case
from gemm_conformance.catalogue import catalogue
from gemm_conformance.catalogue.scope import Scope
from gemm_conformance.examination import examine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--device", default="cuda:0")
    options = parser.parse_args()
    for backend in map(find_backend, options.backends):
        device = open_device(backend, options.device)
        print(f"{backend.name}: all {run_variants(backend, device)} variants are exact", flush=True)
        print(f"{backend.name}: {run_others(backend, device)} other kinds of kernel are right", flush=True)


def run_variants(backend: Backend, device: Device) -> int:
    reached: set[str] = set()
    for example in examples(backend, device):
        # One more tile or cluster each way, and a ring that wraps twice.
        sizes = zip(example.shape, edges_of(example.recipe), strict=True)
        shape = tuple(size + edges[-1] for size, edges in sizes)
        for order in "rc" if example.is_block_scaled else "r":
            call = replace(example, shape=shape, scale_order=order)
            if not (verdict := call.verify(call.run(plan := call.plan(device.name)))):
                raise SystemExit(f"{backend.name}: {call} is {verdict}")
            reached |= plan.variants
    if missed := {variant.name for variant in variants_on(backend, device)} - reached:
        raise SystemExit(f"{backend.name}: nothing reached {', '.join(sorted(missed))}")
    return len(reached)


def run_others(backend: Backend, device: Device) -> int:
    """These kernels are no variants, so the conformance suite's first case of each kind stands for them."""
    scope, done = Scope(backend, device, "quick"), set()
    for case in catalogue(backend, device, "quick")[0]:
        if (kind := kind_of(case)) and kind not in done:
            if (outcome := examine(case, scope)).status == "failed":
                raise SystemExit(f"{backend.name}: {case} fails: {outcome.detail}")
            if outcome.status == "passed":
                done.add(kind)
    return len(done)


def kind_of(case: Case) -> tuple[object, ...] | None:
    if case.routing or case.procedure == "quantize":
        return case.routing, case.about
    if case.activation in GATES:
        return case.z, case.separate_up, bool(case.offsets), bool(case.packed_b)
    return None


if __name__ == "__main__":
    main()
