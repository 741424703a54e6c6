"""Moving a launch to other parts of its operands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gemm_kit import Address, Argument, Descriptor, Launch, Struct


def relocated(launch: Launch, origins: Mapping[str, Address]) -> Launch:
    """`origins` says where each operand of the launch now starts."""
    return replace(launch, arguments=tuple(_moved(argument, origins) for argument in launch.arguments))


def _moved(argument: Argument, origins: Mapping[str, Address]) -> Argument:
    if isinstance(argument, Struct):
        return replace(argument, fields=tuple(_moved(field, origins) for field in argument.fields))
    if isinstance(argument, Descriptor):
        return replace(argument, address=_shifted(argument.address, origins))
    return _shifted(argument, origins) if isinstance(argument, Address) else argument


def _shifted(address: Address, origins: Mapping[str, Address]) -> Address:
    origin = origins[address.slot]
    return Address(origin.slot, origin.offset + address.offset)
