"""Run each variant of some backends once, for compute-sanitizer to watch.

compute-sanitizer --tool racecheck python benchmarks/sanitize.py sm80 musa
"""

import sys

import gemm
from gemm.registry import find_backend
from gemm.verification import exact_operands


def main() -> None:
    for name in sys.argv[1:]:
        variants = find_backend(name).variants
        recipes = {repr(vars(variant) | {"name": ""}): variant for variant in variants}
        for variant in recipes.values():
            edges = (variant.m_edges, variant.n_edges, variant.k_edges)
            sizes = (2 * max(axis) + 16 + (not variant.aligned) for axis in edges)
            a, b = exact_operands("signs", *sizes, variant.dtype, layout=variant.layout)
            where = {"backend": name, "device": "cuda:0", "config": variant.config}
            d = gemm.matmul(a, b, precision=variant.precision, **where)
            if not gemm.verify(d, a, b, precision=variant.precision, bound="exact"):
                raise SystemExit(f"{name} is wrong in variant {variant.name}")
        print(f"{name}: {len(variants)} variants are exact")


if __name__ == "__main__":
    main()
