"""Turns instructions into steps, once for each kernel.

A module of `instructions` registers a function for each opcode. It gets a `Form`, takes from it the
qualifiers that it models, and returns what to run. A qualifier that nobody took is an error.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gemm_emulator.device import RESERVED_SHARED_BYTES
from gemm_emulator.errors import UnsupportedPtx
from gemm_emulator.lanes import ALL, UNDEFINED, WIDTH
from gemm_emulator.program import EXIT, Action, Program, Step
from gemm_emulator.ptx import Instruction, Kernel, Scope, Variable
from gemm_emulator.scalars import B64, PRED, TYPES, UNSIGNED, Scalar, literal_bits
from gemm_emulator.specials import SPECIALS

Decoded = Action | Step | list[Step]
Decoder = Callable[["Form"], Decoded]

_D = TypeVar("_D", bound=Decoder)
_DECODERS: dict[str, Decoder] = {}
_ADDRESS = re.compile(r"\[([^+\-,\]]+)(?:\+?(-?\w+))?(?:,\{?([^}]*)\}?)?\]")


def instruction(*names: str) -> Callable[[_D], _D]:
    """Register the decoder of the opcodes that start with one of `names`. The longest name wins."""

    def register(decoder: _D) -> _D:
        _DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


class Address(NamedTuple):
    """`[base + offset]`, or `[base, {coordinates}]` for a tensor."""

    base: int
    offset: int
    coordinates: tuple[int, ...] = ()


class _Slots:
    """Numbers registers, literals, special registers and symbols alike, so that steps need not care."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self.poison: list[int] = []
        self.sizes: list[int] = []
        self.registers: dict[tuple[Scope, str], int] = {}
        self.literals: dict[tuple[int, int], int] = {}
        self.specials: dict[tuple[str, int], int] = {}
        self.symbols: dict[tuple[Variable, int], int] = {}

    def new(self, size: int, bits: int | None = None) -> int:
        self.values.append(_filled(size, (1 << 8 * size) - 1 if bits is None else bits))
        self.poison.append(UNDEFINED if bits is None else 0)
        self.sizes.append(size)
        return len(self.values) - 1

    def find(self, table: dict[Any, int], key: object, size: int, bits: int | None = None) -> int:
        if key not in table:
            table[key] = self.new(size, bits)
        return table[key]


@lru_cache(maxsize=4096)
def _filled(size: int, bits: int) -> Any:
    return np.full(WIDTH, bits, UNSIGNED[size]) if size else bits * ALL


class Form:
    """One instruction, while it is decoded."""

    def __init__(self, source: Instruction, name: str, qualifiers: Iterable[str], slots: _Slots) -> None:
        self.name = name
        self.qualifiers = list(qualifiers)
        self.operands = source.operands
        self._scope = source.scope
        self._slots = slots

    def take(self, *options: str) -> str | None:
        """Consume the first qualifier that is one of `options`."""
        for qualifier in self.qualifiers:
            if qualifier in options:
                self.qualifiers.remove(qualifier)
                return qualifier
        return None

    def need(self, *options: str) -> str:
        taken = self.take(*options)
        if taken is None:
            found = " ".join(f".{qualifier}" for qualifier in self.qualifiers) or "nothing"
            raise UnsupportedPtx(f"expected one of .{' .'.join(options)}, and found {found}")
        return taken

    def flag(self, qualifier: str) -> bool:
        return self.take(qualifier) is not None

    def scalar(self, *options: str) -> Scalar:
        """Consume the next type, which must be one of `options` if any are given."""
        return TYPES[self.need(*(options or TYPES))]

    def match(self, pattern: str) -> re.Match[str]:
        """Consume the qualifier that matches a regular expression."""
        for qualifier in self.qualifiers:
            if found := re.fullmatch(pattern, qualifier):
                self.qualifiers.remove(qualifier)
                return found
        raise UnsupportedPtx(f"none of .{' .'.join(self.qualifiers)} has the form {pattern}")

    def expect(self, *counts: int) -> list[str]:
        """The operands, whose number must be one of `counts`."""
        if len(self.operands) not in counts:
            raise UnsupportedPtx(f"the form with {len(self.operands)} operands is not modelled")
        return self.operands

    def source(self, operand: str, scalar: Scalar, *, wider: bool = False) -> int:
        """The slot of a register, literal, special register or symbol."""
        slots, size = self._slots, scalar.size
        if (slot := self._register(operand)) is not None:
            return self._sized(slot, operand, scalar, wider)
        if operand in SPECIALS:
            return slots.find(slots.specials, (operand, size), size, 0)
        if (variable := self.variable(operand)) is not None:
            return slots.find(slots.symbols, (variable, size), size, 0)
        bits = literal_bits(operand, scalar)
        return slots.find(slots.literals, (bits, size), size, bits)

    def destination(self, operand: str, scalar: Scalar, *, wider: bool = False) -> int:
        if operand == "_":
            return self.scratch(scalar)
        if (slot := self._register(operand)) is None:
            raise UnsupportedPtx(f"{operand} is not a declared register")
        return self._sized(slot, operand, scalar, wider)

    def predicate(self, operand: str) -> tuple[int, int]:
        """The slot of `p` or `!p`, and the lanes to flip."""
        return self.source(operand.lstrip("!"), PRED), ALL if operand[0] == "!" else 0

    def is_predicate(self, operand: str) -> bool:
        slot = self._register(operand)
        return slot is not None and self.size(slot) == 0

    def argument(self, name: str, scalar: Scalar) -> int:
        """The slot that stands for a parameter of a call."""
        return self._slots.find(self._slots.registers, (self._scope, name), scalar.size)

    def scratch(self, scalar: Scalar) -> int:
        return self._slots.new(scalar.size)

    def size(self, slot: int) -> int:
        return self._slots.sizes[slot]

    def integer(self, operand: str) -> int:
        """The value of an operand that must be a literal."""
        bits = literal_bits(operand, B64)
        return bits - (bits >> 63 << 64)

    def address(self, operand: str) -> Address:
        match = _ADDRESS.fullmatch(operand)
        if match is None:
            raise UnsupportedPtx(f"the address {operand} is not modelled")
        base = self._register(match[1])
        return Address(
            self.source(match[1], B64) if base is None else base,
            self.integer(match[2] or "0"),
            tuple(self.source(part, TYPES["s32"]) for part in match[3].split(",")) if match[3] else (),
        )

    def variable(self, name: str) -> Variable | None:
        return next((scope.variables[name] for scope in self._scopes() if name in scope.variables), None)

    def label(self, name: str) -> int:
        for scope in self._scopes():
            if name in scope.labels:
                return scope.labels[name]
        raise UnsupportedPtx(f"the label {name} is not declared")

    def branch_table(self, name: str) -> list[int]:
        for scope in self._scopes():
            if name in scope.branch_tables:
                return [self.label(label) for label in scope.branch_tables[name]]
        raise UnsupportedPtx(f"the branch table {name} is not declared")

    def _scopes(self) -> Iterator[Scope]:
        scope: Scope | None = self._scope
        while scope is not None:
            yield scope
            scope = scope.parent

    def _register(self, name: str) -> int | None:
        for scope in self._scopes():
            if name in scope.registers:
                return self._slots.find(self._slots.registers, (scope, name), scope.registers[name].size)
        return None

    def _sized(self, slot: int, operand: str, scalar: Scalar, wider: bool) -> int:
        size = self.size(slot)
        if size != scalar.size and not (wider and size > scalar.size):
            raise UnsupportedPtx(f"the register {operand} has the wrong size for .{scalar.name}")
        return slot


