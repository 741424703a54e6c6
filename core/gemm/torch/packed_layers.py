"""Modules whose weights are packed. Their state dicts and pickles hold only public formats."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gemm.checkpoints.files import Tensors
from gemm.checkpoints.loading import read_layer, stacked
from gemm.checkpoints.saving import SCHEMES, method_for
from gemm.checkpoints.settings import Settings
from gemm.codec.planes import reordered
from gemm.dtypes import DType
from gemm.errors import GemmError, InvalidInput, Unsupported
from gemm.formats import PACKED
from gemm.packed import Packed
from gemm.packing import PackedBytes, Packing
from gemm.plumbing.array_files import Stored
from gemm.runtime import warming
from gemm.runtime.call import Call
from gemm.runtime.dispatch import packing_on
from gemm.runtime.libraries import to_numpy
from gemm.torch import calls, packed_gate, quantized
from gemm.torch.layers import linear, result_of
from gemm.torch.offers import multiplies_fp8_blocks
from gemm.torch.packed import are_values_loaded, tensor_on
from gemm.torch.repeats import is_under_a_mode
from gemm.torch.transformers_experts import forward_around, known_gate


class PackedModule(nn.Module):
    """Each matrix's bytes are a buffer, so compilers and CUDA graphs treat them as any frozen weight."""

    batch_invariant: bool = False
    backend: str | None = None
    #: The format of its state dict, which all the modules of a model share. None if no one format holds them.
    method: str | None = None
    #: The format in which its input is multiplied, if that is quantised too.
    activations: str | None = None
    _packings: dict[str, Packing]
    #: Whether it has FP8 activations and a backend for them. Its matrices are then in the public order.
    _is_in_fp8 = False
    #: The planes of those matrices, each with the address of its bytes. Views are slow to make.
    _planes: dict[str, tuple[int, quantized.Weight]]

    def matrices(self) -> dict[str, Packed]:
        return {name: Packed(getattr(self, name), packing) for name, packing in self._packings.items()}

    def hold(self, name: str, matrix: Packed) -> None:
        self._parameters.pop(name, None)
        self.register_buffer(name, matrix.data, persistent=False)
        self._packings = {**getattr(self, "_packings", {}), name: matrix.packing}
        self._planes = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_packings", ()) and getattr(value, "dtype", None) != torch.uint8:
            raise Unsupported(
                f"{name} is packed, and cannot be replaced; change the dense layer, and pack that"
            )
        super().__setattr__(name, value)

    def reorder(self) -> None:
        """Put each matrix in the order that its backend reads on its device."""
        for name, matrix in self.matrices().items():
            self._is_in_fp8 = self.activations == "fp8" and multiplies_fp8_blocks(matrix.device, self.backend)
            self.hold(name, self._in_order(matrix))

    def can_have(self, activations: str) -> bool:
        """Whether its weights have blocks and scales of the same kind as those activations."""
        formats = {packing.format for packing in self._packings.values()}
        if activations == "fp8":
            return formats == {PACKED["fp8"]}
        return {format.scales for format in formats} == {PACKED[activations].scales}

    def _in_order(self, matrix: Packed) -> Packed:
        wanted = matrix.packing.public
        if not self._is_in_fp8:
            meets = self.activations if self.activations and self.activations != "fp8" else DType.bf16.name
            wanted = packing_on(str(matrix.device), wanted, self.backend, meets)
        return Packed(reordered(matrix.data, matrix.packing, wanted), wanted)

    def _quantized_weight(self, name: str) -> quantized.Weight | None:
        """The matrix as it meets a quantised input, or None if the input stays as it is."""
        data, packing = getattr(self, name), self._packings[name]
        if not self._is_in_fp8:
            is_packed = self.activations not in (None, "fp8")
            return quantized.Weight(data, None, packing.text, str(self.activations)) if is_packed else None
        if (
            torch.compiler.is_compiling()
            or type(data) is not Tensor
            or is_under_a_mode()
            or torch._C._is_tracing()
        ):
            return quantized.fp8_planes(data, packing)
        address, planes = self._planes.get(name, (None, None))
        if address != data.data_ptr():
            with torch.inference_mode(False):  # a later call may save them for its gradients
                self._planes[name] = data.data_ptr(), (planes := quantized.fp8_planes(data, packing))
        return planes

    def layer_names(self, name: str, prefix: str) -> str | list[str]:
        """A matrix's name in a checkpoint, or those of its parts. `prefix` is the module's, with its dot."""
        raise NotImplementedError

    def layers(self, prefix: str) -> dict[str, Packed]:
        found = {}
        for name, matrix in self.matrices().items():
            if isinstance(names := self.layer_names(name, prefix), str):
                found[names] = matrix
            else:
                found |= {x: Packed(data, matrix.packing) for x, data in zip(names, matrix.data, strict=True)}
        return found

    def factor(self, name: str) -> PackedBytes:
        return PackedBytes(getattr(self, name), self._packings[name])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = [matrix.device for matrix in self.matrices().values()]
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if before != [matrix.device for matrix in self.matrices().values()]:
            self.reorder()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.method is None:
            raise Unsupported("no one format of checkpoint holds all of this model's packed weights exactly")
        for name, matrix in self.layers(prefix).items():
            for key, array in SCHEMES[self.method].tensors(name, matrix.numpy()).items():
                destination[key.removeprefix(".")] = _as_tensor(array)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        metadata, strict, missing, unexpected, errors = arguments
        parameters = {prefix + name for name, x in self._parameters.items() if x is not None}
        own = {key: x for key, x in state_dict.items() if key.startswith(prefix) and key not in parameters}
        rest = {key: x for key, x in state_dict.items() if key not in own}
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
        if not own:
            missing += [prefix + name for name in self._packings]
            return
        try:
            self._read(_StateDict(own, self.method, self.layers(prefix)), prefix)
        except GemmError as error:
            errors.append(f"cannot load the packed {prefix.removesuffix('.') or 'layer'}: {error}")

    def _read(self, tensors: Tensors, prefix: str) -> None:
        for name, old in self.matrices().items():
            new = read_matrix(tensors, self.layer_names(name, prefix), old.shape)
            place = "cpu" if old.data.is_meta else old.device
            new = self._in_order(Packed(tensor_on(place, new.data), new.packing))
            if new.packing == old.packing and not old.data.is_meta:
                old.data.copy_(new.data)  # a CUDA graph has its address
            else:
                self.hold(name, new)

    def __getstate__(self) -> dict[str, Any]:
        """A `Packed` pickles itself in the public order."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = {name: x for name, x in self._buffers.items() if name not in self._packings}
        return state | {"_buffers": buffers, "_packings": {}, "_planes": {}, "matrices": self.matrices()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        matrices = state.pop("matrices")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, matrix in matrices.items():
            self.hold(name, matrix)
        if (self.backend or self.activations) and are_values_loaded():
            self.reorder()


class PackedLinear(PackedModule, nn.Linear):
    """Its `weight` is bytes, and `matrices()["weight"]` is the `gemm.Packed`."""

    def forward(self, input: Tensor) -> Tensor:
        if self.activations and (both := self._quantized_weight("weight")):
            return quantized.quantized_linear(input, both, self.bias, self.batch_invariant, self.backend)
        weight = self.factor("weight")
        return linear(input, weight, self.bias, batch_invariant=self.batch_invariant, backend=self.backend)

    def layer_names(self, name: str, prefix: str) -> str:
        return prefix.removesuffix(".")

    def warm(self, max_rows: int, dtype: torch.dtype) -> list[str]:
        if both := self._quantized_weight("weight"):
            rows = self.weight.new_zeros(max_rows, self.in_features, dtype=dtype)
            return quantized.warm(rows, both, self.bias, self.batch_invariant, self.backend)
        tensors = {"a": self.weight.new_empty(max_rows, self.in_features, dtype=dtype), "b": self.weight}
        tensors, _ = calls.autocast(tensors | ({} if self.bias is None else {"bias": self.bias}), None, None)
        arguments: dict[str, Any] = {**tensors, "b": self.factor("weight").T}
        return warming.warm(**arguments, batch_invariant=self.batch_invariant, backend=self.backend)

    def extra_repr(self) -> str:
        activations = f", activations={self.activations}" if self._quantized_weight("weight") else ""
        return f"{super().extra_repr()}, format={self._packings['weight'].format}{activations}"


class PackedExperts(PackedModule):
    """Takes the place of the experts of a layer in `transformers`, and keeps their module for its gate.

    Checkpoints have gate_proj, up_proj and down_proj for each expert, or else, as gpt-oss's do, one stack of
    gate_up_proj and one of down_proj.
    """

    def __init__(self, stock: Any, count: int) -> None:
        super().__init__()
        self.count, self.training = count, stock.training
        #: What the model's checkpoints call an expert's matrices, where that differs, as Mixtral's w1 does.
        self.stored_names: dict[str, str] = {}
        for name in ("gate_up_proj", "down_proj"):
            delattr(stock, name)
            self.register_parameter(f"{name}_bias", stock._parameters.pop(f"{name}_bias", None))
        for name in [name for name in vars(self) if "hook" in name]:  # its hooks pass to this module
            vars(self)[name], vars(stock)[name] = vars(stock)[name], vars(self)[name]
        self.stock = stock

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        arguments = hidden_states, top_k_index, top_k_weights
        return forward_around(self._of_rows, self.count, arguments, self.batch_invariant, self.backend)

    def _of_rows(self, rows: Tensor, ends: Tensor) -> Tensor:
        return self._grouped(self._gated(rows, ends), "down_proj", ends)

    def _gated(self, rows: Tensor, ends: Tensor) -> Tensor:
        names = [name for name in self._packings if name != "down_proj"]
        halves = [self.factor(name) for name in names]
        gate = None if self.activations or self.gate_up_proj_bias is not None else known_gate(self.stock)
        if gate and packed_gate.can_fuse(rows, halves, gate, self.backend):
            return packed_gate.gated(rows, halves, ends, gate, self.batch_invariant, self.backend)
        z = [self._grouped(rows, name, ends) for name in names]
        hidden: Tensor = self.stock._apply_gate(z[0] if len(z) == 1 else torch.cat(z, -1))
        return hidden.to(rows.dtype)

    def can_have(self, activations: str) -> bool:
        has_bias = any(bias is not None for bias in self._parameters.values())
        return activations == "fp8" and not has_bias and super().can_have(activations)

    def _grouped(self, rows: Tensor, name: str, ends: Tensor) -> Tensor:
        if both := self._quantized_weight(name):
            return quantized.quantized_linear(rows, both, None, self.batch_invariant, self.backend, ends)
        call = Call(
            rows,
            self.factor(name).T,
            bias=getattr(self, f"{name}_bias", None),
            offsets=ends,
            batch_invariant=self.batch_invariant,
            backend=self.backend,
        )
        return result_of(call)

    def layer_names(self, name: str, prefix: str) -> str | list[str]:
        if "gate_up_proj" in self._packings:
            return prefix + name
        return expert_names(prefix, self.stored_names.get(name, name), self.count)


def expert_names(prefix: str, name: str, count: int) -> list[str]:
    return [f"{prefix}{expert}.{name}" for expert in range(count)]


def read_matrix(tensors: Tensors, names: str | list[str], shape: tuple[int, ...]) -> Packed:
    if isinstance(names, str):
        matrix = read_layer(tensors, names)
    else:
        matrix = stacked([(name, read_layer(tensors, name)) for name in names])
    if matrix.shape != shape:
        raise InvalidInput(f"it has shape {matrix.shape}, where the model has {shape}")
    return matrix


def choose_format(model: nn.Module) -> dict[str, Any] | None:
    """Give the model's packed modules one format for their state dicts. It gives that format's settings."""
    modules = {name: x for name, x in model.named_modules() if isinstance(x, PackedModule)}
    layers = {key: x for name, one in modules.items() for key, x in one.layers(name and f"{name}.").items()}
    method: str | None = method_for(layers)
    try:
        settings = SCHEMES[str(method)].settings(layers)
    except Unsupported:
        method = settings = None
    for module in modules.values():
        module.method = method
    return settings


class _StateDict(Tensors):
    """Its tensors are read with the settings that the module would save beside its own."""

    def __init__(self, tensors: Mapping[str, Tensor], method: str | None, layers: dict[str, Packed]) -> None:
        if method is None:
            raise Unsupported("its model has no one format of checkpoint")
        dot = "." * ("" in layers)  # a layer by itself has no name
        self._tensors = {dot + key: tensor for key, tensor in tensors.items()}
        super().__init__(self._tensors, method, Settings({"the layer": SCHEMES[method].settings(layers)}))

    def find(self, name: str) -> Stored:
        return _InMemory(to_numpy(name, self._tensors[name]))  # type: ignore[return-value]


class _InMemory:
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        self.dtype, self.shape, self.read = array.dtype, array.shape, array.copy


def _as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    """PyTorch takes none of the types of `ml_dtypes`."""
    bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, DType.parse(array.dtype).value))
