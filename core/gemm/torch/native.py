"""Building and loading the native module, whose sources are in `cpp`."""

from __future__ import annotations

import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from gemm.contract import Backend
from gemm.errors import UnfitCompiler
from gemm.native import load_library
from gemm.plumbing.parallel import parallel_map
from gemm.runtime.dispatch import CACHED_PLANS
from gemm.runtime.registry import registry
from gemm.torch import routes
from gemm.torch.handover import reason_to_hand_over
from gemm.torch.obstacles import refuse_handover
from gemm.torch.tensors import check_memory, constant

#: The kernels of PyTorch's matrix operators, and the gradients of a converted layer.
OPERATORS, LAYERS = (Path(__file__).with_name("cpp") / name for name in ("operators.cpp", "layers.cpp"))

_MAJOR, _MINOR = map(int, torch.__version__.split(".")[:2])
_VERSION = 100 * _MAJOR + _MINOR
_BUILD = f"{torch.__version__} {torch.version.git_version}"

_library = torch.library.Library("gemm", "FRAGMENT")  # type: ignore[no-untyped-call]
_loading = threading.Lock()


def load(sources: Sequence[Path], backends: Sequence[Backend] = ()) -> None:
    """Build in parallel whatever the cache lacks, with the backends' native code. Raises `UnfitCompiler`."""
    jobs: list[Callable[[], object]] = [functools.partial(library, source) for source in sources]
    with _loading:  # a library that was loaded twice would register its kernels twice
        _define_callbacks()
        parallel_map(lambda job: job(), jobs + [backend.build_native for backend in backends])


def warm_native() -> None:
    """Build all the native code that `enable` and `convert` can need. It takes no GPU."""
    load([OPERATORS, LAYERS], registry().backends)


@functools.cache
def library(source: Path) -> ctypes.CDLL:
    return load_library(source, _options(), _BUILD)


@constant
def has_layers() -> bool:
    """Whether the operator `gemm::linear` can be called. The first asking may build it."""
    return _has_layers()


@functools.cache
def _has_layers() -> bool:
    try:
        warm_native()
    except UnfitCompiler as error:
        warnings.warn(f"converted layers go through Python, which is slower: {error}", stacklevel=1)
        return False
    return True


def _options() -> list[str]:
    root = Path(torch.__file__).parent
    return [
        "-std=c++20" if _VERSION >= 212 else "-std=c++17",
        "-fno-access-control",
        "-DAT_PER_OPERATOR_HEADERS",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-DGEMM_TORCH_VERSION={_VERSION}",
        f"-DGEMM_TORCH_HAS_NAMES={int(hasattr(torch.Tensor, 'has_names'))}",
        f"-DGEMM_MOST_ROUTES={CACHED_PLANS}",
        f"-I{root / 'include'}",
        f"-L{root / 'lib'}",
        "-lc10",
        "-ltorch_cpu",
    ]


@functools.cache
def _define_callbacks() -> None:
    """The module calls Python through PyTorch's dispatcher, so it needs none of Python's headers."""
    _define_callback(
        routes.route,
        "_route(str operator, str overload, int choice, Any[] arguments, str obstacle, bool out_is_first, "
        "bool allows_tf32, bool forbids_split_k, bool is_on_a_share, int[] retired) "
        "-> (int, int, int, int[], ScalarType, int[], int, int, int, int, int)",
    )
    _define_callback(routes.run, "_run(int route, int[] words) -> ()")
    _define_callback(check_memory, "_check_memory(Tensor tensor, str name) -> ()")
    _define_callback(
        _refuse_handover,
        "_refuse_handover(Tensor input, Tensor weight, Tensor? bias, bool invariant, str? backend) -> ()",
    )


def _define_callback(function: Callable[..., Any], schema: str) -> None:
    """A product may come from the eager parts of a compiled function, where Dynamo would trace this too."""
    if _VERSION < 207:
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]  # slow to import
    else:
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    _library.impl(_library.define(schema), function, "CPU")  # type: ignore[no-untyped-call]


def _refuse_handover(
    input: Tensor, weight: Tensor, bias: Tensor | None, invariant: bool, backend: str | None
) -> None:
    reason = reason_to_hand_over(input, weight, bias, is_bound=True)
    refuse_handover(reason or "a tensor is not one that gemm reads", invariant, backend)
