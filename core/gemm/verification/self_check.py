"""The child's side of a self-check: exact integers through each variant and each type's own choice."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from gemm.contract import Backend, Device, Variant
from gemm.dtypes import DType
from gemm.epilogue import GATES
from gemm.errors import Unsupported
from gemm.plumbing.parallel import core_count
from gemm.runtime.built_plan import Plan
from gemm.runtime.quantizers import built
from gemm.runtime.registry import find_backend, fingerprint_of, open_device
from gemm.runtime.supervisor import Finding, Step
from gemm.verification.example import Example, example_of, examples, packed_recipes, shapes_near
from gemm.verification.quantizers import difference, hard_values, jobs

#: More tiles than any card has multiprocessors, so that a persistent kernel goes round again.
_MANY_TILES = (3088, 2592, 208)
_DECODE = (16, 1040, 2064)
#: The examples of quantising that stand for a layer's activations.
_QUANTIZERS = 4

#: The errors that come from the machine, at each stage. On Windows, a kernel's crash is an OSError too.
_ENVIRONMENT: dict[str, tuple[type[Exception], ...]] = {
    "building": (ImportError, MemoryError, OSError),
    "running": (ImportError, MemoryError),
}

_Built = list[tuple[Example, Plan]]


def examine(reference: str | bytes, fingerprint: str, device_name: str) -> Iterator[Step | Finding]:
    """`reference` is the backend's name, or its pickle."""
    try:
        backend = find_backend(reference if isinstance(reference, str) else pickle.loads(reference))
        if fingerprint_of(backend) != fingerprint:
            raise Unsupported("its source has changed since it was loaded")
        device = open_device(backend, device_name)
        device.allocate(1)  # a card may be full, or admit one process only
    except Exception as error:
        yield Finding(None, str(error) or type(error).__name__)
        return
    products = _products(backend, device)
    with ThreadPoolExecutor(core_count()) as compilers:
        builds = [compilers.submit(_build, product, device) for product in products]
        for news in _run_all(products, builds):
            if isinstance(news, Finding) and news.passed:
                yield Step("running", "its quantisers", len(products) - 1, len(products))
                yield _faulty_quantizer(backend, device) or news
            else:
                yield news


def _faulty_quantizer(backend: Backend, device: Device) -> Finding | None:
    for name, job in itertools.islice(jobs(backend, device), _QUANTIZERS):
        try:
            x = hard_values(job.x.layout.shape, job.x.dtype)
            if detail := difference(job, built(job, backend, device), device, x):
                return Finding(False, f"in quantising {name}, {detail}")
        except Unsupported:
            continue
        except Exception as error:
            verdict = None if isinstance(error, _ENVIRONMENT["building"]) else False
            return Finding(verdict, f"quantising {name} raised {type(error).__name__}: {error}")
    return None


def _run_all(products: list[Example], builds: list[Future[_Built]]) -> Iterator[Step | Finding]:
    """A pass needs every variant. The rest still run after an obstacle, since one of them may be wrong."""
    right, obstacles, refusal = 0, [], "it declares no types"
    for done, (product, build) in enumerate(zip(products, builds, strict=True)):
        step = Step("building", str(product), done, len(products))
        try:
            yield step
            plans = build.result()
            yield (step := replace(step, stage="running"))
            results = [(example, example.run(plan)) for example, plan in plans]
        except Unsupported as error:
            refusal = str(error)
            if product.variants:  # any other product is the backend's to refuse
                obstacles.append(f"{product} is refused: {refusal}")
            continue
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            detail = f"{product} raised {type(error).__name__}: {first_line}"
            if isinstance(error, _ENVIRONMENT[step.stage]):
                obstacles.append(detail)
                continue
            yield Finding(False, detail)
            return
        yield replace(step, stage="verifying")
        for example, result in results:
            if not (verdict := example.verify(result)):
                yield Finding(False, f"{example} is {verdict}")
                return
            right += 1
    if obstacles or not right:
        yield Finding(None, obstacles[0] if obstacles else refusal)
    else:
        yield Finding(True, f"{right} products are exact")


def _products(backend: Backend, device: Device) -> list[Example]:
    recipes = [Variant("", dtype) for dtype in backend.capabilities.dtypes]
    if "tf32" in backend.capabilities.features:
        recipes.append(Variant("", DType.fp32, precision="tf32"))
    forced, chosen = examples(backend, device), [example_of(recipe, backend) for recipe in recipes]
    packed = [example_of(recipe, backend) for recipe in packed_recipes(backend.capabilities)]
    products = [*forced, *chosen, *packed]
    for example in chosen[:1]:
        products += [replace(example, shape=_DECODE), replace(example, is_fused=True)]
        gates = [
            gate for gate in GATES if gate in backend.capabilities.features and not example.output.is_integer
        ]
        products += [replace(example, is_fused=True, gate=gate) for gate in gates[:1]]
    firsts = (*forced[:1], *chosen[:1])
    return products + [replace(example, shape=_MANY_TILES, variants=frozenset()) for example in firsts]


def _build(example: Example, device: Device) -> _Built:
    try:
        return [(example, example.plan(device.name))]
    except Unsupported:
        if not example.variants:
            raise
    return [_reaching(name, example, device) for name in sorted(example.variants)]


def _reaching(name: str, example: Example, device: Device) -> tuple[Example, Plan]:
    """As in the conformance suite, a variant may need a size other than its example's."""
    refusals = []
    for shape in shapes_near(example.shape, example.recipe):
        m, n, k = (size if example.recipe.aligned else (size - 1) | 1 for size in shape)
        nearby = replace(example, shape=(m, n, k), variants=frozenset({name}))
        try:
            return nearby, nearby.plan(device.name)
        except Unsupported as refusal:
            refusals.append(str(refusal))
    raise Unsupported(refusals[0])
