"""`Packed` and `pack`."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gemm.codec.decoding import dequantize
from gemm.codec.encoding import checked_source, quantize_stack
from gemm.codec.planes import reordered
from gemm.contract import Backend
from gemm.dtypes import DType
from gemm.errors import InvalidInput, Unsupported
from gemm.formats import Format, Scaling, packed_format
from gemm.packing import PackedBytes, Packing
from gemm.runtime.dispatch import DENSE, packing_on
from gemm.runtime.libraries import describe, library_of
from gemm.torch_plugin import is_tensor


@dataclass(frozen=True, eq=False, repr=False)
class Packed(PackedBytes):
    """A matrix of [N, K], or a stack of them, in a few bits a value. `pack` and `load_weight` make one."""

    #: The copies that calls have made of a NumPy array, by library, device and other factor. `T` shares them.
    _copies: dict[tuple[str, str, str], Packed] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.packing.rows, self.packing.columns
        return (*self.data.shape[:-1], *((columns, rows) if self.is_transposed else (rows, columns)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def format(self) -> str:
        return self.packing.format.name

    @property
    def nbytes(self) -> int:
        return math.prod(self.data.shape)

    @property
    def device(self) -> Any:
        return getattr(self.data, "device", "cpu")

    @property
    def T(self) -> Packed:
        """With its last two axes exchanged, over the same memory."""
        return Packed(self.data, self.packing, not self.is_transposed, self._copies)

    def dequantize(self) -> Any:
        """Its values in fp32, as the kind of array that it holds."""
        data = _checked(self.data, "the packed matrix")
        if is_tensor(data):
            from gemm.torch.quantizers import dequantized

            values = dequantized(data, self.packing)
        else:
            values = dequantize(data, self.packing)
        return values.swapaxes(-1, -2) if self.is_transposed else values

    def to(self, device: object, *, backend: str | Backend | None = None) -> Packed:
        """As a PyTorch tensor on that device, in the order of `backend`, or else of the best one there."""
        from gemm.torch.packed import tensor_on

        data = tensor_on(device, _checked(self.data, "the packed matrix"))
        if data is self.data and backend is None:
            return self
        return placed(data, self.packing, self.is_transposed, backend)

    def beside(self, other: Any, backend: Any) -> Packed:
        """A NumPy array follows the other factor to its library and device, and keeps the copy."""
        # The best order may depend on whether the other factor is packed too. `packing_on` reads `meets`.
        other, meets = (other.data, "") if isinstance(other, PackedBytes) else (other, DENSE)
        if not isinstance(self.data, np.ndarray) or isinstance(other, np.ndarray):
            return self
        move: Callable[[Any, Any], Any]
        if is_tensor(other):
            from gemm.torch.packed import refuse_compiler, tensor_beside

            refuse_compiler()
            place, move = ("PyTorch", str(other.device)), tensor_beside
        else:
            library = library_of("a factor", other)
            place, move = (library.name, describe("a factor", other)[1].device), library.as_input
        if (key := (*place, meets)) not in self._copies:
            packing = packing_on(place[1], self.packing, backend, meets)
            twin = self._copies.get((*place, "" if meets else DENSE))
            if twin and twin.packing == packing:
                data = twin.data
            else:
                data = move(reordered(self.data, self.packing, packing).copy(), other)
            self._copies.setdefault(key, Packed(data, packing))
        return self._copies[key].T if self.is_transposed else self._copies[key]

    def numpy(self) -> Packed:
        """As a NumPy array, in the public order."""
        public = self.packing.public
        data = library_of("the packed matrix", self.data).to_numpy(self.data)
        return placed(reordered(data, self.packing, public), public, self.is_transposed)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has the public order."""
        public = self.packing.public
        data = reordered(_checked(self.data, "the packed matrix"), self.packing, public)
        return _unpickled, (data, public, self.is_transposed)

    def __repr__(self) -> str:
        return f"<gemm.Packed {self.format} {self.shape} on {self.device}>"


def pack(
    x: Any, format: str, *, group_size: int | Literal["row"] | None = None, zero_points: bool = False
) -> Packed:
    """`x` [..., N, K] in a packed format, on its own device. Blocks run along K, and the last may be partial.

    Args:
        format: "int4", "fp8", "mxfp8", "mxfp4" or "nvfp4".
        group_size: For int4 and fp8, how many elements of a row share a scale: 32, 64, 128 or "row". By
            default int4 has groups of 128, and fp8 has blocks of 128 by 128.
        zero_points: For int4, whether each group has one, which suits values that are not centred on zero.
    """
    if not isinstance(x, np.ndarray) and not is_tensor(x):
        raise InvalidInput(f"pack takes a NumPy array or a PyTorch tensor, not {type(x).__name__}")
    matrices = _checked(x, "x")
    settings = format, group_size, zero_points, checked_source("pack", matrices) is DType.fp16
    if not is_tensor(x):
        packing = Packing(_chosen(*settings), *matrices.shape[-2:])
        return placed(quantize_stack(matrices, packing), packing)
    from gemm.torch.quantizers import packed

    torch = sys.modules["torch"]
    if matrices.requires_grad and torch.is_grad_enabled() and not isinstance(x, torch.nn.Parameter):
        raise Unsupported("pack has no gradient; call it under torch.no_grad(), or on a detached tensor")
    packing = _packing_on(str(matrices.device), *map(operator.index, matrices.shape[-2:]), *settings)
    return Packed(packed(matrices.detach(), packing), packing)


def _packing_on(device: str, rows: int, columns: int, *settings: Any) -> Packing:
    packing = packing_on(device, Packing(_chosen(*settings), rows, columns))
    _ = packing.text  # a compiler can read a cached property only once it has been computed
    return packing


_packing_on._dynamo_marked_constant = True  # type: ignore[attr-defined]  # a compiler keeps its answer


def _chosen(name: str, group_size: Any, zero_points: Any, is_fp16: bool) -> Format:
    dtype, block = packed_format(name).scales[0]
    if zero_points not in (False, True):
        raise InvalidInput(f"zero_points is True or False, not {zero_points!r}")
    if isinstance(group_size, (int, np.integer)):
        block = (1, int(group_size))
    elif group_size == "row":
        block = None
    elif group_size is not None:
        raise InvalidInput(f'group_size is a whole number or "row", not {group_size!r}')
    scaling = Scaling(DType.fp16 if is_fp16 and name == "int4" else dtype, block)
    return packed_format(name, scaling, bool(zero_points))


def placed(data: Any, packing: Packing, is_transposed: bool = False, backend: Any = None) -> Packed:
    """A tensor takes its device's order here, and never another. A NumPy array becomes read-only."""
    if not is_tensor(data):
        data.flags.writeable = False
        return Packed(data, packing, is_transposed)
    wanted = packing_on(str(data.device), packing, backend)
    return Packed(reordered(data, packing, wanted), wanted, is_transposed)


def _unpickled(data: Any, packing: Packing, is_transposed: bool) -> Packed:
    if is_tensor(data):
        from gemm.torch.packed import are_values_loaded

        if not are_values_loaded():
            return Packed(data, packing, is_transposed)
    return placed(data, packing, is_transposed)


def _checked(array: Any, name: str) -> Any:
    if is_tensor(array):
        from gemm.torch.packed import check_plain

        check_plain(array, name)
        return array
    return library_of(name, array).to_numpy(array)  # which refuses a masked array
