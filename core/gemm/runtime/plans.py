"""The plan cache. A first call is described, dispatched and bound. A repeated one is recognised."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from gemm.contract import Recogniser
from gemm.errors import InvalidInput, OutOfMemory, Unsupported
from gemm.operands import POSITIONS
from gemm.runtime.binding import Binding
from gemm.runtime.call import Call
from gemm.runtime.conversions import convert
from gemm.runtime.dispatch import CACHED_PLANS
from gemm.runtime.libraries import describe_all, library_of, obstacle, recogniser
from gemm.runtime.planning import new_binding

_A, _B = POSITIONS["a"], POSITIONS["b"]
#: A *shelf* holds the plans for one set of shapes and options, and at most so many. The oldest goes first.
_SHELF_SIZE = 64

#: Is offered each call that is not recognised. It gives the result by another way, refuses, or gives None.
Detour = Callable[[Call], Any]

#: The plans on one shelf differ in their arrays' types, strides, alignment or device.
_shelves: OrderedDict[Hashable, list[tuple[Recogniser, Binding]]] = OrderedDict()


def refuse_obstacles(call: Call) -> None:
    if reason := obstacle(call):
        raise Unsupported(reason)


def multiply(call: Call, detour: Detour = refuse_obstacles) -> Any:
    """Run a call. It is recognised only if one like it has come by the same `detour`, and was let through."""
    arrays = call.arrays
    try:
        if call.may_convert:
            convert(call)
        try:
            shelf = _shelves.get((arrays[_A].shape, arrays[_B].shape, call.key, detour), ())
        except (AttributeError, RuntimeError, TypeError):  # a first call's checks will say what is amiss
            shelf = ()
        for recognise, binding in shelf:
            if addresses := recognise(arrays):
                return binding.run(call, addresses)
        if (result := detour(call)) is not None:
            return result
        binding, addresses = _look_up(call, detour)
        return binding.run(call, addresses)
    except OutOfMemory as error:
        if isinstance(error, caught := library_of("a", arrays[_A]).out_of_memory):
            raise
        raise caught(*error.args) from error


def binding_for(call: Call) -> Binding:
    """What `multiply` would run."""
    convert(call)
    refuse_obstacles(call)
    return _look_up(call, refuse_obstacles)[0].on_share()


def _look_up(call: Call, detour: Detour) -> tuple[Binding, list[int]]:
    """Read the arrays in full, and see to it that the next call like this one is recognised."""
    arrays, addresses = describe_all(call)
    options = call.options
    for name, value in options._asdict().items():
        try:
            hash(value)
        except TypeError:
            raise InvalidInput(f"{name} cannot be a {type(value).__name__}") from None
    shapes = (arrays.operands[name].stored.layout.shape for name in ("a", "b"))
    key = (*shapes, call.key, detour)
    known = [(recognise, binding) for recognise, binding in _shelves.get(key, ()) if binding.arrays == arrays]
    binding = known[0][1] if known else new_binding(arrays, options)
    shelf = _shelves.setdefault(key, [])  # only now, so that a refused call displaces no plan
    if len(_shelves) > CACHED_PLANS:
        _shelves.popitem(last=False)
    if not any(recognise(call.arrays) for recognise, _ in known):
        recognise = recogniser(arrays.library, call.arrays)
        if not known or recognise(call.arrays):
            shelf.insert(0, (recognise, binding))
            del shelf[_SHELF_SIZE:]
    return binding, addresses
