"""`enable`, `disable` and `report`: gemm under PyTorch's own matrix operators."""

from __future__ import annotations

import atexit
import ctypes
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from gemm.contract import Backend
from gemm.errors import UnfitCompiler, Unsupported
from gemm.runtime.registry import find_backend, registry
from gemm.torch import native, routes


@dataclass(frozen=True)
class Report:
    """Counts of the products that have reached PyTorch's operators since `enable`."""

    #: Of those that gemm took, by backend, and of those that it passed on to PyTorch, by reason.
    backends: Mapping[str, int]
    reasons: Mapping[str, int]

    @property
    def taken(self) -> int:
        return sum(self.backends.values())

    @property
    def passed(self) -> int:
        return sum(self.reasons.values())

    def __repr__(self) -> str:
        lines = [f"gemm took {self.taken:,} of {self.taken + self.passed:,} products"]
        lines += [f"{count:>10,}  taken by {name}" for name, count in self.backends.items()]
        lines += [f"{count:>10,}  passed on: {reason}" for reason, count in self.reasons.items()]
        if not self.taken + self.passed:
            lines.append("unless it is given a backend, enable() sees only the products of tensors on a GPU")
        return "\n".join(lines)


@dataclass(frozen=True)
class Enabled:
    """What `enable` gives. A `with` block on it ends by putting back what was before."""

    _before: Mapping[str, int]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _choose(self._before)

    def __repr__(self) -> str:
        return "<gemm is under PyTorch's matrix operators>"


#: For each kind of device on which gemm is enabled, the backend's position in `routes.choices`.
chosen: dict[str, int] = {}

_switching = threading.RLock()
_at_enable = Report({}, {})


def enable(backend: str | Backend | None = None) -> Enabled:
    """Put gemm under PyTorch's matrix operators, for the whole process, until `disable`.

    What gemm cannot do, or would do more slowly, is passed on to PyTorch's own kernel. The first call for
    each release of PyTorch builds a small module, which takes a C++ compiler.

    Args:
        backend: By default the best for each GPU tensor. One that is named takes all that it can of the
            tensors on its device, so "reference" takes those on the CPU.
    """
    global _at_enable
    named = None if backend is None else find_backend(backend)
    backends = [named] if named else [b for b in registry().backends if b.priority is not None]
    kinds = {kind for each in backends for kind in each.device_kinds if _is_pytorchs(kind)}
    if named and not kinds:
        raise Unsupported(f"{named.name} runs on {' or '.join(named.device_kinds)}, and PyTorch does not")
    try:
        native.load([native.OPERATORS], backends)
    except UnfitCompiler as error:
        cause = f"gemm.torch.enable needs its native module, and {error.cause}"
        raise UnfitCompiler(cause, error.cure) from None

    with _switching:
        if named not in routes.choices[1:]:
            routes.choices.append(named)
        before, _at_enable = dict(chosen), _totals()
        _choose(dict.fromkeys(kinds if named else kinds - {"cpu"}, routes.choices.index(named, 1)))
    return Enabled(before)


@atexit.register  # before the interpreter frees what the module's routes point to
def disable() -> None:
    """Give PyTorch its operators back. Plans are kept, so enabling again costs nothing."""
    _choose({})


def report() -> Report:
    """What gemm has taken since the last `enable`, what it has passed on, and why."""
    now = _totals()
    return Report(
        dict((Counter(now.backends) - Counter(_at_enable.backends)).most_common()),
        dict((Counter(now.reasons) - Counter(_at_enable.reasons)).most_common()),
    )


def _choose(wanted: Mapping[str, int]) -> None:
    with _switching:
        for kind in {*chosen, *wanted}:
            native.library(native.OPERATORS).gemm_choose(kind.encode(), ctypes.c_int64(wanted.get(kind, 0)))
        chosen.clear()
        chosen.update(wanted)


def _totals() -> Report:
    return Report(_values(routes.taken), _values(routes.passed))


def _values(counts: dict[str, ctypes.c_int64]) -> dict[str, int]:
    return {name: count.value for name, count in counts.copy().items()}  # another thread may add a name


def _is_pytorchs(kind: str) -> bool:
    try:
        return bool(torch._C._dispatch_key_for_device(kind))
    except RuntimeError:
        return False
