"""Parses the text of one PTX kernel. Operands stay strings: `decoder` gives them meaning."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gemm_emulator.errors import InvalidLaunch, UnsupportedPtx
from gemm_emulator.scalars import B64, TYPES, Scalar, literal_bits

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STATEMENT = re.compile(
    r"\s*(?:(?P<loc>\.loc\s[^\n]*)|(?P<open>\{)|(?P<close>\})"
    r"|(?P<label>[\w$%]+)\s*:(?!:)|(?P<statement>[^;]*);)"
)
_INSTRUCTION = re.compile(r"(?:@(!?[\w$%]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,]+")
_LOC = re.compile(r"\.loc\s+(\d+)\s+(\d+)\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?")
_MODULE_VARIABLE = re.compile(
    r"^[ \t]*((?:\.(?:extern|visible|weak)\s+)?\.(?:shared|global|const)\s[^;]*);", re.MULTILINE
)
_DECLARATION = re.compile(r"((?:\.[\w:]+\s*(?:\d+\s+)?)+)([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?", re.DOTALL)
_DIRECTIVES = {
    "maxntid",
    "reqntid",
    "minnctapersm",
    "maxnreg",
    "explicitcluster",
    "reqnctapercluster",
    "maxclusterrank",
}


@dataclass(frozen=True, eq=False)
class Variable:
    """A named piece of memory. Dynamic shared memory has size 0."""

    name: str
    space: str
    size: int
    alignment: int
    initial: bytes = b""


@dataclass(eq=False)
class Scope:
    """The names declared between one pair of braces."""

    parent: Scope | None = None
    registers: dict[str, Scalar] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    """The index of the instruction that follows each label."""
    branch_tables: dict[str, list[str]] = field(default_factory=dict)


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    scope: Scope
    line: int
    source: str
    """Such as `barrier.cuh:12 < kernel.cu:80`, from the innermost inlined call outwards."""

    @property
    def place(self) -> str:
        return self.source or f"PTX line {self.line}"

    def __str__(self) -> str:
        return f"`{self.opcode}` at {self.place}" + (f" (PTX line {self.line})" if self.source else "")


@dataclass(frozen=True)
class Kernel:
    name: str
    target: str
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]
    instructions: list[Instruction]


def parse(ptx: str, entry: str) -> Kernel:
    """The kernel named `entry`."""
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), ptx)
    header = re.search(rf"\.entry\s+{re.escape(entry)}(?![\w$])\s*(?:\(([^)]*)\))?([^{{]*)\{{", text)
    if header is None:
        entries = ", ".join(re.findall(r"\.entry\s+([\w$]+)", text)) or "none"
        raise InvalidLaunch(f"the PTX has no kernel named {entry}; it has: {entries}")
    target = re.search(r"\.target\s+(\w+)", text)
    if target is None or not re.search(r"\.address_size\s+64", text):
        raise UnsupportedPtx("the PTX needs a .target and `.address_size 64`")

    parameters = [_variable(part) for part in (header[1] or "").split(",") if part.strip()]
    module = [_variable(declaration) for declaration in _MODULE_VARIABLE.findall(text)]
    scope = Scope(variables={variable.name: variable for variable in (*module, *parameters)})
    return Kernel(entry, target[1], parameters, _directives(header[2]), _body(text, header.end(), scope))


def _directives(text: str) -> dict[str, tuple[int, ...]]:
    directives = {}
    for name, numbers in re.findall(r"\.(\w+)([\d,\s]*)", re.sub(r"\.pragma[^;]*;", "", text)):
        if name not in _DIRECTIVES:
            raise UnsupportedPtx(f"the kernel directive .{name} is not modelled")
        directives[name] = tuple(int(number) for number in re.findall(r"\d+", numbers))
    return directives


def _variable(declaration: str) -> Variable:
    match = _DECLARATION.fullmatch(declaration.strip())
    words = re.findall(r"\.([\w:]+)", match[1]) if match else []
    element = next((TYPES[word] for word in words if word in TYPES), None)
    if match is None or element is None:
        raise UnsupportedPtx(f"the declaration `{declaration.strip()}` is not modelled")
    space = next(word for word in words if word not in ("extern", "visible", "weak"))
    initial = b"".join(
        literal_bits(value, element).to_bytes(element.size, "little")
        for value in re.findall(r"[^\s{},]+", match[4] or "")
    )
    unit = element.size * next((int(word[1:]) for word in words if word in ("v2", "v4")), 1)
    count = math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", match[3]))
    # After `.ptr`, an alignment describes what is pointed at, not the parameter.
    alignment = re.search(r"\.align\s+(\d+)", match[1].partition(".ptr")[0])
    size = max(count * unit, len(initial))
    return Variable(match[2], space, size, int(alignment[1]) if alignment else unit, initial)


def _declare_registers(statement: str, scope: Scope) -> None:
    match = re.fullmatch(r"\.reg\s*\.(\w+)\s+([^.]*)", statement)
    if match is None or match[1] not in (*TYPES, "b128"):
        raise UnsupportedPtx(f"the declaration `{statement}` is not modelled")
    for name, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", match[2]):
        names = [f"{name}{number}" for number in range(int(count))] if count else [name]
        if match[1] == "b128":
            names = [half for name in names for half in halves_of(name)]
        scope.registers.update(dict.fromkeys(names, TYPES.get(match[1], B64)))


def halves_of(register: str) -> list[str]:
    """A 128-bit register is kept as two of 64 bits."""
    return [f"{register}.low", f"{register}.high"]


class _SourceMap:
    """Follows `.loc` directives, each of which names only the next call site outwards."""

    def __init__(self, text: str) -> None:
        paths = re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)
        self._files = {number: re.split(r"[/\\]", path)[-1] for number, path in paths}
        self._chains: dict[tuple[str, ...], str] = {}
        self.current = ""

    def move(self, directive: str) -> None:
        match = _LOC.match(directive)
        if match is None:
            raise UnsupportedPtx(f"cannot read `{directive}`")
        here, caller = match.groups()[:3], match.groups()[3:]
        if here[1] == "0":  # The compiler's own code: the line before is the best guess.
            return
        self.current = self._name(here)
        if caller[0]:
            self.current += " < " + self._chains.get(caller, self._name(caller))
        self._chains[here] = self.current

    def _name(self, position: tuple[str, ...]) -> str:
        return f"{self._files.get(position[0], '?')}:{position[1]}"


def _body(text: str, position: int, outermost: Scope) -> list[Instruction]:
    instructions: list[Instruction] = []
    sources = _SourceMap(text)
    scope = Scope(outermost)
    line, counted, label = 1, 0, ""
    while (outer := scope.parent) is not None:
        match = _STATEMENT.match(text, position)
        if match is None:
            raise UnsupportedPtx("the kernel's body does not end")
        position = match.end()
        if match["loc"]:
            sources.move(match["loc"])
        elif match["open"]:
            scope = Scope(scope)
        elif match["close"]:
            scope = outer
        elif match["label"]:
            label = match["label"]
            scope.labels[label] = len(instructions)
        elif not (statement := match["statement"].strip()) or statement.startswith(".pragma"):
            continue
        elif statement.startswith(".reg"):
            _declare_registers(statement, scope)
        elif statement.startswith(".branchtargets"):
            scope.branch_tables[label] = re.findall(r"[\w$%]+", statement)[1:]
        elif statement.startswith("."):
            variable = _variable(statement)
            scope.variables[variable.name] = variable
        else:
            line += text.count("\n", counted, match.start("statement"))
            counted = match.start("statement")
            parts = _INSTRUCTION.fullmatch(statement)
            if parts is None:
                raise UnsupportedPtx(f"cannot read `{statement}` at PTX line {line}")
            operands = _OPERAND.findall("".join(parts[3].split()))
            instructions.append(Instruction(parts[2], operands, parts[1], scope, line, sources.current))
    return instructions
