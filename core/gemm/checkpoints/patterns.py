"""The regular expressions by which a checkpoint's settings choose layers.

`re` backtracks and cannot be stopped, so a pattern with many `.*` may run for years. Each match is therefore
preceded by a count of the steps that it could take, which ends at a limit.
"""

from __future__ import annotations

import functools
import importlib
import re
import reprlib
import sys
from typing import Any

from gemm.errors import InvalidInput, Unsupported

MAX_STEPS = 200_000

_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
#: The two usual ways to write a digit, as the parser gives their classes.
_DIGITS = [detail for _, detail in _parser.parse(r"\d[0-9]")]


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern matches the start of a layer's name."""
    try:
        compiled, parts = _parsed(pattern)
        _Backtracking(name).ends(parts, [0])
    except (re.error, RecursionError, OverflowError, InvalidInput) as error:
        raise InvalidInput(f"its settings have the pattern {reprlib.repr(pattern)}: {error}") from None
    return compiled.match(name) is not None


@functools.lru_cache(maxsize=4096)  # a checkpoint may have a pattern for each of its layers
def _parsed(pattern: str) -> tuple[re.Pattern[str], Any]:
    return re.compile(pattern), _parser.parse(pattern)


class _Backtracking:
    """Follows each way to match a name. It overestimates: assertions, and all classes but digits, match."""

    def __init__(self, name: str) -> None:
        self._name, self._steps = name, 0

    def ends(self, parts: Any, places: list[int]) -> list[int]:
        """From those places in the name. A place is listed once for each way to reach it."""
        self._count(places)
        for kind, detail in parts:
            if not (places := self._after(kind.name, detail, places)):
                break
            self._count(places)
        return places

    def _count(self, places: list[int]) -> None:
        self._steps += len(places)
        if self._steps > MAX_STEPS:
            raise InvalidInput(f"it has so many repeats that a match could take over {MAX_STEPS:,} steps")

    def _after(self, kind: str, detail: Any, places: list[int]) -> list[int]:
        match kind:
            case "LITERAL":
                letter = chr(detail).lower()
                return [at + 1 for at in places if self._name[at : at + 1].lower() == letter]
            case "IN" | "CATEGORY" if detail in _DIGITS:
                return [at + 1 for at in places if self._name[at : at + 1].isdecimal()]
            case "ANY" | "IN" | "CATEGORY" | "NOT_LITERAL":
                return [at + 1 for at in places if at < len(self._name)]
            case "AT" | "FAILURE":
                return places
            case "SUBPATTERN":
                return self.ends(detail[-1], places)
            case "ATOMIC_GROUP":
                return self.ends(detail, places)
            case "BRANCH":
                return [at for branch in detail[-1] for at in self.ends(branch, places)]
            case "ASSERT" | "ASSERT_NOT":
                direction, inside = detail
                behind = inside.getwidth()[0] if direction < 0 else 0
                self.ends(inside, [at - behind for at in places if at >= behind])
                return places
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                return self._repeated(places, *detail)
        raise Unsupported("its settings have a pattern that refers back to a group, which gemm does not read")

    def _repeated(self, places: list[int], least: int, most: int, body: Any) -> list[int]:
        found = [] if least else list(places)
        for times in range(1, min(most, least + len(self._name)) + 1):
            if not (places := self.ends(body, places)):
                break
            if times >= least:
                found += places
        return found
