"""The child's side of a self-check: exact integers through each variant and each type's own choice."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

import gemm
from gemm.contract import Backend, Device, Variant
from gemm.fingerprint import fingerprint_of
from gemm.registry import find_backend, open_device
from gemm.self_check import Finding
from gemm.verification import exact_operands

#: More tiles than any card has multiprocessors, so that a persistent kernel goes round again.
_MANY_TILES = (3088, 2592, 208)
_DECODE = (16, 1040, 2064)
_USUAL_EDGE = 128
_POISON = 0xFF


@dataclass(frozen=True)
class Step:
    """What the child is about to do, and so what a crash or a silence is blamed on."""

    stage: Literal["starting", "building", "running", "verifying"]
    product: str = ""
    done: int = 0
    total: int = 1


@dataclass(frozen=True)
class _Product:
    recipe: Variant
    shape: tuple[int, int, int]
    is_fused: bool = False

    def __str__(self) -> str:
        path = f" in variant {self.recipe.name}" if self.recipe.name else ""
        return f"{'x'.join(map(str, self.shape))} {self.recipe.precision or self.recipe.dtype}{path}"


@dataclass(frozen=True)
class _Trial:
    plan: gemm.Plan
    #: The inputs, on the host.
    values: dict[str, Any]
    #: The output, which is NaN wherever the kernel fails to write it.
    out: Any

    def run(self, device: Device) -> Any:
        arrays = {**self.values, "out": self.out}
        copies: dict[str, Any] = {name: gemm.DeviceArray.from_numpy(x, device) for name, x in arrays.items()}
        return self.plan(**copies).to_numpy()


def examine(reference: str | bytes, fingerprint: str, device_name: str) -> Iterator[Step | Finding]:
    """`reference` is the backend's name, or its pickle."""
    try:
        backend = find_backend(reference if isinstance(reference, str) else pickle.loads(reference))
        if fingerprint_of(backend) != fingerprint:
            raise gemm.Unsupported("its source has changed since it was loaded")
        device = open_device(backend, device_name)
        device.allocate(1)  # a card may be full, or admit one process only
    except Exception as error:
        yield Finding(None, str(error) or type(error).__name__)
        return
    products = _products(backend)
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        trials = [compilers.submit(_prepared, product, backend, device) for product in products]
        yield from _run_all(products, trials, device)


def _run_all(
    products: list[_Product], trials: list[Future[_Trial]], device: Device
) -> Iterator[Step | Finding]:
    right, refusal = 0, "it declares no types"
    for done, (product, future) in enumerate(zip(products, trials, strict=True)):
        step = Step("building", str(product), done, len(products))
        try:
            yield step
            trial = future.result()
            yield replace(step, stage="running")
            result = trial.run(device)
        except gemm.Unsupported as error:
            refusal = str(error)
            continue
        except MemoryError as error:
            yield Finding(None, str(error) or "the host is out of memory")
            return
        except Exception as error:
            yield Finding(
                False, f"{product} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            )
            return
        yield replace(step, stage="verifying")
        verdict = gemm.verify(result, **trial.values, precision=product.recipe.precision, bound="exact")
        if not verdict:
            yield Finding(False, f"{product} is {verdict}")
            return
        right += 1
    yield Finding(True, f"{right} products are exact") if right else Finding(None, refusal)


def _products(backend: Backend) -> list[_Product]:
    forced: list[Variant] = []
    for variant in backend.variants:
        if all(replace(other, name=variant.name) != variant for other in forced):
            forced.append(variant)
    chosen = [Variant("", dtype) for dtype in backend.capabilities.dtypes]
    if "tf32" in backend.capabilities.features:
        chosen.append(Variant("", gemm.DType.fp32, precision="tf32"))
    products = [_Product(recipe, _past_edges(recipe)) for recipe in (*forced, *chosen)]
    for recipe in chosen[:1]:
        products += [_Product(recipe, _DECODE), _Product(recipe, _past_edges(recipe), is_fused=True)]
    return products + [_Product(recipe, _MANY_TILES) for recipe in (*forced[:1], *chosen[:1])]


def _past_edges(recipe: Variant) -> tuple[int, int, int]:
    """Ragged tiles, and a ring that wraps. Odd sizes leave the rows unaligned."""
    edges = (max(axis, default=_USUAL_EDGE) for axis in (recipe.m_edges, recipe.n_edges, recipe.k_edges))
    m, n, k = (
        (edge // 16 + margin) * 16 + (not recipe.aligned)
        for edge, margin in zip(edges, (1, 2, 3), strict=True)
    )
    return m, n, k


def _prepared(product: _Product, backend: Backend, device: Device) -> _Trial:
    recipe, (m, n, k) = product.recipe, product.shape
    outputs = backend.capabilities.dtypes.get(recipe.dtype) or [recipe.dtype.default_output]
    output = recipe.out_dtype or (
        recipe.dtype.default_output if recipe.dtype.default_output in outputs else outputs[0]
    )
    a, b = exact_operands("signs", m, n, k, recipe.dtype, layout=recipe.layout, out_dtype=output, headroom=2)
    values: dict[str, Any] = {"a": a, "b": b}
    if product.is_fused and not output.is_integer:
        shapes = {
            name: shape
            for name, shape in (("c", (m, n)), ("bias", (n,)))
            if name in backend.capabilities.features
        }
        random = np.random.default_rng(0)
        values |= {name: random.integers(-8, 9, shape).astype(output.numpy) for name, shape in shapes.items()}
    unwritten = np.full((m, n * output.itemsize), _POISON, np.uint8).view(output.numpy)
    where: dict[str, Any] = {"backend": backend, "device": device.name, "config": recipe.config or None}
    return _Trial(gemm.plan(**values, out=unwritten, precision=recipe.precision, **where), values, unwritten)
