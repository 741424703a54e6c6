"""A kernel's source as data, for whichever compiler a device has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

#: The kit's headers, which are plain C++17. A compiler needs this folder on its include path.
HEADERS = Path(__file__).parent / "kernels"


@dataclass(frozen=True)
class Program:
    """One kernel: a source file, and the macros that specialise it."""

    source: Path
    #: The name of an `extern "C"` kernel. The source also sees it as the macro GEMM_KERNEL.
    entry: str
    #: Such as "sm_90a".
    target: str
    parameters: tuple[tuple[str, str], ...] = ()
    #: Further folders whose files it can include.
    includes: tuple[Path, ...] = ()

    def __hash__(self) -> int:
        """Each plan looks its programs up several times, and their names tell most of them apart."""
        return hash(self.entry)

    @property
    def prelude(self) -> str:
        """The macros, as source."""
        macros = (("GEMM_KERNEL", self.entry), *self.parameters)
        return "".join(f"#define {name} {value}\n" for name, value in macros)

    @classmethod
    def of(cls, source: Path, entry: str, target: str, parameters: Mapping[str, object]) -> Program:
        texts = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in parameters.items()}
        return cls(source, entry, target, tuple(sorted(texts.items())))