def elements(operand: str) -> list[str]:
    """The parts of `{a, b}`, or the operand alone."""
    return operand.strip("{}").split(",")


@lru_cache(maxsize=4096)
def _split(opcode: str) -> tuple[str, tuple[str, ...]]:
    parts = opcode.split(".")
    for length in range(len(parts), 0, -1):
        if (name := ".".join(parts[:length])) in _DECODERS:
            return name, tuple(parts[length:])
    raise UnsupportedPtx("the instruction is not modelled")


def _steps(source: Instruction, slots: _Slots) -> list[Step]:
    form = Form(source, *_split(source.opcode), slots)
    decoded = _DECODERS[form.name](form)
    if form.qualifiers:
        raise UnsupportedPtx(f"the qualifier .{form.qualifiers[0]} is not modelled")
    if not isinstance(decoded, list):
        decoded = [decoded if isinstance(decoded, Step) else Step(decoded)]
    if source.guard:
        guard, flipped = form.predicate(source.guard)
        for step in decoded:
            if step.guard is not None:
                raise UnsupportedPtx("the guarded form is not modelled")
            step.guard, step.negated = guard, bool(flipped)
    return decoded


def _lay_out(variables: Iterable[Variable], offsets: dict[Variable, int], start: int = 0) -> int:
    """Place the variables one after another, and return the bytes that they span."""
    end = start
    for variable in variables:
        offsets[variable] = end + -end % variable.alignment
        end = offsets[variable] + variable.size
    return end - start


def decode(kernel: Kernel) -> Program:
    slots = _Slots()
    steps: list[Step] = []
    origins: list[Instruction] = []
    starts = []
    end = Instruction(
        "ret", [], None, Scope(), kernel.instructions[-1].line if kernel.instructions else 0, ""
    )
    for source in (*kernel.instructions, end):
        starts.append(len(steps))
        try:
            steps += _steps(source, slots)
        except UnsupportedPtx as error:
            raise UnsupportedPtx(f"{source}: {error}") from None
        origins += [source] * (len(steps) - len(origins))
    for step in steps:
        if step.target is not None and step.target != EXIT:
            step.target = starts[step.target]

    used = list(dict.fromkeys(variable for variable, _ in slots.symbols))
    # Dynamic arrays have no size and go last, the most aligned first, so that all share one address.
    shared = sorted((v for v in used if v.space == "shared"), key=lambda v: (not v.size, -v.alignment))
    offsets: dict[Variable, int] = {}
    return Program(
        kernel,
        steps,
        origins,
        slots.values,
        slots.poison,
        slots.specials,
        slots.symbols,
        offsets,
        parameter_bytes=_lay_out(kernel.parameters, offsets),
        static_shared_bytes=_lay_out(shared, offsets, RESERVED_SHARED_BYTES),
        local_bytes=_lay_out((v for v in used if v.space == "local"), offsets),
    )
